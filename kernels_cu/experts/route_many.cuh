// An MoE router for many tokens. One kernel multiplies on the tensor cores, and leaves the products
// in scratch memory as (tokens, rows) floats. In another, a warp makes each token's choices.
//
// tf32 holds a 16-bit float exactly, and a float32 to 21 bits as the sum of two terms. So the
// logits are as good as those of float32 arithmetic, which a near tie between two experts needs.
#pragma once
#include "experts/chooser.cuh"

constexpr int kLogitWarps = 8;
constexpr int kLogitRows = 32;
constexpr int kLogitTokens = 32;

// A fragment of floats, as two terms.
template <class Fragment>
struct Terms {
  Fragment high, low;

  DEVICE void set(int word, float value) {
    high.word[word] = __float_as_uint(value) & 0xffffe000;
    low.word[word] = __float_as_uint(ptx::add(value, -__uint_as_float(high.word[word])));
  }
};

// A block takes kLogitTokens tokens by kLogitRows rows of the router, and its warps split K. A sum
// does not care about the order of its k, so each lane feeds the mmas from runs of 8 neighbouring
// columns, straight from global memory.
template <class X, class Router, class Gain, class Card>
__global__ void __launch_bounds__(kLanes* kLogitWarps, 2)
    find_logits(const __grid_constant__ RouteArguments a) {
  constexpr int kStrips = kLogitRows / kStripChannels, kN8s = kLogitTokens / 8;
  constexpr bool kSplitsX = X::kTerms > 1;
  constexpr bool kSplitsRouter = Router::Run::kSize > 2 || kNorms<Gain>;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, k = a.norm.k;
  const int pair = lane / 4, quad = lane % 4;
  const int first_token = blockIdx.x / a.tile_blocks * kLogitTokens;
  const int first_row = blockIdx.x % a.tile_blocks * kLogitRows + 2 * pair;
  Card::pdl_launch_dependents();  // The next kernel can then set itself up early.
  Card::pdl_wait();  // The previous kernel may still write x, or use this scratch memory.

  SumFragment sums[kStrips][kN8s] = {};
#pragma unroll 1
  for (int start = 32 * warp; start < k; start += 32 * kLogitWarps) {
    const int first = start + 8 * quad;
    float w[2 * kStrips][8];
    Eight<X> x[kN8s];
    const auto x_row = [&](int n8) {
      return a.x + math::min(first_token + 8 * n8 + pair, a.tokens - 1) * a.x_stride;
    };
    read_runs(x, k, x_row, [=](int) { return first; });
    read_router<Router, Gain, 1>(&w, a, first, 0,
                                 [=](int i) { return first_row + i / 2 * kStripChannels + i % 2; });
#pragma unroll
    for (int column = 0; column < 8; column += 2) {
      Terms<WeightFragment> rows[kStrips];
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i)
        rows[i / 4].set(i % 4, w[i / 4 * 2 + i % 2][column + i % 4 / 2]);
#pragma unroll
      for (int n8 = 0; n8 < kN8s; ++n8) {
        Terms<TokenFragment> tokens;
#pragma unroll
        for (int i = 0; i < 2; ++i)
          if (kSplitsX) tokens.set(i, x[n8][column + i]);
          else tokens.high.word[i] = __float_as_uint(x[n8][column + i]);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          SumFragment& sum = sums[strip][n8];
          if (kSplitsX) sum = ptx::mma_tf32(rows[strip].high, tokens.low, sum);
          if (kSplitsRouter) sum = ptx::mma_tf32(rows[strip].low, tokens.high, sum);
          sum = ptx::mma_tf32(rows[strip].high, tokens.high, sum);
        }
      }
    }
  }

  // The warps' sums meet in shared memory, as [fragment][warp][lane].
  SumFragment* const parts = ptx::pointer<SumFragment>(ptx::shared_start()) + lane;
#pragma unroll
  for (int i = 0; i < kStrips * kN8s; ++i)
    parts[(i * kLogitWarps + warp) * kLanes] = sums[i / kN8s][i % kN8s];
  __syncthreads();  // Every warp's sums are written.
  for (int fragment = warp; fragment < kStrips * kN8s; fragment += kLogitWarps) {
    SumFragment sum = {};
#pragma unroll
    for (int i = 0; i < kLogitWarps; ++i) add_to(sum, parts[(fragment * kLogitWarps + i) * kLanes]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + fragment / kN8s * kStripChannels + i / 2;
      const i64 token = first_token + fragment % kN8s * 8 + 2 * quad + i % 2;
      if (row < a.rows && token < a.tokens) ((float*)a.logits)[token * a.rows + row] = sum.value[i];
    }
  }
}

template <class X, int kSlots, class Card>
__global__ void __launch_bounds__(kLanes* kMostRouterWarps)
    choose_experts(const __grid_constant__ RouteArguments a) {
  const int token = blockIdx.x * kMostRouterWarps + ptx::keep_uniform(threadIdx.x / kLanes);
  const int lane = threadIdx.x % kLanes;
  Card::pdl_launch_dependents();  // The next kernel can then set itself up early.
  Card::pdl_wait();               // The previous kernel writes the products.
  if (token >= a.tokens) return;
  const float* products = (const float*)a.logits + (i64)token * a.rows;
  Chooser<kSlots>(a, token).run([&](float (&values)[kSlots + 1]) {
#pragma unroll
    for (int i = 0; i <= kSlots; ++i)
      values[i] = products[math::min(i * kLanes + lane, a.rows - 1)];
    const float factor = a.norm.gain ? find_factor<X, 8>(a.norm, a.x + token * a.x_stride) : 1;
    if (lane == 0) values[kSlots] = factor;
  });
}
