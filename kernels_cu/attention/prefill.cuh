// Attention for a prompt. One kernel puts its keys and values into the cache, and the next attends.
//
// A block takes 16 queries of one KV head for each team of consumer warps. A producer warp streams
// the tiles that they can see through a pipeline, and every consumer reads every stage.
#pragma once
#include "attention/heads.cuh"
#include "attention/softmax.cuh"
#include "pipeline/cards.cuh"

constexpr int kPrefillConsumers = 8;

struct PrefillArguments {
  Attention attention;
  PipelineLayout tiles;
  int queries_at;
  int sequences;
};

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
  Head<V> head(a, sequence, own % 2 ? kValue : kKey, token);
  head.template aim<false>([&](int column) {
    return own % 2 ? Tile::value_at(key, column) : Tile::key_at(key, column);
  });
  head.read();
  if (is_wanted) head.write(tile);
}

template <class V, class Card>
struct Prefill {
  using Tile = typename V::Tile;
  static constexpr int kTeamWarps = V::kTeamWarps;
  static constexpr int kQueries = kPrefillConsumers / kTeamWarps * kWarpQueries;
  static constexpr int kStageTiles = 4 / kTeamWarps;

  const PrefillArguments& arguments;
  const Attention& a = arguments.attention;
  const int lane = threadIdx.x % kLanes, warp = ptx::keep_uniform(threadIdx.x / kLanes);
  // The last queries see the most keys, so they go first.
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const int first_query = block / a.kv_heads / arguments.sequences * kQueries;
  const Sequence<V> sequence = sequence_of(block);
  const int first_position = sequence.position(first_query);
  const int last_position =
      sequence.position(math::min(first_query + kQueries, sequence.queries()) - 1);
  const int first_tile = a.first_seen(first_position) / kTileKeys;

  DEVICE Sequence<V> sequence_of(u32 block) const {
    return {a, int(block / a.kv_heads % arguments.sequences), int(block % a.kv_heads)};
  }

  DEVICE void run(const Pipeline& pipeline) const {
    sequence.fill_idle_rows(first_query, kQueries);
    if (first_query >= sequence.queries()) return;
    if (warp == kPrefillConsumers) produce(pipeline);
    else consume(pipeline, warp / kTeamWarps, warp % kTeamWarps);
  }

  // The last stage repeats a tile where there are too few, so that every stage is full.
  DEVICE void produce(Pipeline pipeline) const {
    const int last_tile = last_position / kTileKeys;
#pragma unroll 1
    for (int tile = first_tile; tile <= last_tile; tile += kStageTiles, pipeline.advance()) {
      const TileSource source = {sequence.tile(math::min(tile + lane, last_tile))};
      pipeline.wait_until_free();  // The consumers are done with what the stage held.
      Card::template fetch_tiles<Tile>(pipeline, lane, kStageTiles, source, false);
    }
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
  }

  DEVICE void consume(Pipeline pipeline, int team, int slice) const {
    const int first = first_query + team * kWarpQueries;
    u8* const queries =
        ptx::pointer(ptx::shared_start() + arguments.queries_at + team * Tile::kKeyBytes);
    read_queries(queries, first, slice);

    OnlineSoftmax<V> softmax(a, sequence, first, queries, slice);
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
    store(softmax, first + lane / 4, slice * V::kSliceColumns + lane % 4 * 2);
  }

  DEVICE void read_queries(u8* queries, int first, int slice) const {
    constexpr int kWarpHeads = Head<V>::kWarpHeads;
#pragma unroll 1
    for (int own = slice * kWarpHeads + lane / Head<V>::kHeadLanes; own < kWarpQueries;
         own += kTeamWarps * kWarpHeads) {
      Head<V> head(a, sequence, kQuery, math::min(first + own, sequence.queries() - 1));
      head.template aim<false>([&](int column) { return Tile::query_at(own, column); });
      head.read();
      head.write(queries);
    }
    // Each lane reads what the other lanes of its team have put.
    if constexpr (kTeamWarps > 1) ptx::sync_warps(kPrefillConsumers);
    else __syncwarp();
  }

  DEVICE void store(const OnlineSoftmax<V>& softmax, int first, int column) const {
    // The sequence is found again, since the main loop has no registers to keep it in.
    const Sequence<V> sequence = sequence_of(ptx::keep(block));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = first + 8 * i;
      if (query >= sequence.queries()) return;
      const float total = sequence.with_sink(softmax.totals[i], softmax.peaks[i], query);
      const float factor = __fdividef(1, total);
      const auto output = sequence.output(query);
#pragma unroll
      for (int n8 = 0; n8 < V::kSliceColumns / 8; ++n8) {
        const float* pair = softmax.sums[n8].value + 2 * i;
        if (column + 8 * n8 < a.head)
          output.store(column + 8 * n8, factor * pair[0], factor * pair[1]);
      }
    }
  }
};

template <class V, class Card>
__global__ void __launch_bounds__(kLanes*(kPrefillConsumers + 1), 1)
    prefill(const __grid_constant__ PrefillArguments arguments) {
  Card::pdl_launch_dependents();
  const Pipeline pipeline(arguments.tiles);
  pipeline.init(Card::kFetchArrivals, kPrefillConsumers);
  Card::publish_barriers();
  __syncthreads();   // Every barrier is ready.
  Card::pdl_wait();  // The previous kernel may still be writing the cache.
  Prefill<V, Card>{arguments}.run(pipeline);
}
