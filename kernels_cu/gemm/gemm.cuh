// y = x @ w.T for many rows of x, on the same tiled weights as the matvec.
//
// A block works out an output tile: a few strips by kRows rows of x. Each consumer warp owns one or
// two strips. It dequantizes them into registers, and uses each weight for all the rows.
//
//     pipeline of weights    a stage holds one tile of every strip
//     pipeline of x          a stage holds 64 k of every row
//
// With few output tiles there is split-K: among several blocks, and with wgmma among the warpgroups
// of a block too. With a few more output tiles than SMs, there is stream-K: see stream_k.cuh.
//
// A token tile is the rows of x in an output tile. With experts, it is one expert's batch, and is
// multiplied by that expert's weights.
#pragma once
#include "gemm/bare_loop.cuh"
#include "gemm/finish.cuh"
#include "gemm/stream_k.cuh"
#include "pipeline/cards.cuh"
#include "product/entry.cuh"

// The producers are a whole warpgroup, so that they can give registers to the consumers.
constexpr int kGemmProducers = 4;

struct GemmArguments {
  XArguments x_source;
  Problem problem;
  GemmSchedule schedule;
  PartialSums partial;
  HandedSums handed;
};

template <class Loop, class XSource, class Routing, class Store, class Card, bool kStreams = false>
struct Gemm {
  using Arguments = GemmArguments;
  using Format = typename Loop::Format;
  using Number = typename Loop::Number;
  using Sums = typename Loop::Sums;
  static constexpr int kN8s = Loop::kRows / 8, kWarpStrips = Loop::kStrips;
  // Experts with large batches do without split-K. They have enough output tiles, and their several
  // main loops leave no register to spare.
  static constexpr bool kMaySplit = !kStreams && (!Routing::kRouted || Loop::kRows <= 64);
  static constexpr bool kWarpsMaySplit = kMaySplit && Loop::kSplitsK;
  static constexpr bool kMayReduce = kMaySplit && Card::kClusters;
  static_assert(!kStreams || (Card::kClusters && !Routing::kRouted && kWarpStrips == 1),
                "only dense products with wgmma take stream-K");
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
  // Reading schedule.split_warps instead would make the kernel spill.
  const int split_warps = consumers >> warp_split_bits;
  const int strips = split_warps * kWarpStrips;
  // Neighbouring warps take the same k, since a warpgroup shares its x.
  const int warp_rank = kWarpsMaySplit ? ptx::keep_uniform(schedule.split_warps.divide(warp)) : 0;
  const int warp_strip = (warp - warp_rank * split_warps) * kWarpStrips;

  DEVICE bool reduces() const { return kMayReduce && schedule.share.value; }
  DEVICE int run_start() const { return (schedule.blocks - 1 - block) * schedule.run; }

  DEVICE OutputTile find_tile(u32 index) const {
    OutputTile tile = schedule.find_tile<Routing>(problem, index, strips);
    tile.first_k_tile = first_k_tile, tile.k_tiles = k_tiles;
    if constexpr (kStreams) {
      const int start = run_start() - index * k_tiles;
      tile.first_k_tile = math::max(start, 0);
      tile.k_tiles = math::min(start + schedule.run, k_tiles) - tile.first_k_tile;
    }
    return tile;
  }

  DEVICE bool has_tile(u32 index) const {
    return index < schedule.count_tiles<Routing>(problem) &&
           (!kStreams || index * k_tiles < run_start() + schedule.run);
  }

  template <class Body>
  DEVICE void for_each_tile(Body body) const {
#pragma unroll 1
    for (u32 index = kStreams ? schedule.k_tiles.divide(run_start()) : cluster; has_tile(index);
         index += kStreams ? 1 : schedule.clusters)
      body(find_tile(index));
  }

