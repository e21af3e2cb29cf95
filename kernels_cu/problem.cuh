// The arguments of a product, and what becomes of its sums. cuqmv/_product.py packs these structs.
#pragma once
#include "numbers.cuh"

constexpr int kMaxParts = 4;

// A matrix of any float type, with strides in bytes. A vector has a token stride of 0.
struct Addend {
  enum Type : i64 { kAbsent, kF16, kBF16, kF32 };

  const u8* data;
  i64 token_stride, channel_stride;
  Type type;

  template <int kCount>
  DEVICE void add_to(float (&sums)[kCount], i64 token, int channel, int channels) const {
    if (type == kAbsent) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u8* at =
          data + token * token_stride + lesser(channel + i, channels - 1) * channel_stride;
      const u32 bits = type == kF32 ? *(const u32*)at : *(const u16*)at;
      sums[i] = ptx::add(sums[i], type == kF32   ? F32::widen(bits)
                                  : type == kF16 ? F16::widen(bits)
                                                 : BF16::widen(bits));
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

  template <class Number, int kCount>
  DEVICE void write(const float (&values)[kCount], i64 token, int channel) const {
    using Storage = typename Number::Storage;
    u8* at = y + token * token_stride + channel * channel_stride;
    if constexpr (kCount * sizeof(Storage) == 16)
      if (channel + kCount <= channels && channel_stride == sizeof(Storage) && (u64)at % 16 == 0) {
        Words<16> pairs;
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs.word[i] = Number::round(values[2 * i], values[2 * i + 1]);
        *(Words<16>*)at = pairs;
        return;
      }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (channel + i < channels) *(Storage*)(at + i * channel_stride) = Number::round(values[i]);
  }
};

struct Problem {
  const u8* x;  // Rows of 16-bit operands, aligned to 16 bytes.
  i64 x_stride;
  int tokens, k;
  Part parts[kMaxParts];

  DEVICE int columns() const { return ceil_div(k, kTileK); }

  DEVICE const Part& part_of(int strip) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxParts; ++i) index += strip >= parts[i].first_strip;
    return parts[index];
  }
};

// The epilogue y = sum + bias. An epilogue also says where each strip's tiles are.
struct Linear {
  template <class Format>
  static DEVICE const u8* find_strip(const Problem& problem, int strip) {
    const Part& part = problem.part_of(strip);
    return part.tiles + (strip - part.first_strip) * Format::strip_bytes(problem.columns());
  }

  static DEVICE float gain(const Problem& problem, int strip) {
    return problem.part_of(strip).gain;
  }

  // The sums of kCount neighbouring channels, from a multiple of kCount on.
  template <class Number, int kCount>
  static DEVICE void store(const Problem& problem, i64 token, int strip, int row,
                           const float (&sums)[kCount]) {
    const Part& part = problem.part_of(strip);
    const int channel = (strip - part.first_strip) * kStripChannels + row;
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = sums[i];
    part.bias.add_to(values, token, channel, part.channels);
    part.write<Number>(values, token, channel);
  }
};
