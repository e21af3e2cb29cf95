// Top-k, top-p and then min-p: finds the least logit of each row that stays. Equal logits all do.
//
// Nothing is sorted. A logit's distance is the number of floats between it and the row's peak, and
// histograms of distances close in on the one at which the count or the probability is reached.
// Probabilities are added as integers, so their order does not matter.
//
// First each warp finds the largest of a run of 128 logits. The last block of a row then goes on
// alone, and reads only the runs whose largest is near enough: with top-k, about k of them.
#pragma once
#include "common/last_block.cuh"
#include "pipeline/cards.cuh"
#include "sampling/settings.cuh"

constexpr int kCutOffThreads = 1024;
constexpr int kRunLogits = 128;

struct CutOffArguments {
  const float* logits;
  const Sampling* sampling;
  const int* seats;  // As in Attention.
  u64* finished;     // A ScratchCounter for each row.
  u32* run_peaks;    // [row][run], as ranks.
  float* least;      // The result, for each row.
  int rows, sequence_rows, vocabulary;
};

struct CutOffMemory {
  static constexpr int kBits = 12, kBins = 1 << kBits, kWarps = kCutOffThreads / kLanes;
  u32 bins[kBins], of_warps[kWarps];
  u32 bin, before;  // The bin in which the target is reached, and what the bins before it hold.
  u32 flag;
};

struct CutOff {
  static constexpr int kBits = CutOffMemory::kBits, kBins = CutOffMemory::kBins;
  static constexpr int kWarps = CutOffMemory::kWarps, kLaneLogits = kRunLogits / kLanes;
  static constexpr float kFarthest = 32;  // A token that is exp(32) times less likely is dropped.

  const CutOffArguments& a;
  const int row = blockIdx.x % a.rows, runs = ceil_div(a.vocabulary, kRunLogits);
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const float* const logits = a.logits + (i64)row * a.vocabulary;
  u32* const run_peaks = a.run_peaks + (i64)row * runs;
  CutOffMemory& memory = *ptx::pointer<CutOffMemory>(ptx::shared_start());
  u32 peak = 0;

  DEVICE void run() {
    const Sampling sampling = a.sampling[a.seats[row / a.sequence_rows * 2]];
    const ScratchCounter counter(a.finished + row);
    find_run_peak(blockIdx.x / a.rows * kWarps + warp);
    if (!counter.is_last_block(gridDim.x / a.rows, &memory.flag)) return;

    for (int run = threadIdx.x; run < runs; run += kCutOffThreads)
      peak = math::max(peak, run_peaks[run]);
    peak = over_block(peak, [](u32 value) { return __reduce_max_sync(~0u, value); });
    u32 limit = peak;
    if (sampling.top_k) limit = keep_top_k(sampling.top_k, limit);
    if (sampling.top_p < 1) limit = keep_top_p(sampling.top_p, sampling.temperature, limit);
    // With a min-p of 0, the second term is minus infinity.
    const float least = value_of(peak) + sampling.temperature * logf(sampling.min_p);
    if (threadIdx.x == 0) a.least[row] = fmaxf(value_of(peak - limit), least);
  }

  DEVICE void find_run_peak(int run) const {
    if (run >= runs) return;
    u32 largest = 0;
    each_in_run(run, [&](u32 rank) { largest = math::max(largest, rank); });
    largest = __reduce_max_sync(~0u, largest);
    if (lane == 0) run_peaks[run] = largest;
  }

  // Once k runs have their largest within a distance, so have k logits. That bound may be rough.
  DEVICE u32 keep_top_k(u32 k, u32 limit) const {
    limit = reach(k, limit, kBins, [&](u32 within, auto add) {
      for (int run = threadIdx.x; run < runs; run += kCutOffThreads)
        if (peak - run_peaks[run] <= within) add(peak - run_peaks[run], 1);
    });
    return reach(k, limit, 1, [&](u32 within, auto add) {
      each_within(within, [&](u32 distance) { add(distance, 1); });
    });
  }

  DEVICE u32 keep_top_p(float p, float temperature, u32 limit) const {
    const float largest = value_of(peak);
    limit = math::min(limit, peak - rank_of(largest - kFarthest * temperature));
    const auto weight = [&](u32 distance) {
      return distance ? __expf((value_of(peak - distance) - largest) / temperature) : 1;
    };
    float total = 0;
    each_within(limit, [&](u32 distance) { total += weight(distance); });
    total = __uint_as_float(over_block(__float_as_uint(total), [](u32 bits) {
      return __float_as_uint(warp_sum(__uint_as_float(bits)));
    }));
    const float factor = 0x1p31f / total;
    return reach(u32(p * 0x1p31f) + 1, limit, 1, [&](u32 within, auto add) {
      each_within(within, [&](u32 distance) { add(distance, u32(weight(distance) * factor)); });
    });
  }

