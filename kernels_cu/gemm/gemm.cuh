// y = x @ w.T for many rows of x, on the tiles that the matvec reads.
//
// A block works out an output tile: a few strips by kRows rows of x. Each consumer warp owns one or
// two strips. It dequantizes them into registers, and uses each weight for all the rows.
//
//     pipeline of weights    one tile of every strip to a stage
//     pipeline of x          64 k of every row to a stage
//
// A warp that has whole sums stores them from its registers, while the producers already fill the
// pipelines for the block's next output tile.
//
// With few output tiles there is split-K: among the blocks of a cluster, and among the warps of a
// block. A block then has one output tile. The sums meet in a reduction, which overlies the drained
// pipelines, and are added in a fixed order.
//
// With experts, a token tile is one of their batches, and its weights are that expert's.
#pragma once
#include "gemm/bare_loop.cuh"
#include "gemm/strips.cuh"
#include "pipeline/cards.cuh"
#include "pipeline/reduction.cuh"
#include "product/entry.cuh"
#include "product/shortcut.cuh"

constexpr int kGemmProducers = 4;  // A whole warpgroup, which can then give its registers away.

// What the planner has decided.
struct GemmSchedule {
  PipelineLayout weights, x, reduction;
  int blocks, clusters, strips, strip_tiles, token_tiles;
  // The output tiles of a last, short wave are cut into slices, between warpgroups. `tiles` counts
  // the whole ones and then the slices.
  int whole_tiles, tiles;
  int slices, slice_strips;
  int tile_tokens;      // Tokens are shared out evenly, so this may be less than the kernel holds.
  int block_splits;     // The blocks of a cluster.
  int warp_split_bits;  // Its power of two is the warps that share a strip.
  int share;            // The pieces that each block of a cluster finishes, or 0 with no reduction.
  int reads_once;       // Whether most tiles of the weight serve only one token tile.
};

struct GemmArguments {
  XArguments x_source;
  Problem problem;
  GemmSchedule schedule;
};

template <class Loop, class XSource, class Routing, class Store, class Card>
struct Gemm {
  using Arguments = GemmArguments;
  using Format = typename Loop::Format;
  using Number = typename Loop::Number;
  using Sums = typename Loop::Sums;
  static constexpr int kN8s = Loop::kRows / 8, kWarpStrips = Loop::kStrips;
  static constexpr int kStripPieces = sizeof(Sums) / sizeof(Piece) / kWarpStrips;
  // Large batches of experts are many, and their several main loops leave no register to spare.
  static constexpr bool kMaySplit = !Routing::kRouted || Loop::kRows <= 64;
  using OwnStrip = WarpStrip<Store::kStrips, Number::kTerms>;

  const Arguments& arguments;
  const u32 block;
  const Problem& problem = arguments.problem;
  const GemmSchedule& schedule = arguments.schedule;
  const int lane = ptx::keep(threadIdx.x % kLanes);
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const u32 threads = Routing::kRouted ? ptx::keep_uniform(blockDim.x) : blockDim.x;  // See run().
  const int consumers = threads / kLanes - kGemmProducers;

  const u32 block_splits = Card::kClusters && kMaySplit ? schedule.block_splits : 1;
  const u32 cluster = block / block_splits, rank = block % block_splits;
  const int first_k_tile = rank * problem.k_tiles() / block_splits;
  const int k_tiles = (rank + 1) * problem.k_tiles() / block_splits - first_k_tile;
  const int warp_split_bits = kMaySplit ? schedule.warp_split_bits : 0;
  const int split_warps = consumers >> warp_split_bits;
  const int strips = split_warps * kWarpStrips;
  // Neighbouring warps take the same k, since a warpgroup shares its x.
  const int warp_rank = kMaySplit ? ptx::keep_uniform(warp / split_warps) : 0;
  const int warp_strip = (warp - warp_rank * split_warps) * kWarpStrips;

  struct OutputTile {
    int first_strip, strips;
    Batch batch;
  };

