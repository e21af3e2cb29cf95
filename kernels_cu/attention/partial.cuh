// One query's attention over some of the keys, and how several of those become one.
#pragma once
#include "attention/softmax.cuh"

// The padding puts neighbouring queries into different banks.
template <int kHead>
struct alignas(16) Partial {
  float sums[kHead];
  struct alignas(8) Weights {
    float peak, total;
  } weights;
  float padding[6];

  struct alignas(8) Pair {
    float first, second;
  };

  // A whole warp calls this. Stores the warp's slice of the first `count` queries.
  template <int kColumns>
  static DEVICE void store(const OnlineSoftmax<kColumns>& softmax, int slice, Partial* to,
                           int count) {
    const int pair = threadIdx.x % kLanes / 4, quad = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pair + 8 * i >= count) return;
      Partial& own = to[pair + 8 * i];
      float* const sums = own.sums + slice * kColumns + 2 * quad;
#pragma unroll
      for (int n8 = 0; n8 < kColumns / 8; ++n8)
        *(Pair*)(sums + 8 * n8) = {softmax.sums[n8].value[2 * i],
                                   softmax.sums[n8].value[2 * i + 1]};
      if (quad == 0 && slice == 0) own.weights = {softmax.peaks[i], softmax.totals[i]};
    }
  }
};

// A warp's sum of some partials, in their order. A partial with no keys changes no bit of the sum.
// The loads of kBatch partials are in flight at once.
template <class V, int kBatch>
class Merged {
 public:
  using Part = Partial<V::kHead>;
  using Pair = typename Part::Pair;

  // The partials lie `stride` apart.
  DEVICE Merged(const Part* partials, int stride, int count) {
    add<false>(partials, stride, 0, count);
#pragma unroll 1
    for (int first = kBatch; first < count; first += kBatch)
      add<true>(partials, stride, first, count);
  }

  DEVICE void store(Part& to) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      *(Pair*)(to.sums + column + i * kApart) = {sums[i][0], sums[i][1]};
    if (column == 0) to.weights = {peak, total};
  }

  DEVICE void store_result(const Sequence<V>& sequence, int query) {
    sequence.template store<kApart>(query, column, sums, total, peak);
  }

 private:
  static constexpr int kApart = 2 * kLanes, kPairs = V::kHead / kApart;

  const int column = threadIdx.x % kLanes * 2;
  float sums[kPairs][2] = {}, peak = kNoPeak, total = 0;

  template <bool kFades>
  DEVICE void add(const Part* partials, int stride, int first, int count) {
    Pair pairs[kBatch][kPairs];
    typename Part::Weights weights[kBatch];
    const float before = peak;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Part& from = partials[math::min(first + i, count - 1) * stride];
      weights[i] = from.weights, peak = fmaxf(peak, weights[i].peak);
#pragma unroll
      for (int j = 0; j < kPairs; ++j)
        pairs[i][j] = *(const Pair*)(from.sums + column + j * kApart);
    }
    if constexpr (kFades) {
      const float fade = exp2f(before - peak);
      total = ptx::mul(total, fade);
#pragma unroll
      for (int j = 0; j < 2 * kPairs; ++j) sums[j / 2][j % 2] = ptx::mul(sums[j / 2][j % 2], fade);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float share = first + i < count ? exp2f(weights[i].peak - peak) : 0;
      total = ptx::fma(share, weights[i].total, total);
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        sums[j][0] = ptx::fma(share, pairs[i][j].first, sums[j][0]);
        sums[j][1] = ptx::fma(share, pairs[i][j].second, sums[j][1]);
      }
    }
  }
};