  // A whole warp calls this.
  template <class Visit>
  DEVICE void each_in_run(int run, Visit visit) const {
    const int first = run * kRunLogits + lane;
    float values[kLaneLogits];
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i)
      values[i] = logits[math::min(first + i * kLanes, a.vocabulary - 1)];
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i)
      if (first + i * kLanes < a.vocabulary) visit(rank_of(values[i]));
  }

  // A whole block calls this. Visits the distance of every logit within `limit`. Neighbouring runs
  // go to different warps, since the likeliest tokens often have neighbouring ids.
  template <class Visit>
  DEVICE void each_within(u32 limit, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < runs; first += kCutOffThreads) {
      const int own = first + lane * kWarps + warp;
      u32 waiting = own < runs && peak - run_peaks[own] <= limit ? own + 1 : 0;
      while (const u32 next = __reduce_max_sync(~0u, waiting)) {
        each_in_run(next - 1, [&](u32 rank) {
          if (peak - rank <= limit) visit(peak - rank);
        });
        if (waiting == next) waiting = 0;
      }
    }
  }

  template <class OverWarp>
  DEVICE u32 over_block(u32 value, OverWarp over_warp) const {
    value = over_warp(value);
    if (lane == 0) memory.of_warps[warp] = value;
    __syncthreads();  // Every warp has written its own.
    value = over_warp(memory.of_warps[lane]);
    __syncthreads();  // They may be written again.
    return value;
  }

  // The least distance, up to `limit`, within which the weights add up to `target`. The result may
  // be too large by less than `slack`. `each` gives every distance within a limit and its weight.
  template <class Each>
  DEVICE u32 reach(u32 target, u32 limit, u32 slack, Each each) const {
    for (u32 low = 0; limit - low >= slack;) {
      int shift = 0;
      while ((limit - low) >> shift >= kBins) ++shift;
      for (int bin = threadIdx.x; bin < kBins; bin += kCutOffThreads) memory.bins[bin] = 0;
      __syncthreads();  // The bins are empty.
      each(limit, [&](u32 distance, u32 weight) {
        if (distance >= low) atomicAdd(memory.bins + ((distance - low) >> shift), weight);
      });
      find_bin(target);
      if (memory.bin == kBins) break;
      low += memory.bin << shift, target -= memory.before;
      limit = low + math::min(limit - low, (1u << shift) - 1);
    }
    return limit;
  }

  DEVICE void find_bin(u32 target) const {
    constexpr int kOwn = kBins / kCutOffThreads;
    const u32* own = memory.bins + kOwn * threadIdx.x;
    __syncthreads();  // The bins are full.
    u32 sum = 0;
    for (int i = 0; i < kOwn; ++i) sum += own[i];
    const u32 through = sum_through_lane(sum);
    if (lane == kLanes - 1) memory.of_warps[warp] = through;
    if (threadIdx.x == 0) memory.bin = kBins;
    __syncthreads();  // Every warp has written its sum.
    const u32 of_warp = memory.of_warps[lane];
    u32 before = through - sum + __shfl_sync(~0u, sum_through_lane(of_warp) - of_warp, warp);
    for (int i = 0; i < kOwn; before += own[i++])
      if (before < target && before + own[i] >= target)
        memory.bin = kOwn * threadIdx.x + i, memory.before = before;
    __syncthreads();  // The one thread that has found the bin has said so.
  }

  // A whole warp calls this. The sum of the values of this lane and of those before it.
  DEVICE u32 sum_through_lane(u32 value) const {
    for (int back = 1; back < kLanes; back *= 2) {
      const u32 other = __shfl_sync(~0u, value, math::max(lane - back, 0));
      if (lane >= back) value += other;
    }
    return value;
  }
};

template <class Card>
__global__ void __launch_bounds__(kCutOffThreads, 1)
    cut_off(const __grid_constant__ CutOffArguments a) {
  Card::pdl_launch_dependents();
  Card::pdl_wait();  // The previous kernel may still be writing the logits.
  CutOff{a}.run();
}
