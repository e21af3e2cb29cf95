// y = x @ w.T for many rows of x, on the tiles that the matvec reads.
//
// A block works out an output tile: a few strips by kRows rows of x. Each consumer warp owns one or
// two strips. It dequantizes them into registers, and uses each weight for all the rows.
//
//     pipeline of weights    one tile of every strip to a stage
//     pipeline of x          64 k of every row to a stage
//
// With few output tiles there is split-K: among several blocks, and with wgmma among the warpgroups
// of a block too.
//
// With experts, a token tile is one of their batches, and its weights are that expert's.
#pragma once
#include "gemm/bare_loop.cuh"
#include "gemm/finish.cuh"
#include "pipeline/cards.cuh"
#include "product/entry.cuh"

constexpr int kGemmProducers = 4;  // A whole warpgroup, which can then give its registers away.

struct GemmArguments {
  XArguments x_source;
  Problem problem;
  GemmSchedule schedule;
  PartialSums partial;
};

template <class Loop, class XSource, class Routing, class Store, class Card>
struct Gemm {
  using Arguments = GemmArguments;
  using Format = typename Loop::Format;
  using Number = typename Loop::Number;
  using Sums = typename Loop::Sums;
  static constexpr int kN8s = Loop::kRows / 8, kWarpStrips = Loop::kStrips;
  // Large batches of experts are many, and their several main loops leave no register to spare.
  static constexpr bool kMaySplit = !Routing::kRouted || Loop::kRows <= 64;
  static constexpr bool kWarpsMaySplit = kMaySplit && Loop::kSplitsK;
  static constexpr bool kMayReduce = kMaySplit && Card::kClusters;
  static constexpr bool kMayLeaveSums = !Card::kClusters && !Routing::kRouted;
  using OwnStrip = WarpStrip<Store::kStrips, Number::kTerms>;
  using Finisher = GemmFinisher<Gemm, Routing, Store>;

  const Arguments& arguments;
  const u32 block;
  const Problem& problem = arguments.problem;
  const GemmSchedule& schedule = arguments.schedule;
  const int lane = ptx::keep(threadIdx.x % kLanes);
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const u32 threads = Routing::kRouted ? ptx::keep_uniform(blockDim.x) : blockDim.x;  // See run().
  const int consumers = threads / kLanes - kGemmProducers;

  const Divisor splitter =
      kMayReduce || kMayLeaveSums ? schedule.block_splits : Divisor{1, 1u << 31};
  const u32 block_splits = splitter.value;
  const u32 cluster = splitter.divide(block), rank = block - cluster * block_splits;
  const int first_k_tile = splitter.divide(rank * problem.k_tiles());
  const int k_tiles = splitter.divide((rank + 1) * problem.k_tiles()) - first_k_tile;
  const int warp_split_bits = kWarpsMaySplit ? schedule.warp_split_bits : 0;
  const int split_warps = consumers >> warp_split_bits;  // Reading the schedule's would spill.
  const int strips = split_warps * kWarpStrips;
  // Neighbouring warps take the same k, since a warpgroup shares its x.
  const int warp_rank = kWarpsMaySplit ? ptx::keep_uniform(schedule.split_warps.divide(warp)) : 0;
  const int warp_strip = (warp - warp_rank * split_warps) * kWarpStrips;

  DEVICE bool reduces() const { return kMayReduce && schedule.share.value; }

  DEVICE OutputTile find_tile(u32 index) const {
    return schedule.find_tile<Routing>(problem, index, strips);
  }

  template <class Body>
  DEVICE void for_each_tile(Body body) const {
#pragma unroll 1
    for (u32 index = cluster; index < schedule.count_tiles<Routing>(problem);
         index += schedule.clusters)
      body(find_tile(index));
  }

  DEVICE void run() const {
    if constexpr (!Routing::kRouted) Routing::template begin<Card>(problem);
    // Each role works out its own numbers. Any that both kept would have to fit into the few
    // registers that the producers are left with.
    if (warp >= consumers) {
      Loop::give_registers();
      Gemm{arguments, ptx::keep_uniform(block)}.produce();
    } else {
      set_up();
      meet();
      Loop::take_registers();
      Gemm{arguments, ptx::keep_uniform(block)}.consume();
    }
  }

  // Every warp comes here once, and then every barrier is ready. The first weights are what a block
  // waits for, so their producer comes as late as it can: consumers set up while it finds them.
  DEVICE void meet() const {
    ptx::sync_roles();
    if constexpr (Routing::kRouted) Routing::template begin<Card>(problem);  // It may have to wait.
  }

  DEVICE void produce() const {
    if (threadIdx.x == threads - 1) XSource::prepare(arguments.x_source);
    if (Routing::kRouted || warp != consumers) meet();
    if (warp == consumers) fetch_weights();
    else fetch_x();
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
    __syncwarp();            // Some lanes had nothing to fetch.
    Finisher{*this}.stand_by();
  }

