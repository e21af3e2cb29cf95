// One warp's attention for 16 queries and one slice of the values' columns, with an online softmax
// over tiles of the cache.
//
// Lane 4 * pair + quad holds queries `pair` and `pair + 8`. A tile that a query cannot see leaves
// its bits as they are, so they do not depend on the other queries.
#pragma once
#include "attention/sequence.cuh"

constexpr float kNoPeak = -1e30f;  // Finite, so that the difference of two is 0.

template <class V>
struct OnlineSoftmax {
  using Tile = typename V::Tile;
  static constexpr int kColumns = V::kSliceColumns, kValuePieces = kColumns / 16;

  SumFragment sums[kColumns / 8] = {};  // Value i: query i / 2, column 8 * n8 + 2 * quad + i % 2.
  float peaks[2] = {kNoPeak, kNoPeak}, totals[2] = {};

  // The queries are those from `first` on, and lie at `queries`. The last one may repeat.
  DEVICE OnlineSoftmax(const Attention& a, const Sequence<V>& sequence, int first,
                       const u8* queries, int slice)
      : queries(queries + 16 * lane()),
        window(a.window),
        end(sequence.start + sequence.tokens),
        first_piece(slice * kValuePieces) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      positions[i] =
          sequence.position(math::min(first + lane() / 4 + 8 * i, sequence.queries() - 1));
  }

  // A whole warp calls this. With kMasked, the tiles may hold anything where a query must not look.
  template <int kTiles, bool kMasked>
  DEVICE void add(const u8* tiles, int first_key) {
    const u8* lanes = tiles + 16 * lane();
    const int key = first_key + lane() % 4 * 2;
    SumFragment scores[2 * kTiles] = {};
    score(scores, lanes);
    if constexpr (kMasked)
#pragma unroll
      for (int i = 0; i < 8 * kTiles; ++i)
        if (u32(positions[i / 2 % 2] - (key + i / 4 * 8 + i % 2)) >= window)
          scores[i / 4].value[i % 4] = 2 * kNoPeak;
    raise_peaks(scores);

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      WeightFragment weights;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = scores[2 * tile + i / 2].value + i % 2 * 2;
        const float low = exp2f(pair[0] - peaks[i % 2]), high = exp2f(pair[1] - peaks[i % 2]);
        totals[i % 2] = ptx::add(totals[i % 2], ptx::add(low, high));
        weights.word[i] = BF16::round(low, high);
      }
      // A weight of 0 would not hide a NaN that an earlier text has left past the end.
      const int left = kMasked ? end - key - tile * kTileKeys : kTileKeys;
      const u32 masks[2] = {halves(left), halves(left - 8)};
#pragma unroll
      for (int piece = 0; piece < kValuePieces; ++piece) {
        const Words<16> v = Tile::values(lanes + tile * Tile::kTileBytes, first_piece + piece);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          sums[2 * piece + i] =
              BF16::mma(weights, {{v.word[2 * i] & masks[0], v.word[2 * i + 1] & masks[1]}},
                        sums[2 * piece + i]);
      }
    }
  }

  // A whole warp calls this. Until now, each lane's totals were of its own keys.
  DEVICE void finish() {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      totals[i / 2] = ptx::add(totals[i / 2], __shfl_xor_sync(~0u, totals[i / 2], 1 + i % 2));
  }

 private:
  const u8* queries;
  u32 window;
  int end, first_piece, positions[2];

  static DEVICE int lane() { return threadIdx.x % kLanes; }
  static DEVICE u32 halves(int count) { return count > 1 ? ~0u : count > 0 ? 0xffff : 0; }

  template <int kN8s>
  DEVICE void score(SumFragment (&scores)[kN8s], const u8* lanes) const {
    // Before sm_90, the unrolled loop would spill with this many scores.
#pragma unroll(kN8s > 4 && CUQMV_ARCH < 900 ? 1 : 4)
    for (int piece = 0; piece < Tile::kKeyPieces; ++piece) {
      const WeightFragment q[2] = {Tile::queries(queries, 2 * piece),
                                   Tile::queries(queries, 2 * piece + 1)};
#pragma unroll
      for (int n8 = 0; n8 < kN8s; ++n8) {
        const Words<16> k = Tile::keys(lanes + n8 / 2 * Tile::kTileBytes, n8 % 2, piece);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          scores[n8] = F16::mma(q[i], {{k.word[2 * i], k.word[2 * i + 1]}}, scores[n8]);
      }
    }
  }

  template <int kN8s>
  DEVICE void raise_peaks(const SumFragment (&scores)[kN8s]) {
    float fades[2];
    bool keeps_sums = true;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float peak = peaks[i];
#pragma unroll
      for (int j = 0; j < 2 * kN8s; ++j) peak = fmaxf(peak, scores[j / 2].value[2 * i + j % 2]);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      keeps_sums &= peaks[i] == peak || peaks[i] == kNoPeak;  // With no peak, the sums are zeros.
      fades[i] = exp2f(peaks[i] - peak), peaks[i] = peak;
      totals[i] = ptx::mul(totals[i], fades[i]);
    }
    if (__all_sync(~0u, keeps_sums)) return;  // The peaks soon stop rising.
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      sums[i / 4].value[i % 4] = ptx::mul(sums[i / 4].value[i % 4], fades[i / 2 % 2]);
  }
};
