// The work on one token before and after the recurrence. A warp takes one head of one token, with
// four neighbouring values in each lane. The lanes beyond a small head hold zeros.
#pragma once
#include "delta/arguments.cuh"
#include "product/activations.cuh"

DEVICE float decay_of(float rate, float alpha) {
  const float softplus = (alpha < 0 ? 0 : alpha) + log1pf(expf(-fabsf(alpha)));
  return expf(rate * softplus);
}

// A whole warp calls this.
DEVICE float sum_of_squares(Float4 x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum = fmaf(x.value[i], x.value[i], sum);
  return warp_sum(sum);
}

// A whole warp calls this. It gives q, k or v from the inputs of the latest tokens, oldest first.
DEVICE Float4 convolve(int role, const Float4* inputs, const Float4 (&channel_taps)[4]) {
  constexpr float kLengthEps = 1e-6f;
  Float4 x = {};
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      x.value[i] = fmaf(inputs[tap].value[i], channel_taps[i].value[tap], x.value[i]);
  activate<4>(Activation::kSilu, x.value);
  if (role != kValue) scale(x, rsqrtf(sum_of_squares(x) + kLengthEps));
  return x;
}

DEVICE Words<8> in_bfloat16(Float4 x) {
  return {{BF16::round(x.value[0], x.value[1]), BF16::round(x.value[2], x.value[3])}};
}

// A whole warp calls this. `read` is S'q for a q of length 1. Dividing q by the root of its size
// would only change the weight of the norm's epsilon.
template <class Sizes>
DEVICE Words<8> gated_norm(Float4 read, Float4 gain, Float4 gate, float eps) {
  scale(read, rsqrtf(sum_of_squares(read) * (1.0f / Sizes::kValues) + Sizes::kKeys * eps));
  activate<4>(Activation::kSilu, gate.value);
#pragma unroll
  for (int i = 0; i < 4; ++i) read.value[i] *= gain.value[i] * gate.value[i];
  return in_bfloat16(read);
}
