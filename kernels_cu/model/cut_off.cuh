// Top-k and then top-p: the logits that they leave out become minus infinity.
//
// Nothing is sorted. Each logit's distance from the largest is a 24-bit integer, and two histograms
// of 12 bits each find the distance at which the count or the probability is reached. Tokens at
// that same distance all stay. Probabilities are added as integers, so their order does not matter.
#pragma once
#include "model/pick.cuh"

constexpr int kCutOffThreads = 1024;

struct CutOffArguments {
  float* logits;
  const Sampling* sampling;
  int vocabulary;
};

struct CutOffMemory {
  static constexpr int kBits = 12, kBins = 1 << kBits, kWarps = kCutOffThreads / kLanes;
  u32 bins[kBins], warp_counts[kWarps];
  float of_warps[kWarps];
  u32 bin, before;  // Where the target is reached, and what the bins before that hold.
};

struct CutOff {
  static constexpr int kBits = CutOffMemory::kBits, kBins = CutOffMemory::kBins;
  static constexpr u32 kFarthest = kBins * kBins - 1;
  static constexpr float kUnit = 0x1p-19f;  // So a token beyond is exp(32) times less likely.

  float* const logits;
  const int vocabulary;
  const Sampling sampling;
  CutOffMemory& memory = *ptx::pointer<CutOffMemory>(ptx::shared_start());
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const float scale = 1 / (sampling.temperature * kUnit);
  float peak = -3e38f;

  DEVICE void run() {
    each_logit([&](float& logit) { peak = fmaxf(peak, logit); });
    peak = over_block(peak, [](float a, float b) { return fmaxf(a, b); });
    u32 limit = kFarthest;
    if (sampling.top_k) limit = reach(sampling.top_k, limit, [](u32) { return 1u; });
    if (sampling.top_p < 1) {
      const auto weight = [](u32 distance) { return __expf(distance * -kUnit); };
      float total = 0;
      each_logit(
          [&](float& logit) { total += distance(logit) <= limit ? weight(distance(logit)) : 0; });
      const float factor = 0x1p31f / over_block(total, [](float a, float b) { return a + b; });
      limit = reach(u32(sampling.top_p * 0x1p31f) + 1, limit,
                    [&](u32 distance) { return u32(weight(distance) * factor); });
    }
    each_logit([&](float& logit) {
      if (distance(logit) > limit) logit = __uint_as_float(0xff800000);
    });
  }

  // That of a NaN is 0, so that it stays to be reported.
  DEVICE u32 distance(float logit) const {
    return u32(fminf(fmaxf((peak - logit) * scale, 0), kFarthest + 1));
  }

  template <class Visit>
  DEVICE void each_logit(Visit visit) const {
#pragma unroll 5
    for (int id = threadIdx.x; id < vocabulary; id += kCutOffThreads) visit(logits[id]);
  }

  template <class Combine>
  DEVICE float over_block(float value, Combine combine) const {
    for (int mask = 1; mask < kLanes; mask *= 2)
      value = combine(value, __shfl_xor_sync(~0u, value, mask));
    if (lane == 0) memory.of_warps[warp] = value;
    __syncthreads();  // Every warp has written its own.
    value = memory.of_warps[0];
    for (int other = 1; other < memory.kWarps; ++other)
      value = combine(value, memory.of_warps[other]);
    __syncthreads();  // They may be written again.
    return value;
  }

  // The least distance, up to `limit`, within which the weights add up to `target`.
  template <class Weight>
  DEVICE u32 reach(u32 target, u32 limit, Weight weight) const {
    u32 found = 0;
    for (int shift = kBits; shift >= 0; shift -= kBits) {
      for (int bin = threadIdx.x; bin < kBins; bin += kCutOffThreads) memory.bins[bin] = 0;
      __syncthreads();  // The bins are empty.
      each_logit([&](float& logit) {
        const u32 own = distance(logit);
        if (own <= limit && own >> (shift + kBits) == found)
          atomicAdd(memory.bins + (own >> shift) % kBins, weight(own));
      });
      find_bin(target);
      if (memory.bin == kBins) return limit;
      found = found << kBits | memory.bin, target -= memory.before;
    }
    return found;
  }

  DEVICE void find_bin(u32 target) const {
    constexpr int kOwn = kBins / kCutOffThreads;
    const u32* own = memory.bins + kOwn * threadIdx.x;
    __syncthreads();  // The bins are full.
    u32 sum = 0;
    for (int i = 0; i < kOwn; ++i) sum += own[i];
    u32 through = sum;
    for (int back = 1; back < kLanes; back *= 2) {
      const u32 other = __shfl_sync(~0u, through, math::max(lane - back, 0));
      if (lane >= back) through += other;
    }
    if (lane == kLanes - 1) memory.warp_counts[warp] = through;
    if (threadIdx.x == 0) memory.bin = kBins;
    __syncthreads();  // Every warp has written its count.
    u32 before = through - sum;
    for (int other = 0; other < warp; ++other) before += memory.warp_counts[other];
    for (int i = 0; i < kOwn; before += own[i++])
      if (before < target && before + own[i] >= target)
        memory.bin = kOwn * threadIdx.x + i, memory.before = before;
    __syncthreads();  // The one thread that has found it has said so.
  }
};

// One block for each row.
template <class Card>
__global__ void __launch_bounds__(kCutOffThreads)
    cut_off(const __grid_constant__ CutOffArguments a) {
  Card::pdl_launch_dependents();
  Card::pdl_wait();  // The previous kernel may still be writing the logits.
  CutOff{a.logits + (i64)blockIdx.x * a.vocabulary, a.vocabulary, *a.sampling}.run();
}
