// The GEMM's epilogue, which turns the consumers' sums into the results of an output tile.
//
// Without split-K, a warp stores its sums from its registers, while the producers already fill the
// pipelines for the block's next output tile.
//
// With split-K, a block has one output tile. The partial sums go to a reduction buffer, which
// reuses the memory of the drained pipelines, and are added in a fixed order. Where there are no
// clusters, blocks leave their sums to a second kernel: see partial_sums.cuh.
#pragma once
#include "gemm/partial_sums.cuh"
#include "gemm/schedule.cuh"
#include "pipeline/reduction.cuh"
#include "product/shortcut.cuh"

// Job is a Gemm.
template <class Job, class Routing, class Store>
struct GemmFinisher {
  using Sums = typename Job::Sums;
  using OwnStrip = typename Job::OwnStrip;
  static constexpr int kN8s = Job::kN8s, kWarpStrips = Job::kWarpStrips;
  static constexpr int kTerms = Job::Number::kTerms;
  static constexpr int kStripPieces = sizeof(Sums) / sizeof(Piece) / kWarpStrips;
  static constexpr bool kHasShortcut = Store::kHasShortcut && kTerms == 1;

  const Job& job;
  const Problem& problem = job.problem;
  const GemmSchedule& schedule = job.schedule;

  // The consumers call this before the block's first barrier.
  DEVICE void set_up() const {
    if constexpr (Job::kMayReduce)
      if (job.reduces()) {
        const u32 senders = (job.block_splits - 1) << job.warp_split_bits;
        Reduction(schedule.reduction)
            .open(senders * own_pieces() * sizeof(Piece) * kLanes, job.consumers * kLanes);
      }
  }

  // The producers call this when they are done, since the cluster's barrier in gather() counts them
  // too.
  DEVICE void stand_by() const {
    if constexpr (Job::kMayReduce)
      if (job.block_splits > 1)
        job.for_each_tile([](OutputTile) {
          Reduction::allow_sending();
          Reduction::wait_until_allowed();
        });
  }

  // The consumers call this. The sums are `gain` times too large.
  DEVICE void finish(Sums& sums, OutputTile tile, const float (&gain)[kWarpStrips]) const {
    const bool leaves_sums = Job::kMayLeaveSums && job.block_splits > 1;
    if constexpr (kHasShortcut)
      if (!job.reduces() && !leaves_sums &&
          allows_shortcut<typename Store::Number, Routing>(problem)) {
#pragma unroll
        for (int i = 0; i < kWarpStrips; ++i)
          store_by_shortcut<Store, Routing, kN8s>(
              problem, tile.batch, find_origin(tile, (job.warp_strip + i) * kStripPieces), sums[i],
              reciprocal_of_power(gain[i]), [] {});
        return;
      }
#pragma unroll
    for (int i = 0; i < kWarpStrips * kN8s; ++i)
      scale(sums[i / kN8s][i % kN8s], reciprocal_of_power(gain[i / kN8s]));
    if (leaves_sums) return leave(sums, tile);
    Piece* pieces = (Piece*)sums;
    if constexpr (Job::kMayReduce) {
      if (job.reduces()) gather(pieces);
      if constexpr (kHasShortcut)
        if (allows_shortcut<typename Store::Number, Routing>(problem))
          return reduce_by_shortcut(pieces[0], tile);
    }
    store_pieces(pieces, tile);
  }

  DEVICE void leave(const Sums& sums, OutputTile tile) const {
    const PartialSums& partial = job.arguments.partial;
    const u32 first = partial.first_piece(u32(tile.batch.first) / schedule.tile_tokens,
                                          tile.first_strip + job.warp_strip);
    SumFragment* to = partial.find(job.rank, first, job.lane);
#pragma unroll
    for (int i = 0; i < kWarpStrips * kN8s; ++i)
      if (job.warp_strip + i / kN8s < tile.strips) to[i * kLanes] = sums[i / kN8s][i % kN8s];
  }

  DEVICE void reduce_by_shortcut(Piece& sums, OutputTile tile) const {
#pragma unroll 1
    for (int i = job.warp; i < own_pieces(); i += job.consumers) {
      store_by_shortcut<Store, Routing, kPieceN8s>(problem, tile.batch,
                                                   find_origin(tile, first_own_piece() + i), sums,
                                                   1, [&] { add_up(sums, i); });
    }
  }

