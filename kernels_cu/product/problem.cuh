// The arguments of a product. Each struct has a twin in cuqmv/_backends/gpu/arguments.py.
#pragma once
#include "format/format.cuh"
#include "product/activations.cuh"
#include "product/norm.cuh"
#include "product/routes.cuh"
#include "product/scatter.cuh"

constexpr int kMaxParts = 4;

// A matrix of any float type, with strides in bytes.
struct Addend {
  const u8* data;
  i64 token_stride, channel_stride;
  NumberType type;

  // Adds a bias, which has a row for each matrix (expert) of the weight.
  template <int kTokens>
  DEVICE void add_to(float (&sums)[kTokens][2], int channel, int channels, int matrix) const {
    if (type == kAbsent) return;
    float bias[1][2];
    read(bias, channel, channels, [=](int) { return matrix; });
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i)
      sums[i / 2][i % 2] = ptx::add(sums[i / 2][i % 2], bias[0][i % 2]);
  }

  // Starts the results from a residual. `row_at` gives the row for a token's position.
  template <class Results, class RowAt>
  DEVICE void fill(Results& results, int channel, int channels, RowAt row_at) const {
    if (type == kAbsent) return;
    read(results.sums[0], channel, channels,
         [&](int token) { return row_at(results.position(token)); });
  }

  // One value's bits, for widen().
  DEVICE u32 load(i64 row, int channel) const {
    const u8* at = data + row * token_stride + channel * channel_stride;
    return type == kF32 ? *(const u32*)at : *(const u16*)at;
  }
  DEVICE float operator()(i64 row, int channel) const { return widen(type, load(row, channel)); }

  // All loads are issued before any is used, with no branch between them.
  template <int kTokens, class RowOf>
  DEVICE void read(float (&values)[kTokens][2], int channel, int channels, RowOf row_of) const {
    const auto at = [&](int i) {
      return data + row_of(i / 2) * token_stride +
             math::min(channel + i % 2, channels - 1) * channel_stride;
    };
    u32 bits[2 * kTokens];
    if (type == kF32)
#pragma unroll
      for (int i = 0; i < 2 * kTokens; ++i) bits[i] = *(const u32*)at(i);
    else
#pragma unroll
      for (int i = 0; i < 2 * kTokens; ++i) bits[i] = *(const u16*)at(i);
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) values[i / 2][i % 2] = widen(type, bits[i]);
  }
};

// One weight of a launch, and its result.
struct Part {
  const u8* tiles;
  int channels;
  // Strips are numbered through all parts. An unused part starts past the last strip.
  int first_strip;
  // A power of two that brings the weights into the range of x's type. It lies in the weight's
  // memory, so that a captured launch suits whatever weight is at these addresses.
  const float* gain;
  u8* y;
  i64 token_stride, channel_stride;  // These are y's strides, in bytes.
  Addend bias;

  DEVICE Strip strip(u32 index, u32 matrix = 0) const {
    return {tiles, index, (channels + kStripChannels - 1u) / kStripChannels, matrix};
  }

  // Writes the sums of the first strip. `row_at` gives the byte offset of a token's row.
  template <class Number, class Results, class RowAt>
  DEVICE void write(const Results& results, int channel, RowAt row_at) const {
    using Storage = typename Number::Storage;
    u8* const at = y + channel * channel_stride;
    if constexpr (sizeof(Storage) == 2)
      if (channel + 1 < channels && channel_stride == 2 && ((u64)y | token_stride) % 4 == 0) {
#pragma unroll
        for (int token = 0; token < Results::kTokens; ++token)
          if (results.has(token))
            *(u32*)(at + row_at(token)) =
                Number::round(results.sums[0][token][0], results.sums[0][token][1]);
        return;
      }
#pragma unroll
    for (int token = 0; token < Results::kTokens; ++token)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (results.has(token) && channel + i < channels)
          *(Storage*)(at + row_at(token) + i * channel_stride) =
              Number::round(results.sums[0][token][i]);
  }
};

struct Problem {
  // x's rows are aligned to 16 bytes. They hold 16-bit operands, unless the kernel norms them
  // itself.
  const u8* x;
  i64 x_stride;
  int tokens, k;
  Part parts[kMaxParts];
  Addend residual;
  Routes routes;
  Scatter scatter;  // Only the matvec uses this.
  Norm norm;        // Only the matvec uses this.
  Activation activation;

  DEVICE int k_tiles() const { return ceil_div(k, kTileK); }
};