  DEVICE void set_up() const {
    Pipeline(schedule.weights).init(Card::kFetchArrivals, split_warps, consumers);
    Pipeline(schedule.x).init(XSource::kArrivals, split_warps, consumers);
    Card::publish_barriers();  // TMA arrives at them too.
    Finisher{*this}.set_up();
  }

  DEVICE void fetch_weights() const {
    Pipeline pipeline(schedule.weights);
    int fetched = 0;
    for_each_tile([&](OutputTile tile) {
      const Strip strip = find_strip<Routing, Store>(problem, tile.batch, tile.first_strip + lane);
      if (!Routing::kRouted && fetched == 0) meet();
#pragma unroll 1
      for (int k_tile = first_k_tile; k_tile < first_k_tile + k_tiles;
           ++k_tile, pipeline.advance()) {
        pipeline.wait_until_free();  // The consumers are done with what the stage held.
        Card::template fetch_tiles<Format>(pipeline, lane, tile.strips,
                                           find_source<Format>(strip, k_tile, problem.k_tiles()),
                                           schedule.reads_once);
        // Once each warp has a tile coming, the first x must not queue behind a whole pipeline.
        if (++fetched == 1 << warp_split_bits) pipeline.wait_until_full();
      }
    });
  }

  DEVICE void fetch_x() const {
    Pipeline pipeline(schedule.x);
    if (warp - (consumers + 1) >= XSource::kThreads / kLanes) return;
    Card::pdl_wait();  // The previous kernel may still be writing x.
    for_each_tile([&](OutputTile tile) {
      XSource::template fetch<Number, Routing, kN8s>(pipeline, arguments.x_source, problem,
                                                     tile.batch, first_k_tile, k_tiles,
                                                     1 << warp_split_bits);
    });
  }

  DEVICE void consume() const {
    GemmStream<kWarpStrips> stream{Pipeline(schedule.weights), Pipeline(schedule.x)};
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      stream.tile_at[i] = source_strip(i) * Format::kTileBytes;
      stream.source_lane[i] = OwnStrip::source_lane(warp_strip + i, lane);
    }
    stream.k_tiles = k_tiles, stream.is_tight = Routing::kRouted && Store::kStrips > 1;
    stream.warp_rank = warp_rank, stream.warp_splits = 1 << warp_split_bits;
    for_each_tile([&](OutputTile tile) {
      // Past the last strip nothing is fetched, and a warpgroup with no strip skips the work. One
      // that has a strip, or a share in a reduction, multiplies whatever the stages hold, and
      // those sums are never stored.
      if (!reduces() && warp / 4 * 4 * kWarpStrips >= tile.strips) return stream.skip();
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i)
        stream.gain[i] = *Store::part_of(problem, tile.first_strip + source_strip(i)).gain;
      // What each of an expert's main loops works out from this must not be kept for the next tile.
      if (stream.is_tight) stream.source_lane[0] = ptx::keep(stream.source_lane[0]);
      // In uniform registers, these cost the main loop nothing.
      tile.first_strip = ptx::keep_uniform(tile.first_strip);
      tile.batch.first = ptx::keep_uniform(tile.batch.first);
      tile.batch.tokens = ptx::keep_uniform(tile.batch.tokens);
      Sums sums;  // Those of rows that the main loop leaves out are never stored.
      multiply<Loop::kRows>(sums, stream, tile.batch.tokens * Number::kTerms);
      Card::pdl_wait();  // The previous kernel may still write the residual, or read y.
      if constexpr (Loop::kIsCrowded) {  // Numbers that are worked out anew need not be kept.
        const Gemm anew{arguments, ptx::keep(block)};
        Finisher{anew}.finish(sums, anew.find_tile(ptx::keep(tile.index)), stream.gain);
      } else {
        Finisher{*this}.finish(sums, tile, stream.gain);
      }
    });
  }

  DEVICE int source_strip(int i) const { return OwnStrip::source_strip(warp_strip + i, lane); }

  // An expert's batches differ in size, so there are up to four main loops to choose from. Most
  // are nearly full. Other tiles have two, where their sums leave the registers for that.
  template <int kUsed>
  DEVICE void multiply(Sums& sums, GemmStream<kWarpStrips>& stream, int rows) const {
    constexpr bool kIsFirst = kUsed == Loop::kRows;
    constexpr int kFewer = kIsFirst || Loop::kRows <= 64 ? kUsed - 16 : kUsed > 64 ? 64 : 32;
    constexpr bool kAdapts = Routing::kRouted ? kUsed > 32 || Loop::kRows <= 64
                                              : kIsFirst && Loop::kRows * kWarpStrips <= 64;
    if constexpr (kAdapts && kFewer > 0)
      if (rows <= kFewer) return multiply<kFewer>(sums, stream, rows);
    Loop::template run<kUsed>(sums, stream, lane);
  }
};
