// The matvec for rows that are sorted by expert, with a few rows to each expert. It serves an MoE
// layer with a small batch.
//
// There are then many small products, so blocks are persistent. An output tile is a batch of up to
// 8 rows by one strip for each consumer warp, or by two strips (gate and up) with a gated store. A
// consumer keeps its sums in registers and stores them itself, while the producers already fetch
// for the next output tile.
//
//     pipeline of weights    a stage holds one tile for each consumer
//     pipeline of x          a stage holds one k tile of the batch's rows
#pragma once
#include "matvec/float_tile.cuh"
#include "matvec/tile.cuh"
#include "matvec/x.cuh"
#include "pipeline/cards.cuh"
#include "product/entry.cuh"
#include "product/stores.cuh"

// What the planner has decided.
struct GroupedSchedule {
  PipelineLayout weights, x;
  int blocks, strips, strip_tiles;
};

struct GroupedArguments {
  Problem problem;
  GroupedSchedule schedule;
};

template <class Tile, class Routing, class Store, class Card>
struct GroupedMatvec {
  using Arguments = GroupedArguments;
  using Rows = typename Tile::Rows;
  using Format = typename Tile::Format;
  static constexpr int kJoined = Store::kStrips, kTerms = Rows::Number::kTerms;
  static_assert(Rows::kRows == 8 && Routing::kRouted, "a batch of an expert is one n8");

  const Arguments& arguments;
  const u32 block;
  const Problem& problem = arguments.problem;
  const GroupedSchedule& schedule = arguments.schedule;
  const int lane = threadIdx.x % kLanes;
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int consumers = blockDim.x / kLanes - kMatvecProducers;

  DEVICE void run() const {
    Pipeline(schedule.weights).init(Card::kFetchArrivals, consumers);
    Pipeline(schedule.x).init(kLanes, consumers);
    Card::publish_barriers();  // TMA signals these barriers too, so it must see them.
    __syncthreads();           // Every barrier is ready.
    Routing::template begin<Card>(problem);
    if (warp == consumers) return fetch_weights();
    Card::pdl_wait();  // The previous kernel may still write x, or read y.
    if (warp < consumers) consume();
    else fetch_x();
  }

  template <class Body>
  DEVICE void for_each_tile(Body body) const {
#pragma unroll 1
    for (u32 tile = block; tile < *problem.routes.batch_count * schedule.strip_tiles;
         tile += schedule.blocks)
      body(tile);
  }

  DEVICE Batch batch_of(u32 tile) const {
    return problem.routes.batches[tile / schedule.strip_tiles];
  }
  DEVICE int strip_of(u32 tile, int consumer) const {
    return (tile % schedule.strip_tiles * consumers + consumer) * kJoined;
  }

  DEVICE void fetch_weights() const {
    Pipeline pipeline(schedule.weights);
    for_each_tile([&](u32 tile) {
      const Batch batch = batch_of(tile);
      const int count = math::min(consumers, (schedule.strips - strip_of(tile, 0)) / kJoined);
#pragma unroll 1
      for (u32 i = 0; i < problem.k_tiles() * kJoined; ++i, pipeline.advance()) {
        const Strip strip =
            find_strip<Routing, Store>(problem, batch, strip_of(tile, lane) + i % kJoined);
        const TileSource source = find_source<Format>(strip, i / kJoined, problem.k_tiles());
        pipeline.wait_until_free();  // The consumers are done with what the stage held.
        Card::template fetch_tiles<Format>(pipeline, lane, count, source, true);
      }
    });
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
  }

  // Each lane copies 8 k of every row. Past the end of a row it reads nothing and writes zeros.
  DEVICE void fetch_x() const {
    Pipeline pipeline(schedule.x);
    for_each_tile([&](u32 tile) {
      const Batch batch = batch_of(tile);
      const u8* rows[Rows::kRows];
#pragma unroll
      for (int row = 0; row < Rows::kRows; ++row)
        rows[row] = problem.x + find_x_row<Routing, kTerms>(problem, batch, row) * problem.x_stride;
#pragma unroll 1
      for (int k = 8 * lane; k < problem.k_tiles() * kTileK; k += kTileK, pipeline.advance()) {
        const int bytes = 2 * math::min(math::max(problem.k - k, 0), 8);
        pipeline.wait_until_free();  // The consumers are done with what the stage held.
#pragma unroll
        for (int row = 0; row < Rows::kRows; ++row)
          if (row < batch.tokens * kTerms)
            ptx::copy_async(pipeline.data() + Rows::offset_in_stage(row, 8 * lane),
                            rows[row] + (bytes ? 2ll * k : 0), bytes);
        // The stage is full once every lane's copies have landed.
        ptx::arrive_after_copies(pipeline.full());
      }
    });
    ptx::wait_for_copies();
  }

  // Past the last strip, and past a batch's last row, a consumer multiplies whatever the stages
  // hold. Those sums are never stored.
  DEVICE void consume() const {
    Pipeline weights(schedule.weights), x(schedule.x);
    const Tile multiplier(lane, 0);
    for_each_tile([&](u32 tile) {
      SumFragment sums[kJoined] = {};
#pragma unroll 1
      for (int left = problem.k_tiles() * kJoined - 1; left >= 0; --left, weights.advance()) {
        SumFragment product[1];
        weights.wait_until_full();  // The tile has landed,
        x.wait_until_full();        // and so has its x.
        multiplier.multiply(product, ptx::pointer(weights.data() + warp * Format::kTileBytes),
                            x.data());
        weights.release();  // The producer may fill the stage again.
        if (left % kJoined == 0) x.release(), x.advance();
        // A loop counter cannot index registers, so the sums of gate and up swap places instead.
        add_to(product[0], sums[0]);
        sums[0] = sums[kJoined - 1], sums[kJoined - 1] = product[0];
      }
      finish(tile, sums);
    });
  }

  DEVICE void finish(u32 tile, const SumFragment (&sums)[kJoined]) const {
    const Batch batch = batch_of(tile);
    // The lane is computed again, since the main loop has no register to keep it in.
    const int lane = ptx::keep(threadIdx.x) % kLanes;
    const int token = lane % 4 * 2 / kTerms;
    LaneResults<kJoined, 1, kTerms> results{
        {strip_of(tile, warp), lane / 4 * 2, batch.first + token, batch.tokens - token}};
    Store::template start<Routing>(problem, batch, results);
#pragma unroll
    for (int member = 0; member < kJoined; ++member)
      results.add(member, 0, sums[member], 1 / Tile::kUnit);
    Store::template finish<Routing>(problem, batch, results);
  }
};
