// The arguments of a product. cuqmv/_problem.py packs these structs.
#pragma once
#include "activations.cuh"
#include "routes.cuh"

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
  Addend residual;
  Routes routes;
  Activation activation;

  DEVICE int columns() const { return ceil_div(k, kTileK); }
};
