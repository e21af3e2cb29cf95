// The activations, in float32.
#pragma once
#include "common/numbers.cuh"

enum class Activation : int { kSilu, kGelu, kGeluTanh, kRelu, kSwigluOai };

// Applies the activation to kCount values, in place.
template <int kCount>
DEVICE void activate(Activation activation, float* values) {
  if (activation == Activation::kGelu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = 0.5f * values[i] * erfcf(-0.70710678f * values[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    // (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel for negative x.
    const float x = values[i];
    const float u = activation == Activation::kSilu ? x : x * (1.5957691f + 0.07135482f * x * x);
    const float smooth = x * sigmoid(u);
    values[i] = activation != Activation::kRelu ? smooth : x < 0 ? 0 : x;
  }
}

// gate = activation(gate) * up
template <int kCount>
DEVICE void apply_gate(Activation activation, float* gate, const float* up) {
  if (activation == Activation::kSwigluOai) {  // gpt-oss's gate also clamps and shifts up.
    constexpr float kLimit = 7, kSlope = 1.702f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {  // These comparisons let a NaN through.
      const float g = gate[i] > kLimit ? kLimit : gate[i];
      const float u = up[i] > kLimit ? kLimit : up[i] < -kLimit ? -kLimit : up[i];
      gate[i] = g * sigmoid(kSlope * g) * (u + 1);
    }
    return;
  }
  activate<kCount>(activation, gate);
#pragma unroll
  for (int i = 0; i < kCount; ++i) gate[i] *= up[i];
}
