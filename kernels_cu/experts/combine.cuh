// The last step of an MoE layer. For each token it adds up the weighted rows of its experts, in the
// order of its choices, then the experts' weighted biases, and then the residual.
#pragma once
#include "pipeline/cards.cuh"
#include "product/problem.cuh"

constexpr int kCombinedChannels = 8;  // Each thread sums this many channels.

// A Term is one of a token's chosen experts. A choice whose id is out of range has no row.
struct Term {
  int position, expert;
  float weight;
};

struct CombineArguments {
  Routes routes;
  const int* positions;  // Each row's position, or null if rows are not sorted by expert.
  const u8* rows;        // They are indexed by position, and padded to kCombinedChannels.
  i64 row_stride;
  Addend weights;  // (tokens, choices)
  Addend bias;     // (experts, channels)
  Addend residual;
  u8* y;
  i64 token_stride, channel_stride;
  int channels, token_blocks;

  // An id of -1 adds nothing, whatever its weight. Any other out of range adds NaN.
  DEVICE Term find_term(int token, int choice) const {
    const int row = token * routes.choices + choice, expert = routes.expert(row);
    float weight[1][2];
    weights.read(weight, choice, routes.choices, [=](int) { return token; });
    const int position = positions ? positions[row] : row;
    if (!routes.is_dropped(expert)) return {position, expert, weight[0][0]};
    return {0, expert, routes.id(row) == -1 ? 0 : not_a_number()};
  }

  // Adds `weight` times a row of `addend`.
  DEVICE void add(float (&sums)[kCombinedChannels], const Addend& addend, int row, int first,
                  float weight) const {
    float values[kCombinedChannels / 2][1][2];
#pragma unroll
    for (int i = 0; i < kCombinedChannels; i += 2)
      addend.read(values[i / 2], first + i, channels, [=](int) { return row; });
#pragma unroll
    for (int i = 0; i < kCombinedChannels; ++i)
      sums[i] = ptx::fma(weight, values[i / 2][0][i % 2], sums[i]);
  }

  template <class Result>
  DEVICE void write(const float (&sums)[kCombinedChannels], int token, int first) const {
    using Storage = typename Result::Storage;
    struct alignas(16) Run {
      Storage values[kCombinedChannels];
    } run;
#pragma unroll
    for (int i = 0; i < kCombinedChannels; ++i) run.values[i] = Result::round(sums[i]);
    u8* at = y + token * token_stride + first * channel_stride;
    if (channel_stride == sizeof(Storage) && (u64)at % 16 == 0 &&
        first + kCombinedChannels <= channels) {
      *(Run*)at = run;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCombinedChannels; ++i)
      if (first + i < channels) *(Storage*)(at + i * channel_stride) = run.values[i];
  }
};

// The launch has `token_blocks` blocks for each token, and one Term of shared memory for each
// thread.
template <class Row, class Result, class Card>
__global__ void combine(const __grid_constant__ CombineArguments a) {
  constexpr int kSize = sizeof(typename Row::Storage);
  Card::pdl_launch_dependents();  // The next kernel can then fetch its weights early.
  const int token = blockIdx.x / a.token_blocks;
  const int first = (blockIdx.x % a.token_blocks * blockDim.x + threadIdx.x) * kCombinedChannels;
  const u8* rows = a.rows + (first < a.channels ? (i64)first * kSize : 0);
  Term* terms = ptx::pointer<Term>(ptx::shared_start());
  float sums[kCombinedChannels] = {}, added[kCombinedChannels] = {};

  // The products before this kernel have settled all but the rows: see ByExpert::begin.
  Card::acquire_settled();
  if (a.residual.type != kAbsent) a.add(added, a.residual, token, first, 1);
  for (int done = 0; done < a.routes.choices; done += blockDim.x) {
    const int count = math::min<int>(blockDim.x, a.routes.choices - done);
    if (done) __syncthreads();  // Every thread is done with the previous terms.
    if (threadIdx.x < count) terms[threadIdx.x] = a.find_term(token, done + threadIdx.x);
    __syncthreads();   // The terms are written.
    Card::pdl_wait();  // The previous kernel may still be writing the rows.
    for (int start = 0; start < count; start += 8) {
      Words<kSize * kCombinedChannels> loaded[8];  // All loads are issued before any is used.
#pragma unroll
      for (int j = 0; j < 8; ++j)
        loaded[j].read(rows + terms[math::min(start + j, count - 1)].position * a.row_stride);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const Term term = terms[math::min(start + j, count - 1)];
        const bool has_row = !a.routes.is_dropped(term.expert);
#pragma unroll
        for (int i = 0; i < kCombinedChannels; ++i) {
          const float value = widen_at<Row>(loaded[j], i);
          if (start + j < count) sums[i] = ptx::fma(term.weight, has_row ? value : 0, sums[i]);
        }
      }
    }
    if (a.bias.type != kAbsent)
      for (int j = 0; j < count; ++j)
        if (!a.routes.is_dropped(terms[j].expert))
          a.add(sums, a.bias, terms[j].expert, first, terms[j].weight);
  }
#pragma unroll
  for (int i = 0; i < kCombinedChannels; ++i) sums[i] = ptx::add(sums[i], added[i]);
  a.write<Result>(sums, token, first);
}
