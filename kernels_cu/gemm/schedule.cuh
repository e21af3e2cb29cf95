// What the planner has decided for a GEMM, and the output tiles that follow from it.
#pragma once
#include "pipeline/pipeline.cuh"
#include "product/routing.cuh"

struct OutputTile {
  u32 index;
  int first_strip, strips;
  Batch batch;
  int first_k_tile, k_tiles;  // These are the block's part of K.
};

struct GemmSchedule {
  PipelineLayout weights, x, reduction;
  int blocks, clusters, strips, strip_tiles, token_tiles;
  // If the last wave has fewer output tiles than there are SMs, each of them is cut into slices of
  // whole warpgroups, which go to different blocks. `tiles` counts the whole output tiles and then
  // the slices.
  int whole_tiles, tiles;
  int slices, slice_strips;
  int tile_tokens;       // Tokens are shared out evenly, so this may be less than the kernel holds.
  Divisor block_splits;  // The blocks that share an output tile: a cluster, if the card has them.
  int warp_split_bits;   // 2^warp_split_bits warps share a strip, and split its K.
  Divisor split_warps;   // The consumers that take the same k.
  Divisor share;         // The pieces that each block finishes, or 0 with no reduction.
  int reads_once;        // Whether most tiles of the weight serve only one token tile.
  int run;               // With stream-K, each block takes this many k tiles. Otherwise it is 0.
  Divisor k_tiles;       // Only stream-K divides by these.

  // With experts, the schedule's count is only an upper bound, and the sort writes the true one.
  template <class Routing>
  DEVICE u32 count_token_tiles(const Problem& problem) const {
    return Routing::kRouted ? *problem.routes.batch_count : token_tiles;
  }

  template <class Routing>
  DEVICE u32 count_tiles(const Problem& problem) const {
    return Routing::kRouted ? count_token_tiles<Routing>(problem) * strip_tiles : tiles;
  }

  // Output tiles run along the strips in bands of 8 token tiles, so that blocks which run together
  // share both their weights and their x in L2.
  template <class Routing>
  DEVICE OutputTile find_tile(const Problem& problem, u32 index, int tile_strips) const {
    constexpr u32 kBand = 8;
    u32 whole = index;
    int count = tile_strips, skipped = 0;
    if (!Routing::kRouted && index >= whole_tiles) {
      const u32 slice = index - whole_tiles;
      whole = whole_tiles + slice / slices;
      skipped = slice % slices * slice_strips;
      count = math::min(slice_strips, tile_strips - skipped);
    }
    u32 strip_tile = whole, token_tile = 0;
    // A single token tile needs none of these divisions.
    if (const u32 rows = count_token_tiles<Routing>(problem); rows > 1) {
      const u32 band = whole / (kBand * strip_tiles),
                height = math::min(kBand, rows - band * kBand);
      const u32 within = whole - band * kBand * strip_tiles;
      strip_tile = within / height, token_tile = band * kBand + within % height;
    }
    const int first_strip = strip_tile * tile_strips + skipped;
    return {index, first_strip, math::min(count, math::max(strips - first_strip, 0)),
            Routing::batch(problem, token_tile, tile_tokens)};
  }
};
