// The arguments of an MoE router's kernels, and how they read x and the router.
#pragma once
#include "common/post.cuh"
#include "pipeline/cards.cuh"
#include "product/problem.cuh"

// A result of (tokens, choices), with strides in bytes.
struct RouteResult {
  u8* data;
  i64 token_stride, choice_stride;

  template <class T>
  DEVICE void write(i64 token, int choice, T value) const {
    *(T*)(data + token * token_stride + choice * choice_stride) = value;
  }
};

struct RouteArguments {
  const u8 *x, *router;  // Rows that are aligned to 16 bytes, and padded to 8 values. Or tiles.
  i64 x_stride, router_stride;
  // Without a norm, norm.gain is null, but norm.k is still the length of x. norm.is_settled speaks
  // for the router too.
  Norm norm;
  Addend bias, corrections, scales;  // (experts,)
  u8* logits;                        // Scratch memory, which each kernel lays out in its own way.
  RouteResult ids, weights;          // int32 and float32, with `choices + shared` columns.
  int tokens, experts;
  int rows;  // The router has one for each expert, and then perhaps the gate of a shared expert.
  int choices;
  int first_shared, shared;  // Every token also takes `shared` experts, under that gate.
  Divisor group_size;
  int groups, top_groups;
  int tile_blocks;  // So many blocks work on one tile of tokens.
  int is_sigmoid, normalizes;
  float scale;
};

// 8 values of a row, as they are stored.
template <class Number>
struct Eight {
  static constexpr int kSize = sizeof(typename Number::Storage);
  Words<8 * kSize> raw;

  // A run that starts past the end of the row is zeros.
  DEVICE void read(const u8* row, int first, int k) {
    raw = {};
    if (first < k) raw.read(row + (i64)kSize * first);
  }
  DEVICE float operator[](int i) const { return widen_at<Number>(raw, i); }

  // Turns the row's padding into zeros.
  DEVICE void clear_padding(int first, int k) {
#pragma unroll
    for (int word = 0; word < 2 * kSize; ++word) {
      const int bytes = math::min(k - first, 8) * kSize - 4 * word;
      raw.word[word] &= bytes >= 4 ? ~0u : bytes > 0 ? 0xffff : 0;
    }
  }
};

// Reads some runs, which are zeros past the end of a row. All loads are issued before any is
// used.
template <class X, int kRuns, class RowOf, class FirstOf>
DEVICE void read_runs(Eight<X> (&runs)[kRuns], int k, RowOf row_of, FirstOf first_of) {
#pragma unroll
  for (int i = 0; i < kRuns; ++i) runs[i].read(row_of(i), first_of(i), k);
  if (k % 8)
#pragma unroll
    for (int i = 0; i < kRuns; ++i) runs[i].clear_padding(first_of(i), k);
}

// This stands for the type of the gain if there is no norm.
struct NoGain : F32 {};

template <class Gain>
constexpr bool kNorms = !kSame<Gain, NoGain>;

// A router that is an array.
template <class Number>
struct DenseRouter {
  using Run = Eight<Number>;
  static constexpr int kLineK = 128 / Run::kSize;  // A cache line has so many columns of a row.

  static DEVICE const u8* find(const RouteArguments& a, int row, int first) {
    return a.router + row * a.router_stride + (i64)Run::kSize * first;
  }
  static DEVICE void read(Run& run, const u8* from) { run.raw.read(from); }
};

// A router that is a weight of 16-bit floats: see FloatFormat and WeightFragment. The 8 columns are
// one word of each lane of a quad.
template <class Number>
struct TiledRouter {
  using Run = Eight<Number>;
  static constexpr int kLineK = kStepK;

  static DEVICE const u8* find(const RouteArguments& a, int row, int first) {
    const Strip strip{a.router, u32(row / kStripChannels), u32(ceil_div(a.rows, kStripChannels))};
    const u8* tile = find_source<FloatFormat<Number>>(strip, first / kTileK, 0).codes;
    const int lane = row % kStripChannels / 2 * 4, word = row % 2 + first % kStepK / 8 * 2;
    return tile + sizeof(WeightFragment) * (first % kTileK / kStepK * kLanes + lane) + 4 * word;
  }
  static DEVICE void read(Run& run, const u8* from) {
#pragma unroll
    for (int quad = 0; quad < 4; ++quad)
      run.raw.word[quad] = *(const u32*)(from + quad * sizeof(WeightFragment));
  }
};

// Reads kRuns runs, `stride` columns apart, of each of some rows of the router, times the gain.
// They are zeros past the end of a row.
template <class Router, class Gain, int kRuns, int kRows, class RowOf>
DEVICE void read_router(float (*scaled)[kRows][8], const RouteArguments& a, int first, int stride,
                        RowOf row_of) {
  const int k = a.norm.k;
  const auto first_of = [=](int run) { return first + run * stride; };
  typename Router::Run w[kRuns * kRows] = {};
#pragma unroll
  for (int i = 0; i < kRuns * kRows; ++i)
    if (const int row = math::min(row_of(i % kRows), a.rows - 1); first_of(i / kRows) < k)
      Router::read(w[i], Router::find(a, row, first_of(i / kRows)));
  Eight<Gain> gains[kRuns];
  if constexpr (kNorms<Gain>) read_runs(gains, k, [&](int) { return a.norm.gain; }, first_of);
  if (k % 8)
#pragma unroll
    for (int i = 0; i < kRuns * kRows; ++i) w[i].clear_padding(first_of(i / kRows), k);
#pragma unroll
  for (int i = 0; i < 8 * kRuns * kRows; ++i) {
    const int run = i / 8 / kRows, row = i / 8 % kRows, column = i % 8;
    const float value = w[i / 8][column];
    scaled[run][row][column] = kNorms<Gain> ? ptx::mul(value, gains[run][column]) : value;
  }
}

// A whole warp calls this. It gives the norm's factor for a row of x, which can be applied after
// the product. Squares that leave the range of a float are summed again, scaled. A lane loads kRuns
// runs at a time, which does not affect the bits.
template <class X, int kRuns>
DEVICE float find_factor(const Norm& norm, const u8* row) {
  float scale = 1;
#pragma unroll 1
  for (int attempt = 0;; ++attempt) {
    float parts[4] = {};
#pragma unroll 1
    for (int start = threadIdx.x % kLanes * 8; start < norm.k; start += kRuns * 8 * kLanes) {
      Eight<X> x[kRuns];
      read_runs(
          x, norm.k, [=](int) { return row; }, [=](int run) { return start + 8 * kLanes * run; });
#pragma unroll
      for (int i = 0; i < 8 * kRuns; ++i) {
        const float value = ptx::mul(x[i / 8][i % 8], scale);
        parts[i % 4] = ptx::fma(value, value, parts[i % 4]);
      }
    }
    const float squares =
        warp_sum(ptx::add(ptx::add(parts[0], parts[1]), ptx::add(parts[2], parts[3])));
    const float mean = norm.mean(squares, scale), step = Norm::next_step(mean);
    if (step == 1 || attempt == Norm::kMostSteps) return ptx::mul(rsqrtf(mean), scale);
    scale *= step;
  }
}
