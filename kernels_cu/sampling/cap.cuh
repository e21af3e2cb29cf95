// Soft-capping, in place: a logit x becomes limit * tanh(x / limit).
#pragma once
#include "pipeline/cards.cuh"

struct CapArguments {
  float* logits;
  i64 count;
  float limit;
};

template <class Card>
__global__ void cap(const __grid_constant__ CapArguments a) {
  Card::pdl_launch_dependents();
  Card::pdl_wait();  // The previous kernel may still be writing the logits.
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at < a.count) a.logits[at] = a.limit * tanhf(a.logits[at] / a.limit);
}
