// An MoE router for few tokens, in one kernel: it computes logits in float32, and gives each
// token's top-k experts and their weights.
//
// The blocks of a token tile share out the experts, and post their logits in scratch memory. With a
// norm, one more block posts each token's factor, after its logits. The tile's last block collects
// them as they come, and makes the choices. A logit's bits do not depend on how the work was
// shared.
#pragma once
#include "experts/chooser.cuh"

// Each warp multiplies kTokens tokens by kExperts experts, and a lane loads kAhead runs of 8
// columns of each at a time.
template <class X, class Router, class Gain, int kTokens, int kExperts, int kAhead, int kSlots,
          class Card>
struct FewTokens {
  static constexpr int kAtOnce = kAhead > 8 ? 4 : kAhead;  // More of the router would spill.
  static constexpr bool kReadsEarly = kExperts == 1;  // Whether it may read the router before x.
  // A token's posts lie as the chooser's values do.
  static constexpr int kFactorAt = kSlots * kLanes, kGateAt = kFactorAt + 1;
  static constexpr int kPosts = (kSlots + 1) * kLanes;

  const RouteArguments& a;
  const int lane = threadIdx.x % kLanes, warps = blockDim.x / kLanes;
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int tile = blockIdx.x / a.tile_blocks, slice = blockIdx.x % a.tile_blocks, k = a.norm.k;
  const int first_token = tile * kTokens, tokens = math::min(kTokens, a.tokens - first_token);
  const int first_expert = (slice * warps + warp) * kExperts;

  DEVICE const u8* x_row(int token) const {
    return a.x + (first_token + math::min(token, tokens - 1)) * a.x_stride;
  }

  DEVICE Post* posts(int token) const { return (Post*)a.logits + (first_token + token) * kPosts; }

  // A prefetch gives no value, so it may precede the PDL wait.
  DEVICE void prefetch() const {
    if (tile > 0) return;  // Later token tiles find the router in L2.
    if constexpr (kNorms<Gain>) a.norm.prefetch_gain(blockDim.x);
    for (int row = first_expert; row < math::min(first_expert + kExperts, a.rows); ++row)
      for (int first = Router::kLineK * lane; first < k; first += Router::kLineK * kLanes)
        ptx::prefetch(Router::find(a, row, first));
  }

  // The previous kernel may still write x, or use this scratch memory. Unless they are settled, it
  // may write the router and the gain too.
  DEVICE void multiply() const {
    prefetch();
    if (!kReadsEarly || !a.norm.is_settled) Card::pdl_wait();
    float sums[kTokens][kExperts] = {};
#pragma unroll 1
    for (int done = 0; done < k; done += 8 * kLanes * kAhead) {
      const int start = ptx::keep(done + 8 * lane);  // Or every run's addresses stay in registers.
      float scaled[kAhead][kExperts][8];
      Eight<X> x[kAhead * kTokens];
      const auto read_x = [&] {
        read_runs(
            x, k, [&](int i) { return x_row(i % kTokens); },
            [=](int i) { return start + 8 * kLanes * (i / kTokens); });
      };
      if (!kReadsEarly) read_x();
#pragma unroll
      for (int run = 0; run < kAhead; run += kAtOnce)
        read_router<Router, Gain, kAtOnce>(scaled + run, a, start + 8 * kLanes * run, 8 * kLanes,
                                           [&](int expert) { return first_expert + expert; });
      if (kReadsEarly) Card::pdl_wait(), read_x();
#pragma unroll
      for (int step = 0; step < 8 * kAhead; ++step)
#pragma unroll
        for (int i = 0; i < kTokens * kExperts; ++i) {
          const int run = step / 8, token = i / kExperts, expert = i % kExperts;
          float& sum = sums[token][expert];
          sum = ptx::fma(x[run * kTokens + token][step % 8], scaled[run][expert][step % 8], sum);
        }
    }
#pragma unroll
    for (int i = 0; i < kTokens * kExperts; ++i) {
      const int token = i / kExperts, expert = first_expert + i % kExperts;
      const float sum = warp_sum(sums[token][i % kExperts]);
      if (lane == i && token < tokens && expert < a.rows)
        posts(token)[expert < a.experts ? expert : kGateAt].send(sum);
    }
  }

  DEVICE void post_factors() const {
    Card::pdl_wait();  // The previous kernel may still write x, or use this scratch memory.
#pragma unroll 1
    for (int token = warp; token < tokens; token += warps)
      if (const float factor = find_factor<X, math::max(kAhead, 8)>(a.norm, x_row(token));
          lane == 0)
        posts(token)[kFactorAt].send(factor);
  }

  // A warp takes a token at a time.
  DEVICE void choose() const {
    Card::pdl_wait();  // The previous kernel may still use this scratch memory.
    const bool has_last = lane == 0 ? kNorms<Gain> : lane == 1 && a.shared;
#pragma unroll 1
    for (int token = warp; token < tokens; token += warps)
      Chooser<kSlots>(a, first_token + token).run([&](float (&values)[kSlots + 1]) {
        Post::collect<kLanes>(values, posts(token) + lane, [&](int i) {
          return i < kSlots ? i * kLanes + lane < a.experts : has_last;
        });
      });
  }
};

template <class X, class Router, class Gain, int kTokens, int kExperts, int kAhead, int kSlots,
          class Card>
__global__ void __launch_bounds__(kLanes* kMostRouterWarps, 1)
    route(const __grid_constant__ RouteArguments a) {
  Card::pdl_launch_dependents();  // The next kernel can then set itself up early.
  const FewTokens<X, Router, Gain, kTokens, kExperts, kAhead, kSlots, Card> job{a};
  if (job.slice == a.tile_blocks - 1) job.choose();
  else if (kNorms<Gain> && job.slice == a.tile_blocks - 2) job.post_factors();
  else job.multiply();
}
