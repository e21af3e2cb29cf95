// The main loop of prefill on sm_90a.
//
// Two warpgroups consume stages of kKeys keys. Each takes 64 queries, or else, with a head of 512,
// half of the columns of the same 64. One producer warp fetches the keys and another the values,
// since a stage's keys are done with a round before its values are.
//
// The exponentials take half as long as the products, so they must run beside them. A warpgroup
// starts the scores of a stage together with the sums of the stage before, and the two take turns:
//
//   tensor cores   | scores 1, sums 0 | scores 1, sums 0 | scores 2, sums 1 | scores 2, sums 1 |
//   warpgroup 0    | its turn  | softmax 1               | its turn  | softmax 2               |
//   warpgroup 1     softmax 0         | its turn  | softmax 1               | its turn  | softmax 2
#pragma once
#include "attention/prefill_block.cuh"

template <class V, int kKeys>
struct WgmmaPrefill {
  using Card = Hopper;
  using Tile = typename V::Tile;
  static constexpr int kColumns = math::min(V::kHead, 256), kProducers = 4;
  using Block = PrefillBlock<V, kColumns>;
  using Softmax = OnlineSoftmax<kColumns>;

  static DEVICE void init(const PrefillArguments& arguments) {
    Pipeline(arguments.tiles).init(1, kPrefillConsumers);
    Pipeline(arguments.values).init(1, kPrefillConsumers);
  }

  static DEVICE void produce(const Block& block) {
    ptx::shrink_registers<40>();
    const int producer = block.warp - kPrefillConsumers;
    if (producer > 1) return;
    Pipeline stage(producer ? block.arguments.values : block.arguments.tiles);
    const int half = producer * Tile::kHalfBytes, end = block.sequence.end();
#pragma unroll 1
    for (int key = block.first_key; key <= block.last_position; key += kKeys, stage.advance()) {
      const int own = math::min(key + block.lane * kTileKeys, block.last_position);
      const u8* const tile = block.sequence.tile(own / kTileKeys) + half;
      stage.wait_until_free();  // The consumers are done with what the stage held.
      fetch(stage, tile, block.lane, math::min(end - key, kKeys));
    }
  }

  static DEVICE void before_queries() { ptx::grow_registers<232>(); }

  static DEVICE void consume(const Block& block, Softmax& softmax) {
    const u32 warpgroup = block.warp / 4;
    const Shared queries = ptx::keep_uniform(block.queries(block.team / 4 * 4));
    const int slice_bytes = block.slice * Tile::at(0, kColumns);
    Pipeline keys(block.arguments.tiles), values(block.arguments.values);
    SumFragment scores[kKeys / 8] = {};
    WeightFragment weights[kTiles];
    const auto take_turn = [&] { ptx::sync_warps(kPrefillConsumers, kFirstTurn + warpgroup); };
    const auto pass_turn = [&] {
      ptx::signal_warps(kPrefillConsumers, kFirstTurn + 1 - warpgroup);
    };
    const auto weigh = [&](int key) {
      pin_all(scores);
      keys.release(), keys.advance();
      if (block.needs_mask(key, kKeys)) softmax.mask(scores, key);
      const auto fades = softmax.weigh(scores);
      pin_all(scores);
      // Waiting here also keeps the compiler from moving the wait for the sums before the weighing.
      if (key + kKeys <= block.last_position) keys.wait_until_full();
      return fades;
    };
    const auto round = [&] {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) weights[tile] = Softmax::rounded(scores, tile);
    };

    ptx::fence_async();
    ptx::sync_warps(kPrefillConsumers);  // A wgmma reads the queries of four warps or more.
    if (warpgroup == 1) pass_turn();
    keys.wait_until_full();
    take_turn();
    start_scores(scores, queries, keys.data());
    pass_turn();
    ptx::wgmma_wait<0>();
    weigh(block.first_key);
    round();
#pragma unroll 1
    for (int key = block.first_key + kKeys; key <= block.last_position; key += kKeys) {
      take_turn();
      start_scores(scores, queries, keys.data());
      values.wait_until_full();
      start_sums(softmax.sums, weights, values.data() + slice_bytes);
      pass_turn();
      ptx::wgmma_wait<1>();
      const auto fades = weigh(key);
      ptx::wgmma_wait<0>();
      pin_all(softmax.sums), pin_all(weights);
      values.release(), values.advance();
      softmax.fade(fades);
      round();
    }
    if (warpgroup == 0) take_turn();  // No signal may be left over when the block ends.
    values.wait_until_full();
    start_sums(softmax.sums, weights, values.data() + slice_bytes);
    ptx::wgmma_wait<0>();
    pin_all(softmax.sums), pin_all(weights);
  }

 private:
  static constexpr int kTiles = kKeys / kTileKeys;
  static constexpr int kFirstTurn = 2;  // Each warpgroup's turn is a named barrier.

  // Lane i gives tile i. Past `count` keys the stage gets zeros, since a weight of 0 would not hide
  // a NaN that an earlier text has left there.
  static DEVICE void fetch(const Pipeline& stage, const u8* tile, int lane, int count) {
    constexpr int kRowLines = V::kHead / Tile::kLineColumns;
    const int whole = count / kTileKeys;
    if (count < kKeys) {
#pragma unroll 1
      for (int i = count * V::kHead + 8 * lane; i < kKeys * V::kHead; i += 8 * kLanes)
        *ptx::pointer<Words<16>>(stage.data() + Tile::at(i / V::kHead, i % V::kHead)) = {};
      ptx::fence_async();
      __syncwarp();  // One lane arrives for the zeros of all.
    }
    if (lane == 0) ptx::arrive_expecting(stage.full(), count * 2 * V::kHead);
    __syncwarp();  // The barrier must expect the bytes before any lane's copy brings them.
    const Shared to = stage.data() + lane * Tile::kHalfBytes;
    if (lane < whole) ptx::tma_load_bulk(to, tile, Tile::kHalfBytes, stage.full(), false);
    if (lane != whole) return;
#pragma unroll 1
    for (int first = 0; first < count % kTileKeys; first += 8)
#pragma unroll 1
      for (int line = 0; line < kRowLines; ++line) {
        const int at = Tile::at(first, line * Tile::kLineColumns);
        const int bytes = math::min(count % kTileKeys - first, 8) * 2 * Tile::kLineColumns;
        ptx::tma_load_bulk(to + at, tile + at, bytes, stage.full(), false);
      }
  }

  static DEVICE u64 describe(Shared rows, int row, int column) {
    return ptx::describe<Tile::kGroupBytes, Tile::kAtomBytes>(rows, Tile::at(row, column));
  }

  static DEVICE void start_scores(SumFragment (&scores)[kKeys / 8], Shared queries, Shared keys) {
    pin_all(scores);
    ptx::wgmma_fence();
    ptx::wgmma_f16<false>(scores, describe(queries, 0, 0), describe(keys, 0, 0));
#pragma unroll
    for (int k = kStepK; k < V::kHead; k += kStepK)
      ptx::wgmma_f16<true>(scores, describe(queries, 0, k), describe(keys, 0, k));
    ptx::wgmma_commit();
  }

  static DEVICE void start_sums(SumFragment (&sums)[kColumns / 8],
                                WeightFragment (&weights)[kTiles], Shared values) {
    pin_all(sums), pin_all(weights);
    ptx::wgmma_fence();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      ptx::wgmma_bf16_transposed<true>(sums, weights[tile], describe(values, tile * kTileKeys, 0));
    ptx::wgmma_commit();
  }
};
