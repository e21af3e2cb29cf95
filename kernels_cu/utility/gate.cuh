// The last step of a gated unit whose gate and up were multiplied apart.
#pragma once
#include "product/activations.cuh"

struct GateArguments {
  const float *gate, *up;  // Both (tokens, channels), contiguous.
  u8* y;
  i64 token_stride, channel_stride, tokens;
  int channels;
  Activation activation;
};

// If gate and up differ in format or in act-order, no single block has both their sums, and this
// kernel joins them. Each thread computes one result.
template <class Result>
__global__ void gate(const GateArguments a) {
  const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x, token = i / a.channels;
  if (token >= a.tokens) return;
  u8* y = a.y + token * a.token_stride + i % a.channels * a.channel_stride;
  float value = a.gate[i];
  apply_gate<1>(a.activation, &value, a.up + i);
  *(typename Result::Storage*)y = Result::round(value);
}
