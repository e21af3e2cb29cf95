// The settings that both of sampling's kernels read.
#pragma once
#include "common/numbers.cuh"

// The settings lie in device memory, one for each slot, so that one graph serves them all.
struct Sampling {
  i64 seed;
  float temperature, top_p;
  int top_k;
};
