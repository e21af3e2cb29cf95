// The activations of a gated unit, in float32.
#pragma once
#include "common/numbers.cuh"

// In the order of cuqmv/_backends/activations.py.
enum class Activation : int { kSilu, kGelu, kGeluTanh, kRelu };

// gate = activation(gate) * up, for kCount values.
template <int kCount>
DEVICE void apply_gate(Activation activation, float* gate, const float* up) {
  if (activation == Activation::kGelu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      gate[i] = 0.5f * gate[i] * erfcf(-0.70710678f * gate[i]) * up[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    // (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel for negative x.
    const float x = gate[i];
    const float u = activation == Activation::kSilu ? x : x * (1.5957691f + 0.07135482f * x * x);
    const float smooth = x * __fdividef(1, 1 + __expf(-u));
    gate[i] = (activation != Activation::kRelu ? smooth : x < 0 ? 0 : x) * up[i];
  }
}

struct GateArguments {
  const float *gate, *up;  // Both (tokens, channels), contiguous.
  u8* y;
  i64 token_stride, channel_stride, tokens;
  int channels;
  Activation activation;
};

// For a gate and an up of different formats, whose sums no one block has. One thread for each
// result.
template <class Result>
__global__ void gate(const GateArguments a) {
  const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x, token = i / a.channels;
  if (token >= a.tokens) return;
  u8* y = a.y + token * a.token_stride + i % a.channels * a.channel_stride;
  float value = a.gate[i];
  apply_gate<1>(a.activation, &value, a.up + i);
  *(typename Result::Storage*)y = Result::round(value);
}