  // The schedule has room for the worst routing.
  DEVICE u32 token_tiles() const {
    return Routing::kRouted ? *problem.routes.batch_count : schedule.token_tiles;
  }
  DEVICE u32 tiles() const {
    return Routing::kRouted ? token_tiles() * schedule.strip_tiles : schedule.tiles;
  }

  // Output tiles run along the strips in bands of 8 token tiles, so that blocks which run together
  // share both their weights and their x in L2.
  DEVICE OutputTile find_tile(u32 index) const {
    constexpr u32 kBand = 8;
    int count = strips, skipped = 0;
    if (!Routing::kRouted && index >= schedule.whole_tiles) {
      const u32 slice = index - schedule.whole_tiles;
      index = schedule.whole_tiles + slice / schedule.slices;
      skipped = slice % schedule.slices * schedule.slice_strips;
      count = math::min(schedule.slice_strips, strips - skipped);
    }
    const u32 band = index / (kBand * schedule.strip_tiles);
    const u32 height = math::min(kBand, token_tiles() - band * kBand);
    const u32 within = index - band * kBand * schedule.strip_tiles;
    const int first_strip = within / height * strips + skipped;
    return {first_strip, math::min(count, math::max(schedule.strips - first_strip, 0)),
            Routing::batch(problem, band * kBand + within % height, schedule.tile_tokens)};
  }

  template <class Body>
  DEVICE void for_each_tile(Body body) const {
#pragma unroll 1
    for (u32 index = cluster; index < tiles(); index += schedule.clusters) body(find_tile(index));
  }

  DEVICE void run() const {
    if constexpr (!Routing::kRouted) Routing::template begin<Card>(problem);
    if (threadIdx.x == 0) XSource::prepare(arguments.x_source);
    set_up();
    __syncthreads();  // Every barrier is ready.
    if constexpr (Routing::kRouted) Routing::template begin<Card>(problem);  // It may have to wait.
    // Each role works out its own numbers. Any that both kept would have to fit into the few
    // registers that the producers are left with.
    if (warp >= consumers) {
      Loop::give_registers();
      Gemm{arguments, ptx::keep_uniform(block)}.produce();
    } else {
      Loop::take_registers();
      Gemm{arguments, ptx::keep_uniform(block)}.consume();
    }
  }

  DEVICE void produce() const {
    if (warp == consumers) fetch_weights();
    else fetch_x();
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
    __syncwarp();            // Some lanes had nothing to fetch.
    if constexpr (Card::kClusters)
      if (block_splits > 1)
        for_each_tile([](OutputTile) {
          // The cluster's barrier in gather() counts the producers too.
          Reduction::allow_sending();
          Reduction::wait_until_allowed();
        });
  }

  DEVICE void set_up() const {
    Pipeline(schedule.weights)
        .init(Card::kFetchArrivals, Loop::kSplitsShareTiles ? consumers : split_warps);
    Pipeline(schedule.x).init(XSource::kArrivals, split_warps);
    Card::publish_barriers();  // TMA arrives at them too.
    if constexpr (Card::kClusters)
      if (block_splits > 1) {
        const u32 senders = (block_splits - 1) << warp_split_bits;
        Reduction(schedule.reduction).open(senders * own_pieces() * sizeof(Piece) * kLanes);
      }
  }

  DEVICE void fetch_weights() const {
    Pipeline pipeline(schedule.weights);
    bool is_first = true;
    for_each_tile([&](OutputTile tile) {
      const Strip strip = find_strip<Routing, Store>(problem, tile.batch, tile.first_strip + lane);
#pragma unroll 1
      for (int k_tile = first_k_tile; k_tile < first_k_tile + k_tiles;
           ++k_tile, pipeline.advance()) {
        pipeline.wait_until_free();  // The consumers are done with what the stage held.
        Card::template fetch_tiles<Format>(pipeline, lane, tile.strips,
                                           find_source<Format>(strip, k_tile, problem.k_tiles()),
                                           schedule.reads_once);
        if (is_first) {
          pipeline.wait_until_full();  // The first x must not queue behind a whole pipeline.
          is_first = false;
        }
      }
    });
  }

