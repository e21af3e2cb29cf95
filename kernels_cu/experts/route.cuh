// An MoE router: it computes logits in float32, and gives each token's top-k experts and their
// weights.
//
// The blocks of a token tile share out the experts, and post their logits in scratch memory. With a
// norm, one more block posts each token's factor, which can be applied after the product. The
// tile's last block collects them as they come, and makes the choices. A logit's bits do not depend
// on how the work was shared.
#pragma once
#include "common/post.cuh"
#include "pipeline/cards.cuh"
#include "product/problem.cuh"

// Having so few warps leaves registers for a block of the next kernel.
constexpr int kMostRouterWarps = 4;

struct RouteArguments {
  const u8 *x, *router;  // Rows that are aligned to 16 bytes, and padded to 8 values.
  i64 x_stride, router_stride;
  // Without a norm, norm.gain is null, but norm.k is still the length of x. norm.is_settled speaks
  // for the router too.
  Norm norm;
  Addend bias, scales;  // (experts,)
  Post* logits;         // (tokens, rows + 1), where the last is the norm's factor.
  int* ids;             // (tokens, choices + shared)
  float* weights;
  int tokens, experts;
  int rows;  // The router has one for each expert, and then perhaps the gate of a shared expert.
  int choices;
  int first_shared, shared;  // Every token also takes `shared` experts, under that gate.
  int tile_blocks;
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

// Calls `step` for each of the 8 columns of a run that lie within the row. Most runs take no test.
template <class Step>
DEVICE void each_of_run(int left, Step step) {
  if (left >= 8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) step(i);
  } else if (left > 0) {
#pragma unroll
    for (int i = 0; i < 7; ++i)
      if (i < left) step(i);
  }
}

struct Choice {
  int id;
  float value;  // First its logit, and then its score.
};

// A warp's choice of one token's experts. A lane holds the logits of up to kSlots experts, as
// ranks. A rank of 0 stands for an expert that does not exist, or has been chosen.
template <int kSlots>
class Chooser {
 public:
  // `chosen` is room in shared memory for every choice.
  DEVICE Chooser(const RouteArguments& a, i64 token, Choice* chosen)
      : a(a), token(token), chosen(chosen) {}

  DEVICE void run() {
    collect();
    float sum = 0;
    if (!a.normalizes && !a.is_sigmoid) sum = sum_of_all();
    choose();
    __syncwarp();  // Every choice is in shared memory.
    weigh(sum);
    add_shared();
    __syncwarp();  // Every lane is done with them.
  }

 private:
  static constexpr int kBatch = math::min(kSlots, 8);  // So many loads are in flight at once.

  const RouteArguments& a;
  const i64 token;
  Choice* const chosen;
  const int lane = threadIdx.x % kLanes;
  const i64 first_result = token * (a.choices + a.shared);
  u32 ranks[kSlots];
  float shared_logit;

  DEVICE int expert(int slot) const { return slot * kLanes + lane; }

