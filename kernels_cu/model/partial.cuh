// One query's attention over some of the keys, and how several of those become one.
#pragma once
#include "model/softmax.cuh"

// The padding puts neighbouring queries into different banks.
template <int kHead>
struct alignas(16) Partial {
  float sums[kHead], peak, total, padding[6];

  // Warp. Stores the first `count` queries.
  static DEVICE void store(const OnlineSoftmax<kHead>& softmax, Partial* to, int count) {
    const int pair = threadIdx.x % kLanes / 4, quad = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pair + 8 * i >= count) return;
      Partial& own = to[pair + 8 * i];
#pragma unroll
      for (int j = 0; j < kHead / 4; ++j)
        own.sums[j / 2 * 8 + 2 * quad + j % 2] = softmax.sums[j / 2].value[2 * i + j % 2];
      if (quad == 0) own.peak = softmax.peaks[i], own.total = softmax.totals[i];
    }
  }
};

// A warp's sum of partials, in their order. One with no keys changes no bit.
template <int kHead>
class Merged {
 public:
  // The partials lie kWarpQueries apart.
  DEVICE Merged(const Partial<kHead>* partials, int count) {
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) add(partials, first, count);
  }

  DEVICE void store(Partial<kHead>& to) const {
    ((Columns*)to.sums)[lane] = sums;
    if (lane == 0) to.peak = peak, to.total = total;
  }

  DEVICE void store_result(u32* y, int head) const {
#pragma unroll
    for (int i = 0; i < kColumns; i += 2)
      if (kColumns * lane + i < head)
        y[(kColumns * lane + i) / 2] =
            BF16::round(__fdividef(sums.value[i], total), __fdividef(sums.value[i + 1], total));
  }

 private:
  static constexpr int kColumns = kHead / kLanes;
  static constexpr int kBatch = 8;  // Their loads are in flight at once.
  struct alignas(4 * kColumns) Columns {
    float value[kColumns];
  };

  const int lane = threadIdx.x % kLanes;
  Columns sums = {};
  float peak = kNoPeak, total = 0;

  DEVICE void add(const Partial<kHead>* partials, int first, int count) {
    Columns columns[kBatch];
    float peaks[kBatch], totals[kBatch];
    const float before = peak;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Partial<kHead>& from = partials[math::min(first + i, count - 1) * kWarpQueries];
      columns[i] = ((const Columns*)from.sums)[lane], peaks[i] = from.peak, totals[i] = from.total;
      peak = fmaxf(peak, peaks[i]);
    }
    const float fade = exp2f(before - peak);
    total = ptx::mul(total, fade);
#pragma unroll
    for (float& sum : sums.value) sum = ptx::mul(sum, fade);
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
