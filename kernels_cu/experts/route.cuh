// An MoE router: it computes logits in float32, and gives each token's top-k experts and their
// weights.
//
// The blocks of a token tile share out the experts, and write their logits to scratch memory. With
// a norm, one more block works out each token's factor, which can be applied after the product. The
// last block to finish makes the choices. A logit's bits do not depend on how the work was shared.
#pragma once
#include "common/last_block.cuh"
#include "pipeline/cards.cuh"
#include "product/problem.cuh"

// Having so few warps leaves registers for a block of the next kernel.
constexpr int kRouterWarps = 4;

struct RouteArguments {
  const u8 *x, *router;  // Rows that are aligned to 16 bytes, and padded to 8 values.
  i64 x_stride, router_stride;
  Norm norm;  // Without a norm, norm.gain is null, but norm.k is still the length of x.
  Addend bias;
  u64* counters;  // One for each token tile.
  float* logits;  // (tokens, experts + 1), where the last is the norm's factor.
  int* ids;       // (tokens, choices)
  float* weights;
  int tokens, experts, choices, tile_blocks;
  int is_sigmoid, normalizes;
};

// 8 values of a row, as they are stored.
template <class Number>
struct Eight {
  static constexpr int kSize = sizeof(typename Number::Storage);
  Words<8 * kSize> raw;

  // Past the end of a row it reads the last 8 again, so that no load needs a branch.
  DEVICE void read(const u8* row, int first, int k) {
    raw.read(row + (i64)kSize * math::min(first, (k - 1) & ~7));
  }
  DEVICE float operator[](int i) const { return widen_at<Number>(raw, i); }
};