  DEVICE void run() const {
    if constexpr (!Routing::kRouted) Routing::template begin<Card>(problem);
    // Producers and consumers each construct a Gemm of their own. A value that both kept would have
    // to fit into the few registers that the producers are left with.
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

  // Every warp calls this once, and afterwards every barrier is initialized. The first weights are
  // on the critical path, so their producer calls it as late as it can: it computes their addresses
  // while the consumers initialize the barriers.
  DEVICE void meet() const {
    ptx::sync_roles();
    // This may wait for the ids.
    if constexpr (Routing::kRouted) Routing::template begin<Card>(problem);
  }

  DEVICE void produce() const {
    if (threadIdx.x == threads - 1) XSource::prepare(arguments.x_source);
    if (Routing::kRouted || warp != consumers) meet();
    if (warp == consumers) fetch_weights();
    else if (kStreams && threadIdx.x >= threads - kLanes) relay_sums();
    else fetch_x();
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
    __syncwarp();            // Some lanes had nothing to fetch.
    Finisher{*this}.stand_by();
  }

  DEVICE void set_up() const {
    Pipeline(schedule.weights).init(Card::kFetchArrivals, split_warps, consumers);
    Pipeline(schedule.x).init(XSource::kArrivals, split_warps, consumers);
    Card::publish_barriers();  // TMA signals these barriers too, so it must see them.
    Finisher{*this}.set_up();
    if constexpr (kStreams) StreamK<Gemm>{*this}.set_up();
  }

  DEVICE void fetch_weights() const {
    Pipeline pipeline(schedule.weights);
    int fetched = 0;
    bool has_x = false;
    for_each_tile([&](OutputTile tile) {
      const Strip strip = find_strip<Routing, Store>(problem, tile.batch, tile.first_strip + lane);
      if (!Routing::kRouted && fetched == 0) meet();
#pragma unroll 1
      for (int k_tile = tile.first_k_tile; k_tile < tile.first_k_tile + tile.k_tiles;
           ++k_tile, pipeline.advance()) {
        pipeline.wait_until_free();  // The consumers are done with what the stage held.
        Card::template fetch_tiles<Format>(pipeline, lane, tile.strips,
                                           find_source<Format>(strip, k_tile, problem.k_tiles()),
                                           schedule.reads_once);
        // Loads of x would queue behind a whole pipeline of weights, for microseconds. So until the
        // first x has landed, each warp has only one tile in flight.
        const bool ends_round = ++fetched >> warp_split_bits << warp_split_bits == fetched;
        if (ends_round && !has_x && fetched <= pipeline.stages()) {
          const Pipeline first_x(schedule.x);
          do has_x = __all_sync(~0u, first_x.is_full());
          while (!has_x && !__all_sync(~0u, pipeline.is_full()));
        }
      }
    });
  }

  DEVICE void fetch_x() const {
    Pipeline pipeline(schedule.x);
    if (warp - (consumers + 1) >= XSource::kThreads / kLanes) return;
    Card::pdl_wait();  // The previous kernel may still be writing x.
    for_each_tile([&](OutputTile tile) {
      XSource::template fetch<Number, Routing, kN8s, Loop::kIsWgmma>(
          pipeline, arguments.x_source, problem, tile.batch, tile.first_k_tile, tile.k_tiles,
          1 << warp_split_bits);
    });
  }

  DEVICE void relay_sums() const {
    Card::pdl_wait();  // The previous kernel may use the same scratch memory.
    const StreamK<Gemm> stream_k{*this};
    for_each_tile([&](OutputTile tile) { stream_k.relay(tile); });
  }

  DEVICE void consume() const {
    GemmStream<kWarpStrips> stream{Pipeline(schedule.weights), Pipeline(schedule.x)};
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      stream.tile_at[i] = source_strip(i) * Format::kTileBytes;
      stream.source_lane[i] = OwnStrip::source_lane(warp_strip + i, lane);
    }
    stream.is_tight = Routing::kRouted && Store::kStrips > 1;
    stream.warp_rank = warp_rank, stream.warp_splits = 1 << warp_split_bits;
    for_each_tile([&](OutputTile tile) {
      stream.k_tiles = kStreams ? ptx::keep_uniform(tile.k_tiles) : k_tiles;
      // Past the last strip nothing is fetched, and a warpgroup with no strip skips the work. A
      // warpgroup that has any strip, or shares its sums with others, multiplies whatever the
      // stages hold, and those sums are never stored.
      if (!reduces() && !kStreams && warp / 4 * 4 * kWarpStrips >= tile.strips)
        return stream.skip();
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i)
        stream.gain[i] = *Store::part_of(problem, tile.first_strip + source_strip(i)).gain;
      // This stops the compiler from keeping what each main loop derives from the lane in registers
      // across output tiles.
      if (stream.is_tight) stream.source_lane[0] = ptx::keep(stream.source_lane[0]);
      // In uniform registers, these cost the main loop nothing.
      tile.first_strip = ptx::keep_uniform(tile.first_strip);
      tile.batch.first = ptx::keep_uniform(tile.batch.first);
      tile.batch.tokens = ptx::keep_uniform(tile.batch.tokens);
      Sums sums;  // The sums of rows that the main loop skips stay unset, and are never stored.
      multiply<Loop::kRows>(sums, stream, tile.batch.tokens * Number::kTerms);
      Card::pdl_wait();  // The previous kernel may still write the residual, or read y.
      if constexpr (kStreams)
        if (!StreamK<Gemm>{*this}.hand_over(sums[0], find_tile(tile.index))) return;
      if constexpr (Loop::kIsCrowded) {  // Recomputing these values frees their registers.
        const Gemm anew{arguments, ptx::keep(block)};
        Finisher{anew}.finish(sums, anew.find_tile(ptx::keep(tile.index)), stream.gain);
      } else {
        Finisher{*this}.finish(sums, tile, stream.gain);
      }
    });
  }

  DEVICE int source_strip(int i) const { return OwnStrip::source_strip(warp_strip + i, lane); }

  // Picks the smallest main loop that covers `rows`. An expert's batches differ in size, so they
  // have up to four loops, of which two are for the usual nearly full batch. Dense products have
  // two loops if their sums leave enough registers, and otherwise one.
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
