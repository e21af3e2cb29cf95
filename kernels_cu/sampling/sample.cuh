// Samples the next token from each row of logits, and moves each sequence on.
//
// A sample is the largest logit after adding Gumbel noise. The noise is a hash of the seed, the
// position and the token, so a sample does not depend on how the text was cut into steps.
#pragma once
#include "common/last_block.cuh"
#include "pipeline/cards.cuh"
#include "sampling/settings.cuh"

constexpr int kSampleThreads = 256;
constexpr int kThreadLogits = 8;
constexpr int kMailboxTokens = 64;

// The settings, starts and seats must have been written before the last launch without PDL.
struct SampleArguments {
  const float* logits;  // They belong to the last `sequence_rows` of each sequence's tokens.
  const float* least;   // For each row, the least logit that may be sampled. It may be null.
  const Sampling* sampling;
  // These three become the input of a step that has each sequence's last sample as its one token.
  int *starts, *seats, *ids;
  // [slot][position % kMailboxTokens], on the host. -1 says that a logit was not finite.
  int* mailboxes;
  u64* best;  // For each row. It is 0 before a launch, and after it.
  u32* finished;
  int tokens, rows, sequence_rows, vocabulary;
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

// Which sequence a row of logits belongs to, and the position of the token that it gives.
struct SampledRow {
  int sequence, slot, position;
  bool is_last;

  DEVICE SampledRow(const SampleArguments& a, int row) : sequence(row / a.sequence_rows) {
    const int later_rows = (sequence + 1) * a.sequence_rows - 1 - row;
    slot = a.seats[2 * sequence], is_last = later_rows == 0;
    position = a.starts[sequence] + a.tokens - a.seats[2 * sequence + 1] - later_rows;
  }
};

// A block takes kSampleThreads * kThreadLogits of one row, and has a word of shared memory.
template <class Card>
__global__ void sample(const __grid_constant__ SampleArguments a) {
  const int row = blockIdx.x % a.rows;
  const SampledRow own(a, row), reported(a, math::min<int>(threadIdx.x, a.rows - 1));
  const Sampling sampling = a.sampling[own.slot];
  const int first = blockIdx.x / a.rows * kSampleThreads * kThreadLogits + threadIdx.x;
  const auto id = [&](int i) { return math::min(first + i * kSampleThreads, a.vocabulary - 1); };
  float noise[kThreadLogits] = {};
  if (sampling.temperature > 0)
#pragma unroll
    for (int i = 0; i < kThreadLogits; ++i)
      noise[i] = sampling.temperature * gumbel(sampling.seed, own.position, id(i));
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
  if (threadIdx.x >= a.rows) return;
  const int token = id_of(a.best[threadIdx.x]), sequence = reported.sequence;
  a.best[threadIdx.x] = 0;
  a.mailboxes[reported.slot * kMailboxTokens + reported.position % kMailboxTokens] = token;
  if (!reported.is_last) return;
  a.starts[sequence] = reported.position, a.seats[2 * sequence + 1] = 0;
  a.ids[sequence] = math::max(token, 0);
}
