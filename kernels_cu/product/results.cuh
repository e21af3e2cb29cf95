// The results that one lane holds, between the main loop and the store.
#pragma once
#include "common/numbers.cuh"

// Where a lane's results begin.
struct Origin {
  int strip, row;
  int first, left;  // The first token's position, and the batch's tokens from there on.

  // An offset past the batch's end gives the position of its last token.
  DEVICE int position_at(int offset) const { return first + math::min(offset, left - 1); }
};

// A lane's results from kN8s fragments of kStrips strips: two neighbouring channels, and the one
// or two tokens that its two rows of each n8 stand for.
template <int kStrips, int kN8s, int kTerms>
struct LaneResults : Origin {
  static constexpr int kRun = 2 / kTerms, kTokens = kN8s * kRun;

  float sums[kStrips][kTokens][2] = {};

  static DEVICE constexpr int offset(int token) { return token / kRun * 4 * kRun + token % kRun; }
  DEVICE bool has(int token) const { return offset(token) < left; }
  DEVICE int position(int token) const { return position_at(offset(token)); }

  DEVICE void add(int member, int n8, SumFragment fragment, float factor) {
#pragma unroll
    for (int i = 0; i < 4; i += kTerms) {
      const float* rows = fragment.value + i;
      float& sum = sums[member][n8 * kRun + i % 2][i / 2];
      sum = ptx::fma(kTerms > 1 ? ptx::add(rows[0], rows[1]) : rows[0], factor, sum);
    }
  }
};
