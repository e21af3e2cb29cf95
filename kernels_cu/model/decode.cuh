// Attention for a few new tokens, with RoPE and the cache write, at the speed of reading the cache.
//
// A block takes up to 16 queries of one KV head, and one split of the context. Tiles are dealt out
// by their position alone, so a token's bits do not depend on how many come with it. With 3 warps
// and 2 splits:
//
//   tile    0 1 2 3 4 5    | 6 7 8 9 10 11  | 12 13 14 | 15 16 17 | 18 ...
//   warp    0 1 2 0 1 2    | 0 1 2 0  1  2  |  0  1  2 |  0  1  2 |  0 ...
//   split   0, for a chunk | 1, for a chunk | 0        | 1        | 0
//
// Each split starts with a chunk of several rounds, so that a short context needs only one. After
// that they take a round each, which keeps them even.
//
// The warps' results meet in shared memory. Those of several splits then meet in global memory,
// where the last block to finish adds them up.
//
// Like a matvec, a block takes half of an SM, and fetches while the kernel before it runs. So the
// start position and the older keys must have been written before the last ordinary launch.
#pragma once
#include "common/last_block.cuh"
#include "model/partial.cuh"
#include "pipeline/cards.cuh"
#include "pipeline/turns.cuh"

constexpr int kChunkRounds = 2;

struct DecodeArguments {
  Attention attention;
  Turnstile* turnstiles;  // Null unless it shares its SMs with the products around it.
  u8* partials;           // [unit][split][query]. A unit is 16 queries of one KV head.
  u32* finished;          // For each unit.
  PipelineLayout tiles;   // Each warp has stages of its own, which it fills itself.
  int queries_at, new_heads_at, flag_at;
  int units, splits;
};

template <int kHead, int kWarps, class Card>
struct Decode {
  using Tile = CacheTile<kHead>;
  static constexpr int kChunkTiles = kChunkRounds * kWarps;
  using NewHeads = u32[2][kHead / 2];  // A token's key and value.

  const DecodeArguments& arguments;
  const Attention& a = arguments.attention;
  const int lane = threadIdx.x % kLanes, warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int unit = blockIdx.x % arguments.units, split = blockIdx.x / arguments.units;
  const int kv_head = unit % a.kv_heads, first_query = unit / a.kv_heads * kWarpQueries;
  const int count = math::min(a.queries() - first_query, kWarpQueries);
  const int start = *a.start, end_tile = ceil_div(start + a.tokens, kTileKeys);
  const int splits = math::min(ceil_div(end_tile, kChunkTiles), arguments.splits);
  u8* const shared = ptx::pointer(ptx::shared_start());

  DEVICE int tile(int round) const {
    const bool in_chunk = round < kChunkRounds;
    return (in_chunk ? split * kChunkRounds + round : round * arguments.splits + split) * kWarps +
           warp;
  }

  DEVICE void run() const {
    Card::pdl_launch_dependents();  // At once, so that the next product can fetch its weights.
    if (split >= splits) return hold_room<Card>();
    const Turn turn(Card::kClusters && threadIdx.x == 0 ? arguments.turnstiles : nullptr);
    Pipeline stage(arguments.tiles);
    stage.init(Card::kFetchArrivals, 1);
    Card::publish_barriers();
    turn.wait_briefly();  // The product before needs its weights sooner than this needs the cache.
    __syncthreads();      // Every barrier is ready.
    const int ahead = stage.stages() / kWarps;
    int round = 0;
    while (tile(round) < a.first_tile(start)) ++round;
#pragma unroll 1
    for (int i = 0; i < ahead && tile(round + i) < end_tile; ++i)
      fetch(stage.ahead(i * kWarps + warp), round + i);
    turn.pass();

    Card::pdl_wait();  // The previous kernel may still write Q, K and V, or read y.
    read_heads();
    __syncthreads();  // Each warp reads all the queries.
    OnlineSoftmax<kHead> softmax(a, start, first_query, shared + arguments.queries_at);
#pragma unroll 1
    for (stage.advance(warp); tile(round) < end_tile; ++round, stage.advance(kWarps)) {
      stage.wait_until_full();
      put_new_heads(ptx::pointer(stage.data()), tile(round));
      softmax.template add<1, true>(ptx::pointer(stage.data()), tile(round) * kTileKeys);
      if (tile(round + ahead) >= end_tile) continue;
      stage.release();
      stage.wait_until_released();  // Every lane has read the tile.
      fetch(stage, round + ahead);
    }
    softmax.finish();
    merge(softmax);
  }

