// Attention on mma.sync: a warp's work on some tiles, and the main loop of prefill that repeats it.
#pragma once
#include "attention/prefill_block.cuh"

// One warp's products, for 16 queries and one slice of the values' columns.
template <class V>
class MmaTiles {
 public:
  using Tile = typename V::Tile;
  using Softmax = OnlineSoftmax<V::kSliceColumns>;

  // The last of the `count` queries repeats. `end` is the sequence's length.
  DEVICE MmaTiles(Shared queries, int count, int slice, int end)
      : queries(queries + Tile::lane_of_rows(count)),
        slice_bytes(slice * Tile::at(0, V::kSliceColumns)),
        end(end) {}

  // A whole warp calls this. It adds to the scores the products of the whole heads, or else of only
  // the warp's slice of them.
  template <bool kWhole, int kN8s>
  DEVICE void score(SumFragment (&scores)[kN8s], Shared tiles) const {
    const int skipped = kWhole ? 0 : slice_bytes;
    const Shared keys = tiles + skipped + Tile::lane_of_keys();
    // With the scores of several tiles, a longer unrolled loop would spill.
#pragma unroll(kN8s > 4 ? 2 : kN8s > 2 ? 4 : 8)
    for (int step = 0; step < (kWhole ? V::kHead : V::kSliceColumns) / kStepK; ++step) {
      const WeightFragment q = ptx::load_four(Tile::at_step(queries + skipped, step));
#pragma unroll
      for (int n8 = 0; n8 < kN8s; n8 += 2) {
        const WeightFragment k =
            ptx::load_four(Tile::at_step(keys, step) + n8 / 2 * Tile::kTileBytes);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          scores[n8 + i] = F16::mma(q, {{k.word[2 * i], k.word[2 * i + 1]}}, scores[n8 + i]);
      }
    }
  }

  // A whole warp calls this. With kMasked, the tiles may hold anything where a query must not look.
  template <bool kMasked, int kN8s>
  DEVICE void add(Softmax& softmax, SumFragment (&scores)[kN8s], Shared tiles,
                  int first_key) const {
    if constexpr (kMasked) softmax.mask(scores, first_key);
    softmax.fade(softmax.weigh(scores));
    const Shared values = tiles + Tile::kHalfBytes + slice_bytes + Tile::lane_of_rows(kTileKeys);
#pragma unroll
    for (int tile = 0; tile < kN8s / 2; ++tile) {
      const WeightFragment weights = Softmax::rounded(scores, tile);
      // A weight of 0 would not hide a NaN that an earlier text has left past the end.
      const int key = first_key + tile * kTileKeys + threadIdx.x % 4 * 2;
      const int left = kMasked ? end - key : kTileKeys;
      const u32 masks[2] = {halves(left), halves(left - 8)};
#pragma unroll
      for (int step = 0; step < V::kSliceColumns / kStepK; ++step) {
        const WeightFragment v =
            ptx::load_four_transposed(Tile::at_step(values, step) + tile * Tile::kTileBytes);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const TokenFragment b = {{v.word[2 * i] & masks[0], v.word[2 * i + 1] & masks[1]}};
          softmax.sums[2 * step + i] = BF16::mma(weights, b, softmax.sums[2 * step + i]);
        }
      }
    }
  }

 private:
  const Shared queries;
  const int slice_bytes, end;

  static DEVICE u32 halves(int count) { return count > 1 ? ~0u : count > 0 ? 0xffff : 0; }
};

// A producer warp streams the tiles that the block's queries can see through a pipeline, and every
// consumer reads every stage.
template <class V, class OwnCard>
struct MmaPrefill {
  using Card = OwnCard;
  static constexpr int kColumns = V::kSliceColumns, kProducers = 1;
  using Block = PrefillBlock<V, kColumns>;

  static DEVICE void init(const PrefillArguments& arguments) {
    Pipeline(arguments.tiles).init(Card::kFetchArrivals, kPrefillConsumers);
  }

  // The last stage repeats a tile where there are too few, so that every stage is full.
  static DEVICE void produce(const Block& block) {
    Pipeline stage(block.arguments.tiles);
#pragma unroll 1
    for (int key = block.first_key; key <= block.last_position; key += kKeys, stage.advance()) {
      const int own = math::min(key + block.lane * kTileKeys, block.last_position);
      const TileSource source = {block.sequence.tile(own / kTileKeys)};
      stage.wait_until_free();  // The consumers are done with what the stage held.
      Card::template fetch_tiles<typename V::Tile>(stage, block.lane, kTiles, source, false);
    }
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
  }

  static DEVICE void before_queries() {}

  static DEVICE void consume(const Block& block, OnlineSoftmax<kColumns>& softmax) {
    // Each lane reads the queries that the other lanes of its team have put.
    if constexpr (V::kTeamWarps > 1) ptx::sync_warps(kPrefillConsumers);
    else __syncwarp();
    const MmaTiles<V> tiles(block.queries(block.team), kWarpQueries, block.slice,
                            block.sequence.end());
    Pipeline stage(block.arguments.tiles);
#pragma unroll 1
    for (int key = block.first_key; key <= block.last_position; key += kKeys, stage.advance()) {
      stage.wait_until_full();
      SumFragment scores[2 * kTiles] = {};
      tiles.template score<true>(scores, stage.data());
      if (block.needs_mask(key, kKeys))
        tiles.template add<true>(softmax, scores, stage.data(), key);
      else tiles.template add<false>(softmax, scores, stage.data(), key);
      stage.release();
    }
  }

 private:
  static constexpr int kTiles = 4 / V::kTeamWarps, kKeys = kTiles * kTileKeys;
};
