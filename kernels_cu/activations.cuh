// The activations of a gated unit, in float32.
#pragma once
#include "numbers.cuh"

// In the order of cuqmv/_activations.py.
enum class Activation : int { kSilu, kGelu, kGeluTanh, kRelu };

DEVICE float activate(Activation activation, float x) {
  if (activation == Activation::kRelu) return x < 0 ? 0 : x;
  if (activation == Activation::kGelu) return 0.5f * x * erfcf(-0.70710678f * x);
  // (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel for negative x.
  const float u = activation == Activation::kSilu ? x : x * (1.5957691f + 0.07135482f * x * x);
  return x * __fdividef(1, 1 + __expf(-u));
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
  *(typename Result::Storage*)y = Result::round(activate(a.activation, a.gate[i]) * a.up[i]);
}
