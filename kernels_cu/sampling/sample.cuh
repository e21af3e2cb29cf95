// Samples the next token from each row of logits. The last block then moves each sequence on.
//
// A sample is the largest logit after adding Gumbel noise. The noise is a hash of the seed, the
// position and the token, so a sample does not depend on how the text was cut into steps. A
// drafter gets the same noise as the model, so that the two agree wherever their logits are close.
#pragma once
#include "common/last_block.cuh"
#include "pipeline/cards.cuh"
#include "sampling/accept.cuh"

constexpr int kSampleThreads = 256;
constexpr int kThreadLogits = 8;

// The settings, starts and seats must have been written before the last launch without PDL.
struct SampleArguments {
  const float* logits;  // They belong to the last `sequence_rows` of each sequence's tokens.
  const float* least;   // For each row, the least logit that may be sampled. It may be null.
  const Sampling* sampling;
  Acceptance acceptance;
  u64* best;  // For each row. It is 0 before a launch, and after it.
  u32* finished;
  int tokens, rows, sequence_rows, vocabulary;
  int lag;  // As in Follower, if this is a drafter's pass.
};

// The finalizer of SplitMix64.
DEVICE u64 mix(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// The largest of 32 random bits would round to a uniform of 1, whose noise is minus infinity.
DEVICE float gumbel(u64 seed, u64 position, u32 id) {
  const float uniform = ((mix(mix(seed) + (position << 32 | id)) >> 32) + 0.5f) * 0x1p-32f;
  return -logf(-log1pf(-fminf(uniform, 1 - 0x1p-24f)));
}

// A candidate is larger for a larger score, and then for a smaller id.
DEVICE u64 candidate(float score, u32 id) { return u64(rank_of(score)) << 32 | ~id; }

DEVICE int id_of(u64 candidate) {
  constexpr u32 kMinusInfinity = 0x007fffff, kInfinity = 0xff800000;
  return candidate >> 32 > kMinusInfinity && candidate >> 32 < kInfinity ? ~u32(candidate) : -1;
}

// A sequence's slot, and the position of its first sample.
struct SampledSequence {
  int slot, position;
  bool is_idle;

  DEVICE SampledSequence(const SampleArguments& a, int index) {
    const PassInput& input = a.acceptance.input;
    slot = input.seats[2 * index], is_idle = input.starts[index] == -1;
    position = input.starts[index] + a.tokens - input.seats[2 * index + 1] - a.sequence_rows + 1;
  }
};

// A block takes kSampleThreads * kThreadLogits of one row, and has a word of shared memory.
template <class Card>
__global__ void sample(const __grid_constant__ SampleArguments a) {
  const int row = blockIdx.x % a.rows, sequences = a.rows / a.sequence_rows;
  const SampledSequence own(a, row / a.sequence_rows);
  const SampledSequence moved(a, math::min<int>(threadIdx.x, sequences - 1));
  const int position = own.position + row % a.sequence_rows + a.lag;
  const Sampling sampling = a.sampling[own.slot];
  const int first = blockIdx.x / a.rows * kSampleThreads * kThreadLogits + threadIdx.x;
  const auto id = [&](int i) { return math::min(first + i * kSampleThreads, a.vocabulary - 1); };
  float noise[kThreadLogits] = {};
  if (sampling.temperature > 0)
#pragma unroll
    for (int i = 0; i < kThreadLogits; ++i)
      noise[i] = sampling.temperature * gumbel(sampling.seed, position, id(i));
  Card::pdl_wait();  // The previous kernel may still be writing the logits.

  const float least = a.least ? a.least[row] : not_a_number();  // No logit is less than a NaN.
  u64 best = 0;
#pragma unroll
  for (int i = 0; i < kThreadLogits; ++i) {
    const float logit = a.logits[(i64)row * a.vocabulary + id(i)];
    best = math::max(best, logit < least ? 0 : candidate(logit + noise[i], id(i)));
  }
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    best = math::max(best, __shfl_xor_sync(~0u, best, distance));
  if (threadIdx.x % kLanes == 0 && best) atomicMax(a.best + row, best);

  if (!is_last_block(a.finished, gridDim.x, ptx::pointer<u32>(ptx::shared_start()))) return;
  if (threadIdx.x >= sequences) return;
  u64* const winners = a.best + threadIdx.x * a.sequence_rows;
  const auto sample_of = [&](int i) { return id_of(winners[i]); };
  if (!moved.is_idle)
    a.acceptance.run(threadIdx.x, moved.slot, moved.position, a.sequence_rows, sample_of);
  for (int i = 0; i < a.sequence_rows; ++i) winners[i] = 0;
}
