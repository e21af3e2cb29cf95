// Attention for a prompt. One kernel puts its keys and values into the cache, and the next attends.
#pragma once
#include "attention/mma_loop.cuh"
#include "attention/wgmma_loop.cuh"

// A few lanes take each head of K and of V.
template <class V, class Card>
__global__ void write_cache(const __grid_constant__ PrefillArguments arguments) {
  using Tile = typename V::Tile;
  const Attention& a = arguments.attention;
  Card::pdl_launch_dependents();
  Card::pdl_wait();  // The previous kernel may still be writing K, V or the starts.
  const int number = blockIdx.x % arguments.sequences;
  const u32 index =
      (blockIdx.x / arguments.sequences * blockDim.x + threadIdx.x) / Head<V>::kHeadLanes;
  const int wanted = index / a.tokens, own = math::min(wanted, 2 * a.kv_heads - 1);
  const Sequence<V> sequence(a, number, own / 2);
  if (blockIdx.x == number && threadIdx.x == 0) sequence.note_oldest();
  if (!sequence.tokens) return;
  const int token = math::min<int>(index % a.tokens, sequence.tokens - 1);
  const bool is_wanted = own == wanted && token == index % a.tokens;
  const u32 position = sequence.start + token, key = position % kTileKeys;
  u8* const tile = sequence.tile(position / kTileKeys);
  const Role role = own % 2 ? kValue : kKey;
  Head<V> head(a, role, position);
  head.template aim<false>(sequence.find(a.inputs[role], false, token),
                           [&](int column) { return Tile::at(own % 2 * kTileKeys + key, column); });
  head.read();
  if (is_wanted) head.write(tile);
}

template <class Loop>
__global__ void __launch_bounds__(kLanes*(kPrefillConsumers + Loop::kProducers), 1)
    prefill(const __grid_constant__ PrefillArguments arguments) {
  using Card = typename Loop::Card;
  Card::pdl_launch_dependents();
  Loop::init(arguments);
  Card::publish_barriers();
  __syncthreads();   // Every barrier is ready.
  Card::pdl_wait();  // The previous kernel may still be writing the cache.
  const typename Loop::Block block{arguments};
  block.sequence.fill_idle_rows(block.first_query, block.kQueries);
  if (block.first_query >= block.sequence.queries()) return;
  if (block.warp >= kPrefillConsumers) return Loop::produce(block);
  Loop::before_queries();
  block.read_queries();
  OnlineSoftmax<Loop::kColumns> softmax(block.a, block.sequence, block.team_query);
  Loop::consume(block, softmax);
  softmax.finish();
  // The block is found again, since the main loop has no registers to keep it in.
  typename Loop::Block{arguments}.store(softmax);
}
