// A walk over an array's axes in C order, whatever their strides.
#pragma once
#include "common/types.cuh"

struct Axis {
  i64 size, stride;  // The stride is in bytes.
};

struct Strided {
  // Axes of length 1 are dropped, so more than this would make over 2^31 steps.
  static constexpr int kMaxAxes = 31;

  u8* start;
  i64 count;
  Axis axes[kMaxAxes];  // The innermost axis comes first.

  DEVICE u8* operator[](i64 index) const {
    u8* at = start;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      at += index % axes[i].size * axes[i].stride;
      index /= axes[i].size;
    }
    return at;
  }
};

DEVICE i64 read_id(const u8* at, int bytes) {
  return bytes == 8 ? *(const i64*)at : *(const int*)at;
}