template <class Value>
DEVICE Value warp_sum(Value value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Each warp multiplies kTokens tokens by kExperts experts. Gain is void without a norm.
template <class X, class Weight, class Gain, int kTokens, int kExperts>
struct Router {
  static constexpr bool kNorms = !kSame<Gain, void>;
  // A lane loads this many runs of 8 columns at a time.
  static constexpr int kAhead = kTokens * kExperts == 1 ? 8 : 1;

  const RouteArguments& a;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, k = a.norm.k;
  const int tile = blockIdx.x / a.tile_blocks, slice = blockIdx.x % a.tile_blocks;
  const int first_token = tile * kTokens, tokens = math::min(kTokens, a.tokens - first_token);
  const int first_expert = (slice * kRouterWarps + warp) * kExperts;

  DEVICE const u8* x_row(int token) const {
    return a.x + (first_token + math::min(token, tokens - 1)) * a.x_stride;
  }
  DEVICE const u8* router_row(int expert) const {
    return a.router + math::min(first_expert + expert, a.experts - 1) * a.router_stride;
  }
  DEVICE float* logits(int token) const {
    return a.logits + (first_token + token) * (a.experts + 1ll);
  }

  // A prefetch gives no value, so it may precede the PDL wait.
  DEVICE void prefetch() const {
    if (tile > 0) return;  // Later token tiles find the router in L2.
    if constexpr (kNorms) a.norm.prefetch_gain(blockDim.x);
    for (int expert = 0; expert < kExperts; ++expert)
      for (i64 at = 128 * lane; at < (i64)k * Eight<Weight>::kSize; at += 128 * kLanes)
        ptx::prefetch(router_row(expert) + at);
  }

  DEVICE void multiply() const {
    float sums[kTokens][kExperts] = {};
#pragma unroll 1
    for (int start = 8 * lane; start < k; start += 8 * kLanes * kAhead) {
      Eight<X> x[kAhead][kTokens];
      Eight<Weight> w[kAhead][kExperts];
      float gains[kAhead][8];
#pragma unroll
      for (int piece = 0; piece < kAhead; ++piece) {
        const int first = start + 8 * kLanes * piece;
#pragma unroll
        for (int i = 0; i < kTokens; ++i) x[piece][i].read(x_row(i), first, k);
#pragma unroll
        for (int i = 0; i < kExperts; ++i) w[piece][i].read(router_row(i), first, k);
        read_gains(gains[piece], first);
      }
#pragma unroll
      for (int i = 0; i < 8 * kAhead; ++i)
        if (start + 8 * kLanes * (i / 8) + i % 8 < k)
#pragma unroll
          for (int expert = 0; expert < kExperts; ++expert) {
            const float weight = w[i / 8][expert][i % 8];
            const float scaled = kNorms ? ptx::mul(weight, gains[i / 8][i % 8]) : weight;
#pragma unroll
            for (int token = 0; token < kTokens; ++token)
              sums[token][expert] = ptx::fma(x[i / 8][token][i % 8], scaled, sums[token][expert]);
          }
    }
#pragma unroll
    for (int i = 0; i < kTokens * kExperts; ++i) {
      const int token = i / kExperts, expert = first_expert + i % kExperts;
      const float sum = warp_sum(sums[token][i % kExperts]);
      if (lane == i && token < tokens && expert < a.experts) logits(token)[expert] = sum;
    }
  }

  DEVICE void read_gains(float (&gains)[8], int first) const {
    if constexpr (kNorms) {
      Eight<Gain> stored;
      stored.read(a.norm.gain, first, k);
#pragma unroll
      for (int i = 0; i < 8; ++i) gains[i] = stored[i];
    }
  }

  // Computes each token's RMS factor, in double precision so that no square overflows.
  DEVICE void find_factors() const {
    for (int token = warp; token < tokens; token += kRouterWarps) {
      double sum = 0;
#pragma unroll 1
      for (int start = 8 * lane; start < k; start += 8 * 8 * kLanes) {
        Eight<X> x[8];
#pragma unroll
        for (int piece = 0; piece < 8; ++piece)
          x[piece].read(x_row(token), start + 8 * kLanes * piece, k);
        double parts[4] = {};
#pragma unroll
        for (int i = 0; i < 8 * 8; ++i) {
          const double value = start + 8 * kLanes * (i / 8) + i % 8 < k ? x[i / 8][i % 8] : 0;
          parts[i % 4] += value * value;
        }
        sum += (parts[0] + parts[1]) + (parts[2] + parts[3]);
      }
      sum = warp_sum(sum);
      if (lane == 0) logits(token)[a.experts] = rsqrt(sum / k + a.norm.eps);
    }
  }

  // A warp takes a token at a time. Its shared memory holds the logits, then their keys, and then
  // the logits of the choices.
  DEVICE void choose() const {
    float* const all = ptx::pointer<float>(ptx::shared_start() + 16) + warp * 3 * a.experts;
    u32* const keys = (u32*)all + a.experts;
    float* const chosen = all + 2 * a.experts;
    for (int token = warp; token < tokens; token += kRouterWarps) {
#pragma unroll 4
      for (int expert = lane; expert < a.experts; expert += kLanes) {
        float logit[1][2] = {{logits(token)[expert] * (kNorms ? logits(token)[a.experts] : 1)}};
        a.bias.add_to(logit, expert, a.experts, 0);
        all[expert] = logit[0][0], keys[expert] = key_of(logit[0][0]);
      }
      for (int choice = 0; choice < a.choices; ++choice) {
        u32 best = 0, own = 0;
#pragma unroll 4
        for (int expert = lane; expert < a.experts; expert += kLanes)
          if (keys[expert] > best) best = keys[expert], own = expert;
        // Among equals, the lowest id wins.
        const bool is_best = best == __reduce_max_sync(~0u, best);
        if (~__reduce_max_sync(~0u, is_best ? ~own : 0) != own || !is_best) continue;
        a.ids[(i64)(first_token + token) * a.choices + choice] = own;
        chosen[choice] = all[own], keys[own] = 0;
      }
      __syncwarp();  // Every choice is in shared memory.
      weigh(token, all, chosen);
      __syncwarp();  // Every lane is done with them.
    }
  }

  // Gives a key above 0 that sorts as the logits do. NaN ranks highest, so that it reaches the
  // result.
  static DEVICE u32 key_of(float logit) {
    const u32 bits = __float_as_uint(ptx::add(fminf(logit, __uint_as_float(0x7f800000)), 0));
    return bits >> 31 ? ~bits : bits | 1u << 31;
  }

  // A whole warp calls this. It subtracts the best score's logarithm from each score's, so that the
  // sum of the scores cannot underflow.
  DEVICE void weigh(int token, const float* all, const float* chosen) const {
    const auto log_score = [&](float logit) {
      return a.is_sigmoid ? math::min(0.f, logit) - log1pf(expf(-fabsf(logit))) : logit;
    };
    const bool divides = a.normalizes || !a.is_sigmoid;
    const float best = divides ? log_score(chosen[0]) : 0;
    float sum = 0;
    for (int i = lane; i < (a.normalizes ? a.choices : a.experts); i += kLanes)
      sum += expf(log_score((a.normalizes ? chosen : all)[i]) - best);
    sum = warp_sum(sum);
    for (int i = lane; i < a.choices; i += kLanes)
      a.weights[(i64)(first_token + token) * a.choices + i] =
          expf(log_score(chosen[i]) - best) / (divides ? sum : 1);
  }
};

template <class X, class Weight, class Gain, int kTokens, int kExperts, class Card>
__global__ void __launch_bounds__(kLanes* kRouterWarps, 1)
    route(const __grid_constant__ RouteArguments a) {
  Card::pdl_launch_dependents();  // The next kernel can then set itself up early.
  const Router<X, Weight, Gain, kTokens, kExperts> router{a};
  router.prefetch();
  Card::pdl_wait();  // The previous kernel may still write x, or use this scratch memory.
  const ScratchCounter counter(a.counters + router.tile);
  if (router.kNorms && router.slice == a.tile_blocks - 1) router.find_factors();
  else router.multiply();
  if (counter.is_last_block(a.tile_blocks, ptx::pointer<u32>(ptx::shared_start()))) router.choose();
}
