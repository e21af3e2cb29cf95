// A fast path for the GEMM's usual epilogue: it stores y = sum + bias + residual straight from the
// fragments. It takes a sixth of the instructions of a store's start() and finish(), and gives the
// same bits.
#pragma once
#include "product/stores.cuh"

template <class Number>
constexpr NumberType kTypeOf = kSame<Number, F16>    ? kF16
                               : kSame<Number, BF16> ? kBF16
                                                     : kF32;

// Whether each two neighbouring channels of a matrix move in one aligned access.
template <class Number>
DEVICE bool has_pairs(const u8* data, i64 token_stride, i64 channel_stride) {
  constexpr int kSize = sizeof(typename Number::Storage);
  return (u32((u64)data | token_stride) % (2 * kSize) | (channel_stride != kSize)) == 0;
}

// A residual must have the result's type. The kernels of experts have no registers for one.
template <class Number, class Routing>
DEVICE bool allows_shortcut(const Problem& problem) {
  const Addend& residual = problem.residual;
  bool allows = residual.type == kAbsent;
  if constexpr (!Routing::kRouted)
    allows |= (residual.type == kTypeOf<Number>)&has_pairs<Number>(
        residual.data, residual.token_stride, residual.channel_stride);
#pragma unroll
  for (const Part& part : problem.parts)  // These operators need no branch.
    allows &=
        (part.channels == 0) | ((part.channels % 2 == 0) &
                                has_pairs<Number>(part.y, part.token_stride, part.channel_stride));
  return allows;
}

template <class Store, class Routing, int kN8s, bool kHasResidual, class Complete>
DEVICE void store_pairs(const Problem& problem, Batch batch, Origin origin, const SumFragment* sums,
                        float factor, Complete complete) {
  using Number = typename Store::Number;
  constexpr int kSize = sizeof(typename Number::Storage);
  constexpr int kRowsAtOnce = 8;  // This many scattered rows are looked up together.
  // The residual may be y itself, so the compiler moves none of its loads ahead of a store. As many
  // are issued together as registers allow.
  constexpr int kPairsAtOnce = (kN8s > 16 ? 64 : 32) / kSize;
  const auto offset = [](int i) { return i / 2 * 8 + i % 2; };
  const Part& part = Store::part_of(problem, origin.strip);
  const int channel = first_channel<Store>(part, origin);
  const int left = channel < part.channels ? origin.left : 0;
  float bias[1][2] = {};
  part.bias.add_to(bias, channel, part.channels, Routing::matrix(problem, batch));
  if (Routing::is_spoilt(problem, batch)) factor = not_a_number();

  const Addend& residual = problem.residual;
  const u8* from = residual.data + origin.first * residual.token_stride + (i64)kSize * channel;
  u8* at = part.y + origin.first * part.token_stride + (i64)kSize * channel;
  int rows[kRowsAtOnce];
  Words<2 * kSize> added[kPairsAtOnce];
#pragma unroll
  for (int i = 0; i < 2 * kN8s; ++i) {
    if constexpr (Routing::kScatters) {
      if (i % kRowsAtOnce == 0)
#pragma unroll
        for (int j = 0; j < kRowsAtOnce; ++j)
          rows[j] = Routing::y_row(problem, origin.position_at(offset(i + j)));
      at = part.y + rows[i % kRowsAtOnce] * part.token_stride + (i64)kSize * channel;
    }
    if (kHasResidual && i % kPairsAtOnce == 0)
#pragma unroll
      for (int j = i; j < math::min(i + kPairsAtOnce, 2 * kN8s); ++j) {
        added[j - i] = {};
        if (offset(j) < left) added[j - i].read(from);
        from += (offset(j + 1) - offset(j)) * residual.token_stride;
      }
    if (i == 0) complete();
    float pair[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float start = bias[0][half];
      if (kHasResidual) start = ptx::add(widen_at<Number>(added[i % kPairsAtOnce], half), start);
      pair[half] = ptx::fma(sums[i / 2].value[i % 2 + 2 * half], factor, start);
    }
    if constexpr (kSize == 2) ptx::store_if(offset(i) < left, at, Number::round(pair[0], pair[1]));
    else ptx::store_if(offset(i) < left, at, pair[0], pair[1]);
    at += (offset(i + 1) - offset(i)) * part.token_stride;
  }
}

// The sums are first multiplied by `factor`. They are read only after `complete()`, which may wait
// for them while the first loads are in flight.
template <class Store, class Routing, int kN8s, class Complete>
DEVICE void store_by_shortcut(const Problem& problem, Batch batch, Origin origin,
                              const SumFragment* sums, float factor, Complete complete) {
  if constexpr (!Routing::kRouted)
    if (problem.residual.type != kAbsent)
      return store_pairs<Store, Routing, kN8s, true>(problem, batch, origin, sums, factor,
                                                     complete);
  store_pairs<Store, Routing, kN8s, false>(problem, batch, origin, sums, factor, complete);
}
