// What both of sampling's kernels need: the settings, and floats as integers of the same order.
#pragma once
#include "common/numbers.cuh"

// The settings lie in device memory, one for each slot, so that one graph serves them all.
struct Sampling {
  i64 seed;
  float temperature, top_p;
  int top_k;
};

// The rank is larger for a larger float, and largest for a NaN.
DEVICE u32 rank_of(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float value_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }
