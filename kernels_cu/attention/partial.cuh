// One query's attention over some of the keys, and how several of those become one.
#pragma once
#include "attention/softmax.cuh"

// The padding puts neighbouring queries into different banks.
template <int kHead>
struct alignas(16) Partial {
  float sums[kHead], peak, total, padding[6];

  struct alignas(8) Pair {
    float first, second;
  };

  // A whole warp calls this. Stores the warp's slice of the first `count` queries.
  template <class V>
  static DEVICE void store(const OnlineSoftmax<V>& softmax, int slice, Partial* to, int count) {
    const int pair = threadIdx.x % kLanes / 4, quad = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pair + 8 * i >= count) return;
      Partial& own = to[pair + 8 * i];
      float* const sums = own.sums + slice * V::kSliceColumns + 2 * quad;
#pragma unroll
      for (int n8 = 0; n8 < V::kSliceColumns / 8; ++n8)
        *(Pair*)(sums + 8 * n8) = {softmax.sums[n8].value[2 * i],
                                   softmax.sums[n8].value[2 * i + 1]};
      if (quad == 0 && slice == 0) own.peak = softmax.peaks[i], own.total = softmax.totals[i];
    }
  }
};

// A warp's sum of one slice of some partials, in their order. A partial with no keys changes no
// bit of the sum. The loads of kBatch partials are in flight at once.
template <class V, int kBatch>
class Merged {
 public:
  using Part = Partial<V::kHead>;

  // The partials lie kWarpQueries apart.
  DEVICE Merged(const Part* partials, int count, int slice)
      : column(slice * V::kSliceColumns + threadIdx.x % kLanes * kColumns) {
    add<false>(partials, 0, count);
#pragma unroll 1
    for (int first = kBatch; first < count; first += kBatch) add<true>(partials, first, count);
  }

  DEVICE void store(Part& to) const {
    *(Columns*)(to.sums + column) = sums;
    if (column == 0) to.peak = peak, to.total = total;
  }

  DEVICE void store_result(const Sequence<V>& sequence, int query, int head) const {
    const float factor = __fdividef(1, sequence.with_sink(total, peak, query));
    const auto output = sequence.output(query);
#pragma unroll
    for (int i = 0; i < kColumns; i += 2)
      if (column + i < head)
        output.store(column + i, factor * sums.value[i], factor * sums.value[i + 1]);
  }

 private:
  static constexpr int kColumns = V::kSliceColumns / kLanes;
  struct alignas(4 * kColumns) Columns {
    float value[kColumns];
  };

  const int column;
  Columns sums = {};
  float peak = kNoPeak, total = 0;

  template <bool kFades>
  DEVICE void add(const Part* partials, int first, int count) {
    Columns columns[kBatch];
    float peaks[kBatch], totals[kBatch];
    const float before = peak;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Part& from = partials[math::min(first + i, count - 1) * kWarpQueries];
      columns[i] = *(const Columns*)(from.sums + column);
      peaks[i] = from.peak, totals[i] = from.total;
      peak = fmaxf(peak, peaks[i]);
    }
    if constexpr (kFades) {
      const float fade = exp2f(before - peak);
      total = ptx::mul(total, fade);
#pragma unroll
      for (float& sum : sums.value) sum = ptx::mul(sum, fade);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float share = first + i < count ? exp2f(peaks[i] - peak) : 0;
      total = ptx::fma(share, totals[i], total);
#pragma unroll
      for (int j = 0; j < kColumns; ++j)
        sums.value[j] = ptx::fma(share, columns[i].value[j], sums.value[j]);
    }
  }
};
