// Attention for a prompt. One kernel puts its keys and values into the cache, and the next attends.
//
// A block takes 16 queries of one KV head for each consumer warp. A producer warp streams the tiles
// that they can see through a pipeline, and every consumer reads every stage.
#pragma once
#include "model/softmax.cuh"
#include "pipeline/cards.cuh"

constexpr int kPrefillConsumers = 8;
constexpr int kStageTiles = 4;

// Eight threads for each head of K and of V.
template <int kHead, class Card>
__global__ void write_cache(const __grid_constant__ Attention a) {
  using Tile = CacheTile<kHead>;
  Card::pdl_launch_dependents();
  Card::pdl_wait();  // The previous kernel may still be writing K and V.
  const int index = (blockIdx.x * blockDim.x + threadIdx.x) / 8, heads = 2 * a.kv_heads;
  const int token = index % a.tokens, start = *a.start;
  const int own = math::min(index / a.tokens, heads - 1), position = start + token;
  const Head<kHead> head(a, own % 2 ? kValue : kKey, own / 2, token, start);
  if (index >= heads * a.tokens) return;
  u8* const tile = a.tile<Tile>(own / 2, position / kTileKeys);
#pragma unroll
  for (int i = 0; i < head.kPairs; ++i) {
    if (own % 2) Tile::put_value(tile, position % kTileKeys, head.pair(i), head.words[i]);
    else Tile::put_key(tile, position % kTileKeys, head.pair(i), head.words[i]);
  }
}

struct PrefillArguments {
  Attention attention;
  PipelineLayout tiles;
  int queries_at;
};

template <int kHead, class Card>
struct Prefill {
  using Tile = CacheTile<kHead>;
  static constexpr int kQueries = kPrefillConsumers * kWarpQueries;

  const PrefillArguments& arguments;
  const Attention& a = arguments.attention;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  // The last queries see the most keys, so they go first.
  const int block = gridDim.x - 1 - blockIdx.x;
  const int kv_head = block % a.kv_heads, first_query = block / a.kv_heads * kQueries;
  const int start = *a.start;
  const int first_position = start + first_query / a.group;
  const int last_position = start + (math::min(first_query + kQueries, a.queries()) - 1) / a.group;
  const int first_tile = a.first_tile(first_position), end_tile = last_position / kTileKeys + 1;

  DEVICE void run() const {
    Card::pdl_launch_dependents();
    const Pipeline pipeline(arguments.tiles);
    pipeline.init(Card::kFetchArrivals, kPrefillConsumers);
    Card::publish_barriers();
    __syncthreads();   // Every barrier is ready.
    Card::pdl_wait();  // The previous kernel may still be writing the cache.
    if (warp == kPrefillConsumers) produce(pipeline);
    else consume(pipeline, first_query + warp * kWarpQueries);
  }

  // The last stage repeats a tile where there are too few, so that every stage is full.
  DEVICE void produce(Pipeline pipeline) const {
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; tile += kStageTiles, pipeline.advance()) {
      const TileSource source = {a.tile<Tile>(kv_head, math::min(tile + lane, end_tile - 1))};
      pipeline.wait_until_free();  // The consumers are done with what the stage held.
      Card::template fetch_tiles<Tile>(pipeline, lane, kStageTiles, source, false);
    }
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
  }

  DEVICE void consume(Pipeline pipeline, int first) const {
    u8* const queries =
        ptx::pointer(ptx::shared_start() + arguments.queries_at + warp * Tile::kKeyBytes);
#pragma unroll 1
    for (int own = lane / 8; own < kWarpQueries; own += 4) {
      const Head<kHead> head(a, kQuery, kv_head, math::min(first + own, a.queries() - 1), start);
#pragma unroll
      for (int i = 0; i < head.kPairs; ++i)
        Tile::put_key(queries, own, head.pair(i), head.words[i]);
    }
    __syncwarp();  // Lanes read what others have put.

    OnlineSoftmax<kHead> softmax(a, start, first, queries);
    constexpr int kKeys = kStageTiles * kTileKeys;
#pragma unroll 1
    for (int key = first_tile * kTileKeys; key <= last_position; key += kKeys, pipeline.advance()) {
      const u8* tiles = ptx::pointer(pipeline.data());
      pipeline.wait_until_full();
      if (key + kKeys - 1 <= first_position && last_position - key < a.window)
        softmax.template add<kStageTiles, false>(tiles, key);
      else softmax.template add<kStageTiles, true>(tiles, key);
      pipeline.release();
    }
    softmax.finish();
    store(softmax, first + lane / 4);
  }

  DEVICE void store(const OnlineSoftmax<kHead>& softmax, int first) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + 8 * i >= a.queries()) return;
      u32* const y = a.result(kv_head, first + 8 * i) + lane % 4;
      const float factor = __fdividef(1, softmax.totals[i]);
#pragma unroll
      for (int n8 = 0; n8 < kHead / 8; ++n8) {
        const float* pair = softmax.sums[n8].value + 2 * i;
        if (8 * n8 + lane % 4 * 2 < a.head)
          y[4 * n8] = BF16::round(factor * pair[0], factor * pair[1]);
      }
    }
  }
};

template <int kHead, class Card>
__global__ void __launch_bounds__(kLanes*(kPrefillConsumers + 1), 1)
    prefill(const __grid_constant__ PrefillArguments arguments) {
  Prefill<kHead, Card>{arguments}.run();
}