  DEVICE void fetch_x() const {
    Pipeline pipeline(schedule.x);
    if (threadIdx.x - (consumers + 1) * kLanes >= XSource::kThreads) return;
    Card::pdl_wait();  // The previous kernel may still be writing x.
    for_each_tile([&](OutputTile tile) {
      XSource::template fetch<Number, Routing, kN8s>(
          pipeline, arguments.x_source, problem, tile.batch, first_k_tile, k_tiles,
          Loop::kSplitsShareTiles ? 1 : 1 << warp_split_bits);
    });
  }

  DEVICE void consume() const {
    GemmStream<kWarpStrips> stream{Pipeline(schedule.weights), Pipeline(schedule.x)};
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      stream.tile_at[i] = source_strip(i) * Format::kTileBytes;
      stream.source_lane[i] = OwnStrip::source_lane(warp_strip + i, lane);
    }
    stream.k_tiles = k_tiles, stream.warp_rank = warp_rank,
    stream.warp_splits = 1 << warp_split_bits;
    for_each_tile([&](OutputTile tile) {
      // Past the last strip nothing is fetched, and a warpgroup with no strip skips the work. One
      // that has a strip, or a share in a reduction, multiplies whatever the stages hold, and
      // those sums are never stored.
      if (!reduces() && warp / 4 * 4 * kWarpStrips >= tile.strips) return stream.skip();
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i)
        stream.gain[i] = *Store::part_of(problem, tile.first_strip + source_strip(i)).gain;
      // What each of an expert's main loops works out from this must not be kept for the next tile.
      if constexpr (Routing::kRouted && Store::kStrips > 1)
        stream.source_lane[0] = ptx::keep(stream.source_lane[0]);
      // In uniform registers, these cost the main loop nothing.
      tile.first_strip = ptx::keep_uniform(tile.first_strip);
      tile.batch.first = ptx::keep_uniform(tile.batch.first);
      tile.batch.tokens = ptx::keep_uniform(tile.batch.tokens);
      Sums sums;  // Those of rows that the main loop leaves out are never stored.
      multiply<Loop::kRows>(sums, stream, tile.batch.tokens * Number::kTerms);
      Card::pdl_wait();  // The previous kernel may still write the residual, or read y.
      finish(sums, tile, stream.gain);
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

  DEVICE bool reduces() const { return kMaySplit && schedule.share; }

  DEVICE void finish(Sums& sums, OutputTile tile, const float (&gain)[kWarpStrips]) const {
    constexpr bool kHasShortcut = Store::kHasShortcut && Number::kTerms == 1;
    if constexpr (kHasShortcut)
      if (!reduces() && allows_shortcut(problem)) {
#pragma unroll
        for (int i = 0; i < kWarpStrips; ++i)
          store_by_shortcut<Store, Routing, kN8s>(
              problem, tile.batch, find_origin(tile, (warp_strip + i) * kStripPieces), sums[i],
              reciprocal_of_power(gain[i]));
        return;
      }
#pragma unroll
    for (int i = 0; i < kWarpStrips * kN8s; ++i)
      scale(sums[i / kN8s][i % kN8s], reciprocal_of_power(gain[i / kN8s]));
    Piece* pieces = (Piece*)sums;
    if (reduces()) gather(pieces);
    if constexpr (kHasShortcut)
      if (allows_shortcut(problem)) return reduce_by_shortcut(pieces[0], tile);
    store_pieces(pieces, tile);
  }

  DEVICE void reduce_by_shortcut(Piece& sums, OutputTile tile) const {
#pragma unroll 1
    for (int i = warp; i < own_pieces(); i += consumers) {
      add_up(sums, i);
      store_by_shortcut<Store, Routing, kPieceN8s>(
          problem, tile.batch, find_origin(tile, rank * schedule.share + i), sums, 1);
    }
  }

  DEVICE void store_pieces(Piece* pieces, OutputTile tile) const {
    const int first = reduces() ? rank * schedule.share : warp_strip * kStripPieces;
    const int count = reduces() ? own_pieces() : kWarpStrips * kStripPieces;
#pragma unroll 1
    for (int i = reduces() ? warp : 0; i < count; i += reduces() ? consumers : 1) {
      if (Routing::kRouted && first_token(first + i) >= tile.batch.tokens) continue;
      typename OwnStrip::Results results{find_origin(tile, first + i)};
      Store::template start<Routing>(problem, tile.batch, results);
      if (reduces()) add_up(pieces[0], i);
      else bring_to_front(pieces, i);
      OwnStrip::add(results, pieces[0], lane);
      Store::template finish<Routing>(problem, tile.batch, results);
    }
  }

  static DEVICE int first_token(u32 piece) {
    return piece % kStripPieces * 8 * kPieceN8s / Number::kTerms;
  }

  DEVICE Origin find_origin(OutputTile tile, u32 piece) const {
    const int strip = tile.first_strip + piece / kStripPieces, token = first_token(piece);
    return OwnStrip::origin({strip, 0, tile.batch.first + token, tile.batch.tokens - token}, lane);
  }

  // A loop cannot index registers.
  static DEVICE void bring_to_front(Piece* pieces, int index) {
#pragma unroll
    for (int later = 1; later < kWarpStrips * kStripPieces; ++later)
      if (later == index)
#pragma unroll
        for (int n8 = 0; n8 < kPieceN8s; ++n8) pieces[0][n8] = pieces[later][n8];
  }

  // ---- The reduction holds fragments as [piece][source][n8][lane].

  DEVICE int own_pieces() const {
    const int left = strips * kStripPieces - rank * schedule.share;
    return math::min(math::max(left, 0), schedule.share);
  }

  DEVICE u32 sources() const { return block_splits << warp_split_bits; }

  DEVICE u32 fragments_at(u32 piece, u32 source) const {
    return (piece * sources() + source) * kPieceN8s * kLanes + lane;
  }

  DEVICE void gather(const Piece* pieces) const {
    ptx::sync_warps(consumers);  // The reduction overlies the pipelines, so all must be drained.
    if constexpr (Card::kClusters)
      if (block_splits > 1) {
        // So must those of the blocks that this one sends to.
        Reduction::allow_sending();
        Reduction::wait_until_allowed();
      }
    put(pieces);
    ptx::sync_warps(consumers);                                  // This block's own sums are in,
    if (block_splits > 1) Reduction(schedule.reduction).wait();  // and so are the others'.
  }

  DEVICE void put(const Piece* pieces) const {
    const Reduction reduction(schedule.reduction);
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      const u32 first = (warp_strip + i) * kStripPieces;
      u32 owner = first / schedule.share, piece = first % schedule.share;
#pragma unroll
      for (int j = 0; j < kStripPieces; ++j) {
        const u32 at = fragments_at(piece, (rank << warp_split_bits) + warp_rank);
        const Piece& sums = pieces[i * kStripPieces + j];
        if (owner == rank)
#pragma unroll
          for (int n8 = 0; n8 < kPieceN8s; ++n8) reduction.data()[at + n8 * kLanes] = sums[n8];
        else if constexpr (Card::kClusters)
#pragma unroll
          for (int n8 = 0; n8 < kPieceN8s; ++n8) reduction.send(owner, at + n8 * kLanes, sums[n8]);
        if (++piece == schedule.share) piece = 0, ++owner;
      }
    }
  }

  DEVICE void add_up(Piece& sums, u32 piece) const {
    const SumFragment* from = Reduction(schedule.reduction).data() + fragments_at(piece, 0);
#pragma unroll
    for (int n8 = 0; n8 < kPieceN8s; ++n8) sums[n8] = from[n8 * kLanes];
#pragma unroll 1
    for (u32 source = 1; source < sources(); ++source)
#pragma unroll
      for (int n8 = 0; n8 < kPieceN8s; ++n8)
        add_to(sums[n8], from[(source * kPieceN8s + n8) * kLanes]);
  }
};
