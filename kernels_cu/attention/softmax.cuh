// One warp's online softmax for 16 queries, and their sums of kColumns of the values' columns.
//
// Lane 4 * pair + quad holds queries `pair` and `pair + 8`. Keys that a query cannot see leave its
// bits as they are, so they do not depend on the other queries.
#pragma once
#include "attention/sequence.cuh"

constexpr float kNoPeak = -1e30f;  // Finite, so that the difference of two is 0.

template <int kColumns>
struct OnlineSoftmax {
  // Value i is of query i / 2 and column 8 * n8 + 2 * quad + i % 2. Scores have keys for columns.
  SumFragment sums[kColumns / 8] = {};
  float peaks[2] = {kNoPeak, kNoPeak}, totals[2] = {};

  // The factors that the sums so far need, after the peaks have risen.
  struct Fades {
    float factors[2];
    bool are_idle;
  };

  // The queries are those from `first` on. The last one may repeat.
  template <class V>
  DEVICE OnlineSoftmax(const Attention& a, const Sequence<V>& sequence, int first)
      : window(a.window) {
    const int pair = threadIdx.x % kLanes / 4, quad = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      reaches[i] =
          sequence.position(math::min(first + pair + 8 * i, sequence.queries() - 1)) - 2 * quad;
  }

  template <int kN8s>
  DEVICE void mask(SumFragment (&scores)[kN8s], int first_key) const {
#pragma unroll
    for (int i = 0; i < 4 * kN8s; ++i)
      if (u32(reaches[i / 2 % 2] - (first_key + i / 4 * 8 + i % 2)) >= window)
        scores[i / 4].value[i % 4] = 2 * kNoPeak;
  }

  // A whole warp calls this. It turns scores into weights, and leaves the sums to fade().
  template <int kN8s>
  DEVICE Fades weigh(SumFragment (&scores)[kN8s]) {
    Fades fades = {{}, true};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float peak = peaks[i];
#pragma unroll
      for (int j = 0; j < 2 * kN8s; ++j) peak = fmaxf(peak, scores[j / 2].value[2 * i + j % 2]);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      fades.are_idle &= peaks[i] == peak || peaks[i] == kNoPeak;  // With no peak, sums are zeros.
      fades.factors[i] = exp2f(peaks[i] - peak), peaks[i] = peak;
      totals[i] = ptx::mul(totals[i], fades.factors[i]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kN8s; ++i) {
      float* const pair = scores[i / 2].value + i % 2 * 2;
      pair[0] = exp2f(pair[0] - peaks[i % 2]), pair[1] = exp2f(pair[1] - peaks[i % 2]);
      totals[i % 2] = ptx::add(totals[i % 2], ptx::add(pair[0], pair[1]));
    }
    return fades;
  }

  // A whole warp calls this, before it adds the weighted values.
  DEVICE void fade(const Fades& fades) {
    if (__all_sync(~0u, fades.are_idle)) return;  // The peaks soon stop rising.
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      sums[i / 4].value[i % 4] = ptx::mul(sums[i / 4].value[i % 4], fades.factors[i / 2 % 2]);
  }

  // Gives the weights of one tile as the operand A.
  template <int kN8s>
  static DEVICE WeightFragment rounded(const SumFragment (&weights)[kN8s], int tile) {
    WeightFragment operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* const pair = weights[2 * tile + i / 2].value + i % 2 * 2;
      operand.word[i] = BF16::round(pair[0], pair[1]);
    }
    return operand;
  }

  // A whole warp calls this. Until now, each lane's totals were of its own keys.
  DEVICE void finish() {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      totals[i / 2] = ptx::add(totals[i / 2], __shfl_xor_sync(~0u, totals[i / 2], 1 + i % 2));
  }

 private:
  u32 window;
  int reaches[2];  // Each query's position, less the lane's first key of an n8.
};
