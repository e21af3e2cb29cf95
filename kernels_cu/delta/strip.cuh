// A warp's share of a head's matrix S, in registers: all the keys of 16 values.
//
// The values of a head never mix before its norm, so warps need nothing from each other. A strip is
// held as the sums of mma, with values for channels and keys for tokens. It is then also the first
// operand of S'k. A lane has two values, and the four neighbouring keys 16 j + 4 quad + {0, 1, 2,
// 3} in the fragments 2 j and 2 j + 1.
#pragma once
#include "delta/arguments.cuh"

// A number for each of a lane's two values.
struct alignas(8) ValuePair {
  float of[2];
};

template <class Sizes>
struct MatrixStrip {
  static constexpr int kFragments = Sizes::kKeys / 8;

  HeadMemory<Sizes>& memory;
  const int strip;
  const int lane = threadIdx.x % kLanes;  // The lane of the mma whose elements this thread holds.
  const int quad = lane % 4;
  const int first_value = strip * kStripChannels + lane / 4 * 2;
  SumFragment sums[kFragments];

  DEVICE float& element(int j, int key, int value) {
    return sums[2 * j + key / 2].value[2 * value + key % 2];
  }
  DEVICE Float4 own_keys(const float* x, int j) const { return ((const Float4*)x)[4 * j + quad]; }

  DEVICE void load() {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) sums[i] = memory.matrix[strip][i][lane];
  }

  DEVICE void store() const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) memory.matrix[strip][i][lane] = sums[i];
  }

  DEVICE void fill(float value) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) sums[i] = {{value, value, value, value}};
  }

  // New tokens and logged ones both come through here, and so leave the same bits.
  DEVICE void update(const float* k, ValuePair u, float decay) {
#pragma unroll
    for (int j = 0; j < kFragments / 2; ++j) {
      const Float4 keys = own_keys(k, j);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& own = element(j, i % 4, i / 4);
        own = ptx::fma(keys.value[i % 4], u.of[i / 4], ptx::mul(own, decay));
      }
    }
  }

  DEVICE void replay(const Update<Sizes>* log, int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      update(log[i].k, *(const ValuePair*)(log[i].u + first_value), log[i].decay);
  }
};

// How a pass reaches its start from what a head remembers.
struct Resumption {
  int committed, pending;  // The updates from `committed` on that must be replayed.
  bool is_lost;            // The start lies outside the log.

  template <class Sizes>
  DEVICE Resumption(const HeadMemory<Sizes>& memory, int start)
      : committed(start ? memory.committed : 0),
        pending(start - committed),
        is_lost(start && (u32(pending) > kLogTokens || start > memory.end)) {
    if (is_lost) pending = 0;
  }

  // The matrix was loaded before the positions were known, to spare a trip to memory.
  template <class Sizes>
  DEVICE void catch_up(MatrixStrip<Sizes>& strip, const Update<Sizes>* log) const {
    if (is_lost || committed == 0) strip.fill(is_lost ? not_a_number() : 0);
    strip.replay(log, pending);
  }
};
