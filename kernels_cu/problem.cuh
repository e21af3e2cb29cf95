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

  DEVICE float added_to(float sum, i64 token, int channel) const {
    if (type == kAbsent) return sum;
    const u8* at = data + token * token_stride + channel * channel_stride;
    if (type == kF32) return ptx::add(sum, *(const float*)at);
    return ptx::add(sum, type == kF16 ? F16::widen(*(const u16*)at) : BF16::widen(*(const u16*)at));
  }
};

// One weight of a launch, and its result.
struct Part {
  const u8* tiles;
  int channels;
  int first_strip;  // Strips are numbered through all parts. Unused parts lie past the end.
  u8* y;
  i64 token_stride, channel_stride;  // Of y, in bytes.
  Addend bias;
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

  template <class Number>
  static DEVICE void store(const Problem& problem, i64 token, int strip, int row, float sum) {
    const Part& part = problem.part_of(strip);
    const int channel = (strip - part.first_strip) * kStripChannels + row;
    if (channel >= part.channels) return;
    u8* y = part.y + token * part.token_stride + channel * part.channel_stride;
    *(typename Number::Storage*)y = Number::round(part.bias.added_to(sum, token, channel));
  }
};
