// The inner loop of the quantizer's search: see cuqmv/_quantize/search.py. Each thread takes one
// group.
#pragma once
#include "common/ptx.cuh"

struct MomentsArguments {
  const float *weights, *offsets, *factors;  // The weights are [index in the group][group].
  float* moments;                            // [5][group]
  i64 groups;
  int size;
  float low, high;
  int has_table;
  float table[16];  // The entries are in rising order.

  DEVICE float nearest_level(float exact) const {
    if (!has_table) return math::min(math::max(rintf(exact), low), high);
    float level = table[0];
#pragma unroll
    for (int i = 1; i < 16; ++i) level = 2 * exact >= table[i - 1] + table[i] ? table[i] : level;
    return level;
  }
};

__global__ void moments(const MomentsArguments a) {
  const i64 group = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (group >= a.groups) return;
  const float offset = a.offsets[group], factor = a.factors[group];
  float sums[5] = {};
#pragma unroll 8
  for (int i = 0; i < a.size; ++i) {
    const float exact = (a.weights[i * a.groups + group] - offset) * factor;
    const float code = a.nearest_level(exact), miss = exact - code;
    sums[0] += code, sums[1] += code * code;
    sums[2] += miss, sums[3] += miss * code, sums[4] += miss * miss;
  }
#pragma unroll
  for (int i = 0; i < 5; ++i) a.moments[i * a.groups + group] = sums[i] / a.size;
}
