// The activations of a gated unit, in float32.
#pragma once
#include "common/numbers.cuh"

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
