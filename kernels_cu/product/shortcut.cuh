// A fast path for the GEMM's usual epilogue: it stores y = sum + bias in 16 bits, straight from the
// fragments. It takes a sixth of the instructions of a store's start() and finish().
#pragma once
#include "product/stores.cuh"

DEVICE bool allows_shortcut(const Problem& problem) {
  bool allows = problem.residual.type == kAbsent;
#pragma unroll
  for (const Part& part : problem.parts) allows &= part.has_words();
  return allows;
}

// The sums are first multiplied by `factor`.
template <class Store, class Routing, int kN8s>
DEVICE void store_by_shortcut(const Problem& problem, Batch batch, Origin origin,
                              const SumFragment* sums, float factor) {
  constexpr int kAtOnce = 8;  // This many scattered rows are looked up together.
  const auto offset = [](int i) { return i / 2 * 8 + i % 2; };
  const Part& part = Store::part_of(problem, origin.strip);
  const int channel = first_channel<Store>(part, origin);
  const int left = channel < part.channels ? origin.left : 0;
  float bias[1][2] = {};
  part.bias.add_to(bias, channel, part.channels, Routing::matrix(problem, batch));
  if (Routing::is_spoilt(problem, batch)) factor = not_a_number();

  u8* at = part.y + origin.first * part.token_stride + 2ll * channel;
  int rows[kAtOnce];
#pragma unroll
  for (int i = 0; i < 2 * kN8s; ++i) {
    if constexpr (Routing::kScatters) {
      if (i % kAtOnce == 0)
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j)
          rows[j] = Routing::y_row(problem, origin.position_at(offset(i + j)));
      at = part.y + rows[i % kAtOnce] * part.token_stride + 2ll * channel;
    }
    const float* pair = sums[i / 2].value + i % 2;
    const u32 word = Store::Number::round(ptx::fma(pair[0], factor, bias[0][0]),
                                          ptx::fma(pair[2], factor, bias[0][1]));
    ptx::store_if(offset(i) < left, at, word);
    at += (offset(i + 1) - offset(i)) * part.token_stride;
  }
}
