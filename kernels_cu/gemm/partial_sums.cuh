// Split-K among blocks on cards that have no clusters. Each block of the GEMM leaves its sums in
// scratch memory. The kernel here then adds them in a fixed order, and stores the results.
#pragma once
#include "gemm/strips.cuh"
#include "product/stores.cuh"

constexpr int kAddingWarps = 4;

// Fragments lie as [source][token tile][strip][piece][n8][lane].
struct PartialSums {
  SumFragment* data;
  int sources, token_tiles, strips, strip_pieces;

  // This counts the pieces of one source block.
  DEVICE u32 pieces() const { return token_tiles * strips * strip_pieces; }
  DEVICE u32 first_piece(u32 token_tile, u32 strip) const {
    return (token_tile * strips + strip) * strip_pieces;
  }
  DEVICE SumFragment* find(u32 source, u32 piece, u32 lane) const {
    return data + (((u64)source * pieces() + piece) * kPieceN8s * kLanes + lane);
  }
};

struct AddingArguments {
  Problem problem;
  PartialSums partial;
  int tile_tokens;
};

// Each warp finishes one piece. x has kTerms rows for each token.
template <class Store, int kTerms>
__global__ void __launch_bounds__(kLanes* kAddingWarps)
    add_partial_sums(const __grid_constant__ AddingArguments arguments) {
  using OwnStrip = WarpStrip<Store::kStrips, kTerms>;
  const Problem& problem = arguments.problem;
  const PartialSums& partial = arguments.partial;
  const u32 lane = threadIdx.x % kLanes, piece = blockIdx.x * kAddingWarps + threadIdx.x / kLanes;
  if (piece >= partial.pieces()) return;

  const u32 strip = piece / partial.strip_pieces;
  const Batch batch = InOrder::batch(problem, strip / partial.strips, arguments.tile_tokens);
  typename OwnStrip::Results results{OwnStrip::origin(
      origin_of<kTerms>(piece % partial.strip_pieces, strip % partial.strips, batch), lane)};
  Store::template start<InOrder>(problem, batch, results);

  Piece sums = {};
#pragma unroll 4
  for (int source = 0; source < partial.sources; ++source)
#pragma unroll
    for (int n8 = 0; n8 < kPieceN8s; ++n8)
      add_to(sums[n8], partial.find(source, piece, lane)[n8 * kLanes]);
  OwnStrip::add(results, sums, lane);
  Store::template finish<InOrder>(problem, batch, results);
}