  DEVICE void fetch(const Pipeline& stage, int round) const {
    Card::template fetch_tiles<Tile>(stage, lane, 1, {a.tile<Tile>(kv_head, tile(round))}, true);
  }

  // The new keys and values come first, and then the queries.
  DEVICE void read_heads() const {
    const int others = 2 * a.tokens, heads = others + count;
#pragma unroll 1
    for (int first = 4 * warp; first < heads; first += 4 * kWarps) {
      const int own = math::min(first + lane / 8, heads - 1);
      const Role role = own >= others ? kQuery : own % 2 ? kValue : kKey;
      const Head<kHead> head(a, role, kv_head, own >= others ? first_query + own - others : own / 2,
                             start);
      if (first + lane / 8 < heads)
#pragma unroll
        for (int i = 0; i < head.kPairs; ++i) {
          if (role != kQuery) new_heads()[own / 2][own % 2][head.pair(i)] = head.words[i];
          else
            Tile::put_key(shared + arguments.queries_at, own - others, head.pair(i), head.words[i]);
        }
    }
  }

  DEVICE NewHeads* new_heads() const { return (NewHeads*)(shared + arguments.new_heads_at); }

  // Into the tile that was fetched without them, and into the cache.
  DEVICE void put_new_heads(u8* tile, int index) const {
    const int first = index * kTileKeys - start;
#pragma unroll 1
    for (int token = math::max(first, 0); token < math::min(first + kTileKeys, a.tokens); ++token)
#pragma unroll
      for (int i = 0; i < kHead / 2 / kLanes; ++i) {
        const int pair = i * kLanes + lane;
        const auto put = [&](u8* to) {
          Tile::put_key(to, token - first, pair, new_heads()[token][0][pair]);
          Tile::put_value(to, token - first, pair, new_heads()[token][1][pair]);
        };
        put(tile);
        if (first_query == 0) put(a.tile<Tile>(kv_head, index));
      }
    __syncwarp();  // Lanes read what others have put.
  }

  DEVICE void merge(const OnlineSoftmax<kHead>& softmax) const {
    auto* const of_warps = (Partial<kHead>*)(shared + arguments.tiles.start);
    auto* const of_splits =
        (Partial<kHead>*)arguments.partials + unit * arguments.splits * kWarpQueries;
    __syncthreads();  // The partials take the place of the tiles.
    Partial<kHead>::store(softmax, of_warps + warp * kWarpQueries, count);
    __syncthreads();  // Each query's are read by one warp.
#pragma unroll 1
    for (int query = warp; query < count; query += kWarps) {
      const Merged<kHead> merged(of_warps + query, kWarps);
      if (splits == 1) merged.store_result(a.result(kv_head, first_query + query), a.head);
      else merged.store(of_splits[split * kWarpQueries + query]);
    }
    u32* const flag = (u32*)(shared + arguments.flag_at);
    if (splits == 1 || !is_last_block(arguments.finished + unit, splits, flag)) return;
#pragma unroll 1
    for (int query = warp; query < count; query += kWarps)
      Merged<kHead>(of_splits + query, splits)
          .store_result(a.result(kv_head, first_query + query), a.head);
  }
};

// kMostWarps is for a whole SM, and sets the registers of a thread.
template <int kMostWarps, int kHead, int kWarps, class Card>
__global__ void __launch_bounds__(kLanes* kMostWarps, 1)
    decode(const __grid_constant__ DecodeArguments arguments) {
  Decode<kHead, kWarps, Card>{arguments}.run();
}
