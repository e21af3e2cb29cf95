// Which 16 channels a consumer warp multiplies, given the number of its strip in an output tile.
//
//   source_strip()  the strip whose tile a lane reads
//   source_lane()   the lane whose codes it takes there
//   origin()        where its results begin, given where a piece does
//   add()           adds a piece to its results
#pragma once
#include "product/results.cuh"
#include "product/routes.cuh"

constexpr int kPieceN8s = 4;  // Results are finished in pieces of one strip by this many n8s.
using Piece = SumFragment[kPieceN8s];

// Gives the first token of a strip's piece, where x has kTerms rows for each token.
template <int kTerms>
DEVICE int first_token_of(u32 piece) {
  return piece * 8 * kPieceN8s / kTerms;
}

template <int kTerms>
DEVICE Origin origin_of(u32 piece, int strip, Batch batch) {
  const int token = first_token_of<kTerms>(piece);
  return {strip, 0, batch.first + token, batch.tokens - token};
}

// The store makes one result of kJoined strips. In this general case a warp has one whole strip.
template <int kJoined, int kTerms>
struct WarpStrip {
  using Results = LaneResults<1, kPieceN8s, kTerms>;

  static DEVICE int source_strip(int strip, u32) { return strip; }
  static DEVICE u32 source_lane(int, u32 lane) { return lane; }

  static DEVICE Origin origin(Origin piece, u32 lane) {
    const int token = lane % 4 * 2 / kTerms;
    return {piece.strip, int(lane / 4 * 2), piece.first + token, piece.left - token};
  }

  static DEVICE void add(Results& results, const Piece& sums, u32) {
#pragma unroll
    for (int n8 = 0; n8 < kPieceN8s; ++n8) results.add(0, n8, sums[n8], 1);
  }
};

// Two warps share a gate's strip and an up's, so that each has both sums of 8 channels:
//
//                  lanes 0 to 15            lanes 16 to 31
//     even warp    gate, channels 0 to 7    up, channels 0 to 7
//     odd warp     gate, channels 8 to 15   up, channels 8 to 15
//
// The lower lanes finish the first half of a piece's tokens, and the upper ones the second.
template <int kTerms>
struct WarpStrip<2, kTerms> {
  static constexpr int kN8s = kPieceN8s / 2, kHalf = kLanes / 2;
  using Results = LaneResults<2, kN8s, kTerms>;

  static DEVICE int source_strip(int strip, u32 lane) { return (strip & ~1) + lane / kHalf; }
  static DEVICE u32 source_lane(int strip, u32 lane) { return (strip & 1) * kHalf + lane % kHalf; }

  static DEVICE Origin origin(Origin piece, u32 lane) {
    const int token = (lane / kHalf * 8 * kN8s + lane % 4 * 2) / kTerms;
    return {piece.strip & ~1, int(source_lane(piece.strip, lane) / 4 * 2), piece.first + token,
            piece.left - token};
  }

  // A whole warp calls this.
  static DEVICE void add(Results& results, const Piece& sums, u32 lane) {
    const bool has_gate = lane < kHalf;
#pragma unroll
    for (int n8 = 0; n8 < kN8s; ++n8) {
      SumFragment gate, up;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float early = sums[n8].value[i], late = sums[kN8s + n8].value[i];
        const float other = __shfl_xor_sync(~0u, has_gate ? late : early, kHalf);
        gate.value[i] = has_gate ? early : other, up.value[i] = has_gate ? other : late;
      }
      results.add(0, n8, gate, 1);
      results.add(1, n8, up, 1);
    }
  }
};