  DEVICE void store_pieces(Piece* pieces, OutputTile tile) const {
    const bool reduces = job.reduces();
    const int first = reduces ? first_own_piece() : job.warp_strip * kStripPieces;
    const int count = reduces ? own_pieces() : kWarpStrips * kStripPieces;
#pragma unroll 1
    for (int i = reduces ? job.warp : 0; i < count; i += reduces ? job.consumers : 1) {
      if (Routing::kRouted && first_token(first + i) >= tile.batch.tokens) continue;
      typename OwnStrip::Results results{find_origin(tile, first + i)};
      Store::template start<Routing>(problem, tile.batch, results);
      if (reduces) add_up(pieces[0], i);
      else bring_to_front(pieces, i);
      OwnStrip::add(results, pieces[0], job.lane);
      Store::template finish<Routing>(problem, tile.batch, results);
    }
    // A short batch may have skipped every piece, but the block must not end before they arrive.
    if constexpr (Routing::kRouted && Job::kMayReduce)
      if (reduces) Reduction(schedule.reduction).wait();
  }

  static DEVICE int first_token(u32 piece) { return first_token_of<kTerms>(piece % kStripPieces); }

  DEVICE Origin find_origin(OutputTile tile, u32 piece) const {
    const int strip = tile.first_strip + piece / kStripPieces;
    return OwnStrip::origin(origin_of<kTerms>(piece % kStripPieces, strip, tile.batch), job.lane);
  }

  // Copies pieces[index] to pieces[0], since a loop counter cannot index registers.
  static DEVICE void bring_to_front(Piece* pieces, int index) {
#pragma unroll
    for (int later = 1; later < kWarpStrips * kStripPieces; ++later)
      if (later == index)
#pragma unroll
        for (int n8 = 0; n8 < kPieceN8s; ++n8) pieces[0][n8] = pieces[later][n8];
  }

  // ---- The reduction holds fragments as [piece][source][n8][lane].

  DEVICE int first_own_piece() const { return job.rank * schedule.share.value; }

  DEVICE int own_pieces() const {
    const int left = job.strips * kStripPieces - first_own_piece();
    return math::min(math::max(left, 0), schedule.share.value);
  }

  DEVICE u32 sources() const { return job.block_splits << job.warp_split_bits; }

  DEVICE u32 fragments_at(u32 piece, u32 source) const {
    return (piece * sources() + source) * kPieceN8s * kLanes + job.lane;
  }

  DEVICE void gather(const Piece* pieces) const {
    // The reduction reuses the pipelines' memory, so every consumer must be done with them.
    ptx::sync_warps(job.consumers);
    if (job.block_splits > 1) {
      // The pipelines of the blocks that this one sends to must be drained too.
      Reduction::allow_sending();
      Reduction::wait_until_allowed();
    }
    put(pieces);
    Reduction(schedule.reduction).written();
  }

  DEVICE void put(const Piece* pieces) const {
    const Reduction reduction(schedule.reduction);
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      const u32 first = (job.warp_strip + i) * kStripPieces;
      u32 owner = schedule.share.divide(first), piece = first - owner * schedule.share.value;
#pragma unroll
      for (int j = 0; j < kStripPieces; ++j) {
        const u32 at = fragments_at(piece, (job.rank << job.warp_split_bits) + job.warp_rank);
        const Piece& sums = pieces[i * kStripPieces + j];
        if (owner == job.rank)
#pragma unroll
          for (int n8 = 0; n8 < kPieceN8s; ++n8) reduction.data()[at + n8 * kLanes] = sums[n8];
        else
#pragma unroll
          for (int n8 = 0; n8 < kPieceN8s; ++n8) reduction.send(owner, at + n8 * kLanes, sums[n8]);
        if (++piece == schedule.share.value) piece = 0, ++owner;
      }
    }
  }

  DEVICE void add_up(Piece& sums, u32 piece) const {
    const Reduction reduction(schedule.reduction);
    reduction.wait();  // This wait comes late, so that a residual is loaded meanwhile.
    const SumFragment* from = reduction.data() + fragments_at(piece, 0);
#pragma unroll
    for (int n8 = 0; n8 < kPieceN8s; ++n8) sums[n8] = from[n8 * kLanes];
#pragma unroll 1
    for (u32 source = 1; source < sources(); ++source)
#pragma unroll
      for (int n8 = 0; n8 < kPieceN8s; ++n8)
        add_to(sums[n8], from[(source * kPieceN8s + n8) * kLanes]);
  }
};
