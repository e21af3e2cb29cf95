// Picks the next token from each row of logits, and moves the text on.
//
// Sampling is the largest logit after adding Gumbel noise. The noise is a hash of the seed, the
// position and the token, so a pick does not depend on how the text was cut into steps.
#pragma once
#include "common/last_block.cuh"
#include "pipeline/cards.cuh"

constexpr int kPickThreads = 256;
constexpr int kThreadLogits = 8;

// It lies in device memory, so that one graph serves all settings.
struct Sampling {
  i64 seed;
  float temperature, top_p;
  int top_k;
};

struct PickArguments {
  const float* logits;  // Of the last `rows` of the tokens.
  const Sampling* sampling;
  int* start;  // The position of the first token. It moves on to that of the last pick,
  int* ids;    // which becomes the first of these.
  int* picks;  // By position, where the host can see them. -1 says that a logit was not finite.
  u64* best;   // For each row. It is 0 before a launch, and after it.
  u32* finished;
  int tokens, rows, vocabulary;
};

// The finalizer of SplitMix64.
DEVICE u64 mix(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

DEVICE float gumbel(u64 seed, u64 position, u32 id) {
  const float uniform = ((mix(mix(seed) + (position << 32 | id)) >> 32) + 0.5f) * 0x1p-32f;
  return -logf(-log1pf(-uniform));
}

// Larger for a larger score, and then for a smaller id. A NaN is the largest.
DEVICE u64 rank_of(float score, u32 id) {
  const u32 bits = __float_as_uint(score);
  return u64(score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~id;
}

DEVICE int id_of(u64 rank) {
  constexpr u32 kMinusInfinity = 0x007fffff, kInfinity = 0xff800000;
  return rank >> 32 > kMinusInfinity && rank >> 32 < kInfinity ? ~u32(rank) : -1;
}

// A block takes kPickThreads * kThreadLogits of one row, and has a word of shared memory.
template <class Card>
__global__ void pick(const __grid_constant__ PickArguments a) {
  const Sampling sampling = *a.sampling;
  const int end = *a.start + a.tokens, first_position = end - a.rows + 1, row = blockIdx.x % a.rows;
  const int first = blockIdx.x / a.rows * kPickThreads * kThreadLogits + threadIdx.x;
  const auto id = [&](int i) { return math::min(first + i * kPickThreads, a.vocabulary - 1); };
  float noise[kThreadLogits] = {};
  if (sampling.temperature > 0)
#pragma unroll
    for (int i = 0; i < kThreadLogits; ++i)
      noise[i] = sampling.temperature * gumbel(sampling.seed, first_position + row, id(i));
  Card::pdl_wait();  // The previous kernel may still be writing the logits.

  u64 best = 0;
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i)
    best = math::max(best, rank_of(a.logits[(i64)row * a.vocabulary + id(i)] + noise[i], id(i)));
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    best = math::max(best, __shfl_xor_sync(~0u, best, distance));
  if (threadIdx.x % kLanes == 0) atomicMax(a.best + row, best);

  if (!is_last_block(a.finished, gridDim.x, ptx::pointer<u32>(ptx::shared_start()))) return;
  if (threadIdx.x >= a.rows) return;
  const int picked = a.picks[first_position + threadIdx.x] = id_of(a.best[threadIdx.x]);
  a.best[threadIdx.x] = 0;
  if (threadIdx.x == a.rows - 1) *a.start = end, *a.ids = math::max(picked, 0);
}
