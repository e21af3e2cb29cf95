// Drafts tokens by guessing that a text goes on as it did the last time that it ended the same way.
//
// One block adds a pass's tokens to the text, and compares the text's end with every earlier place.
#pragma once
#include "pipeline/cards.cuh"
#include "sampling/settings.cuh"

constexpr int kLookUpThreads = 1024;
constexpr int kLookUpTokens = 16384;  // So many of a text's last tokens are kept.
constexpr int kLongestEnding = 3;

struct LookUpArguments {
  PassInput input;
  int* texts;  // [slot][position % kLookUpTokens]
  int* drafts;
  int tokens, count;
};

// The block has a word of shared memory.
template <class Card>
__global__ void __launch_bounds__(kLookUpThreads, 1)
    look_up(const __grid_constant__ LookUpArguments a) {
  Card::pdl_wait();  // The previous kernel may still be writing the input.
  u32& best = *ptx::pointer<u32>(ptx::shared_start());
  const int padding = a.input.seats[1], end = a.input.starts[0] + a.tokens - padding;
  int* const text = a.texts + a.input.seats[0] * kLookUpTokens;
  const auto back = [=](int distance) -> int& { return text[u32(end - distance) % kLookUpTokens]; };
  for (int row = padding + threadIdx.x; row < a.tokens; row += kLookUpThreads)
    back(a.tokens - row) = a.input.ids[row];
  if (!a.count) return;
  if (threadIdx.x == 0) best = 0;
  __syncthreads();  // The text is complete.

  // The longest ending wins, and then the nearest. If there is none, the last token repeats.
  const int kept = math::min(end, kLookUpTokens);
  u32 own = 0;
#pragma unroll 4
  for (int distance = 1 + threadIdx.x; distance < kept; distance += kLookUpThreads) {
    int length = 0;
#pragma unroll
    for (int i = 1; i <= kLongestEnding; ++i)
      length += (length == i - 1) & (distance + i <= kept) & (back(distance + i) == back(i));
    own = math::max<u32>(own, (length + 1) * kLookUpTokens - distance);
  }
  own = __reduce_max_sync(~0u, own);
  if (threadIdx.x % kLanes == 0) atomicMax(&best, own);
  __syncthreads();  // Every warp has offered its best.
  const int distance = best ? kLookUpTokens - best % kLookUpTokens : 1;
  if (threadIdx.x < a.count) a.drafts[threadIdx.x] = back(distance - threadIdx.x % distance);
}
