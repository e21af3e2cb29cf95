// The arguments of a product. cuqmv/_backends/gpu/arguments.py packs these structs.
#pragma once
#include "product/activations.cuh"
#include "format/format.cuh"
#include "product/routes.cuh"
#include "product/scatter.cuh"

constexpr int kMaxParts = 4;

// Where a lane's results begin.
struct Spot {
  int strip, row;
  int first, left;  // The first token's position, and how many the batch has from there on.
};

// A lane's results from kOctets fragments of kStrips strips: two neighbouring channels, and the one
// or two tokens that its two rows of each octet stand for.
template <int kStrips, int kOctets, int kTerms>
struct Patch : Spot {
  static constexpr int kRun = 2 / kTerms, kTokens = kOctets * kRun;

  float sums[kStrips][kTokens][2] = {};

  static DEVICE constexpr int offset(int token) { return token / kRun * 4 * kRun + token % kRun; }
  DEVICE bool has(int token) const { return offset(token) < left; }

  DEVICE void add(int member, int octet, SumFragment fragment, float factor) {
#pragma unroll
    for (int i = 0; i < 4; i += kTerms) {
      const float* rows = fragment.value + i;
      float& sum = sums[member][octet * kRun + i % 2][i / 2];
      sum = ptx::fma(kTerms > 1 ? ptx::add(rows[0], rows[1]) : rows[0], factor, sum);
    }
  }
};

// A matrix of any float type, with strides in bytes.
struct Addend {
  enum Type : i64 { kAbsent, kF16, kBF16, kF32 };

  const u8* data;
  i64 token_stride, channel_stride;
  Type type;

  // For a bias.
  template <int kTokens>
  DEVICE void add_to(float (&sums)[kTokens][2], int channel, int channels) const {
    if (type == kAbsent) return;
    float bias[1][2];
    read(bias, channel, channels, [](int) { return 0; });
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i)
      sums[i / 2][i % 2] = ptx::add(sums[i / 2][i % 2], bias[0][i % 2]);
  }

  // For a residual.
  template <class Patch>
  DEVICE void fill(Patch& patch, int channel, int channels) const {
    if (type == kAbsent) return;
    read(patch.sums[0], channel, channels,
         [&](int token) { return patch.first + lesser(patch.offset(token), patch.left - 1); });
  }

  // All loads go out before any is used, and with no branch between them.
  template <int kTokens, class RowOf>
  DEVICE void read(float (&values)[kTokens][2], int channel, int channels, RowOf row_of) const {
    const auto at = [&](int i) {
      return data + row_of(i / 2) * token_stride +
             lesser(channel + i % 2, channels - 1) * channel_stride;
    };
    u32 bits[2 * kTokens];
    if (type == kF32)
#pragma unroll
      for (int i = 0; i < 2 * kTokens; ++i) bits[i] = *(const u32*)at(i);
    else
#pragma unroll
      for (int i = 0; i < 2 * kTokens; ++i) bits[i] = *(const u16*)at(i);
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      const float half = F16::widen(bits[i]), other = F32::widen(bits[i] << 16 * (type == kBF16));
      values[i / 2][i % 2] = type == kF16 ? half : other;
    }
  }
};

// One weight of a launch, and its result.
struct Part {
  const u8* tiles;
  int channels;
  int first_strip;  // Strips are numbered through all parts. Unused parts lie past the end.
  float gain;       // A power of two that brings the weights into the range of x's type.
  u8* y;
  i64 token_stride, channel_stride;  // Of y, in bytes.
  Addend bias;

  DEVICE Strip strip(u32 index, u32 matrix = 0) const {
    return {tiles, index, (channels + kStripChannels - 1u) / kStripChannels, matrix};
  }

  // Whether each pair of channels is an aligned word of a 16-bit y.
  DEVICE bool has_words() const {
    return !(u32((u64)y | token_stride | 2 * channels) % 4 | (channel_stride != 2));
  }

  // Writes the sums of the patch's first strip. `row_at` gives the bytes to a token's row.
  template <class Number, class Patch, class RowAt>
  DEVICE void write(const Patch& patch, int channel, RowAt row_at) const {
    using Storage = typename Number::Storage;
    u8* const at = y + channel * channel_stride;
    if constexpr (sizeof(Storage) == 2)
      if (channel + 1 < channels && channel_stride == 2 && ((u64)y | token_stride) % 4 == 0) {
#pragma unroll
        for (int token = 0; token < Patch::kTokens; ++token)
          if (patch.has(token))
            *(u32*)(at + row_at(token)) =
                Number::round(patch.sums[0][token][0], patch.sums[0][token][1]);
        return;
      }
#pragma unroll
    for (int token = 0; token < Patch::kTokens; ++token)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (patch.has(token) && channel + i < channels)
          *(Storage*)(at + row_at(token) + i * channel_stride) =
              Number::round(patch.sums[0][token][i]);
  }

  template <class Number, class Patch>
  DEVICE void write(const Patch& patch, int channel) const {
    const i64 first = patch.first * token_stride;
    write<Number>(patch, channel,
                  [&](int token) { return first + patch.offset(token) * token_stride; });
  }
};

struct Problem {
  const u8* x;  // Rows of 16-bit operands, aligned to 16 bytes.
  i64 x_stride;
  int tokens, k;
  Part parts[kMaxParts];
  Addend residual;
  Routes routes;
  Scatter scatter;  // For the matvec only.
  Activation activation;

  DEVICE int columns() const { return ceil_div(k, kTileK); }
};