  DEVICE void collect() {
    Post* const posts = a.logits + token * (a.rows + 1);
    float factor = 1;
#pragma unroll
    for (int first = 0; first < kSlots; first += kBatch) {
      float values[kBatch + 1], biases[kBatch][1][2] = {};
      if (a.bias.type != kAbsent)
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          a.bias.read(biases[i], expert(first + i), a.experts, [](int) { return 0; });
      Post::collect(values, [&](int i) -> Post* {
        // Lane 0 takes the norm's factor, and lane 1 the shared expert's logit.
        const bool has_more = lane == 0 ? a.norm.gain != nullptr : lane == 1 && a.shared;
        if (i == kBatch) return first == 0 && has_more ? posts + a.rows - lane : nullptr;
        return expert(first + i) < a.experts ? posts + expert(first + i) : nullptr;
      });
      if (first == 0 && a.norm.gain)
        factor = __uint_as_float(__shfl_sync(~0u, __float_as_uint(values[kBatch]), 0));
      if (first == 0) shared_logit = ptx::mul(values[kBatch], factor);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Adding 0 once more turns -0 into 0, so that the two are equals.
        const float logit = ptx::add(ptx::add(ptx::mul(values[i], factor), biases[i][0][0]), 0);
        ranks[first + i] = expert(first + i) < a.experts ? rank_of(logit) : 0;
      }
    }
  }

  DEVICE u32 best() const {
    u32 own = 0;
#pragma unroll
    for (u32 rank : ranks) own = math::max(own, rank);
    return __reduce_max_sync(~0u, own);
  }

  DEVICE float sum_of_all() const {
    const float largest = value_of(best());
    float sum = 0;
#pragma unroll
    for (u32 rank : ranks) sum += rank ? expf(value_of(rank) - largest) : 0;
    return sum;
  }

  DEVICE void choose() {
#pragma unroll 1
    for (int choice = 0; choice < a.choices; ++choice) {
      const u32 rank = best();
      u32 own = ~0u;
#pragma unroll
      for (int slot = kSlots - 1; slot >= 0; --slot) own = ranks[slot] == rank ? expert(slot) : own;
      const u32 id = ~__reduce_max_sync(~0u, ~own);  // Among equals, the lowest id wins.
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) ranks[slot] = expert(slot) == id ? 0 : ranks[slot];
      if (lane == 0) a.ids[first_result + choice] = id, chosen[choice] = {int(id), value_of(rank)};
    }
  }

  // It subtracts the best score's logarithm from each score's, so that the sum of the scores cannot
  // underflow. `sum` is this lane's share of the softmax over all experts, if that is wanted.
  DEVICE void weigh(float sum) const {
    const auto log_score = [&](float logit) {
      return a.is_sigmoid ? math::min(0.f, logit) - log1pf(expf(-fabsf(logit))) : logit;
    };
    const bool divides = a.normalizes || !a.is_sigmoid;
    const float largest = divides ? log_score(chosen[0].value) : 0;
    __syncwarp();  // Every lane has read the first logit, which its score replaces.
#pragma unroll 1
    for (int i = lane; i < a.choices; i += kLanes) {
      chosen[i].value = expf(log_score(chosen[i].value) - largest);
      if (a.normalizes) sum += chosen[i].value;
    }
    sum = divides ? warp_sum(sum) : 1;
#pragma unroll 1
    for (int i = lane; i < a.choices; i += kLanes) {
      float scale[1][2] = {{1}};
      if (a.scales.type != kAbsent)
        a.scales.read(scale, chosen[i].id, a.experts, [](int) { return 0; });
      a.weights[first_result + i] = ptx::mul(__fdividef(chosen[i].value, sum), scale[0][0]);
    }
  }

  DEVICE void add_shared() const {
    if (lane != 1) return;
#pragma unroll 1
    for (int i = 0; i < a.shared; ++i) {
      a.ids[first_result + a.choices + i] = a.first_shared + i;
      a.weights[first_result + a.choices + i] = __fdividef(1, 1 + expf(-shared_logit));
    }
  }
};

// Each warp multiplies kTokens tokens by kExperts experts. Gain is void without a norm.
template <class X, class Weight, class Gain, int kTokens, int kExperts, class Card>
struct Router {
  static constexpr bool kNorms = !kSame<Gain, void>;
  // A lane loads this many runs of 8 columns at a time.
  static constexpr int kAhead = kTokens * kExperts == 1 ? 8 : 1;

  const RouteArguments& a;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, warps = blockDim.x / kLanes;
  const int tile = blockIdx.x / a.tile_blocks, slice = blockIdx.x % a.tile_blocks, k = a.norm.k;
  const int first_token = tile * kTokens, tokens = math::min(kTokens, a.tokens - first_token);
  const int first_expert = (slice * warps + warp) * kExperts;

  DEVICE const u8* x_row(int token) const {
    return a.x + (first_token + math::min(token, tokens - 1)) * a.x_stride;
  }
  DEVICE const u8* router_row(int expert) const {
    return a.router + math::min(first_expert + expert, a.rows - 1) * a.router_stride;
  }

  DEVICE Post* posts(int token) const { return a.logits + (first_token + token) * (a.rows + 1ll); }

  // A prefetch gives no value, so it may precede the PDL wait.
  DEVICE void prefetch() const {
    if (tile > 0) return;  // Later token tiles find the router in L2.
    if constexpr (kNorms) a.norm.prefetch_gain(blockDim.x);
    for (int expert = 0; expert < kExperts; ++expert)
      for (i64 at = 128 * lane; at < (i64)k * Eight<Weight>::kSize; at += 128 * kLanes)
        ptx::prefetch(router_row(expert) + at);
  }

  // The previous kernel may still write x, or use this scratch memory. Unless they are settled, it
  // may write the router and the gain too.
  DEVICE void multiply() const {
    prefetch();
    if (kAhead == 1 || !a.norm.is_settled) Card::pdl_wait();
    float sums[kTokens][kExperts] = {};
#pragma unroll 1
    for (int start = 8 * lane; start < k; start += 8 * kLanes * kAhead) {
      float scaled[kAhead][kExperts][8];
      Eight<X> x[kAhead][kTokens];
#pragma unroll
      for (int run = 0; run < kAhead; ++run) read_weights(scaled[run], start + 8 * kLanes * run);
      if (kAhead > 1) Card::pdl_wait();
#pragma unroll
      for (int i = 0; i < kAhead * kTokens; ++i)
        x[i / kTokens][i % kTokens].read(x_row(i % kTokens), start + 8 * kLanes * (i / kTokens), k);
#pragma unroll
      for (int run = 0; run < kAhead; ++run)
        each_of_run(k - start - 8 * kLanes * run, [&](int column) {
#pragma unroll
          for (int i = 0; i < kTokens * kExperts; ++i) {
            float& sum = sums[i / kExperts][i % kExperts];
            sum = ptx::fma(x[run][i / kExperts][column], scaled[run][i % kExperts][column], sum);
          }
        });
    }
    Card::pdl_wait();  // With a short row, some lanes have not waited yet.
#pragma unroll
    for (int i = 0; i < kTokens * kExperts; ++i) {
      const int token = i / kExperts, expert = first_expert + i % kExperts;
      const float sum = warp_sum(sums[token][i % kExperts]);
      if (lane == i && token < tokens && expert < a.rows) posts(token)[expert].send(sum);
    }
  }

  // A run of each expert's weights, times the gain.
  DEVICE void read_weights(float (&scaled)[kExperts][8], int first) const {
#pragma unroll
    for (int expert = 0; expert < kExperts; ++expert) {
      Eight<Weight> w;
      w.read(router_row(expert), first, k);
#pragma unroll
      for (int i = 0; i < 8; ++i) scaled[expert][i] = w[i];
    }
    if constexpr (kNorms) {
      Eight<Gain> gain;
      gain.read(a.norm.gain, first, k);
#pragma unroll
      for (int i = 0; i < 8 * kExperts; ++i)
        scaled[i / 8][i % 8] = ptx::mul(scaled[i / 8][i % 8], gain[i % 8]);
    }
  }

  // A whole warp calls this. Squares that leave the range of a float are summed again, scaled.
  DEVICE float find_factor(int token) const {
    float scale = 1;
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      float parts[8] = {};
#pragma unroll 1
      for (int start = 8 * lane; start < k; start += 8 * 8 * kLanes) {
        Eight<X> x[8];
#pragma unroll
        for (int run = 0; run < 8; ++run) x[run].read(x_row(token), start + 8 * kLanes * run, k);
#pragma unroll
        for (int run = 0; run < 8; ++run)
          each_of_run(k - start - 8 * kLanes * run, [&](int i) {
            const float value = ptx::mul(x[run][i], scale);
            parts[i] = ptx::fma(value, value, parts[i]);
          });
      }
#pragma unroll
      for (int i = 1; i < 8; ++i) parts[0] += parts[i];
      const float mean = a.norm.mean(warp_sum(parts[0]), scale), step = Norm::next_step(mean);
      if (step == 1 || attempt == Norm::kMostSteps) return ptx::mul(rsqrtf(mean), scale);
      scale *= step;
    }
  }

  DEVICE void post_factors() const {
    Card::pdl_wait();  // The previous kernel may still write x, or use this scratch memory.
#pragma unroll 1
    for (int token = warp; token < tokens; token += warps)
      if (const float factor = find_factor(token); lane == 0) posts(token)[a.rows].send(factor);
  }

  // A warp takes a token at a time.
  template <int kSlots>
  DEVICE void choose() const {
    Choice* const chosen = ptx::pointer<Choice>(ptx::shared_start()) + warp * a.choices;
    Card::pdl_wait();  // The previous kernel may still use this scratch memory.
#pragma unroll 1
    for (int token = warp; token < tokens; token += warps)
      Chooser<kSlots>(a, first_token + token, chosen).run();
  }
};

template <class X, class Weight, class Gain, int kTokens, int kExperts, int kSlots, class Card>
__global__ void __launch_bounds__(kLanes* kMostRouterWarps, 1)
    route(const __grid_constant__ RouteArguments a) {
  Card::pdl_launch_dependents();  // The next kernel can then set itself up early.
  const Router<X, Weight, Gain, kTokens, kExperts, Card> router{a};
  if (router.slice == a.tile_blocks - 1) router.template choose<kSlots>();
  else if (router.kNorms && router.slice == a.tile_blocks - 2) router.post_factors();
  else router.multiply();
}
