// The matvec's rows of x: how many there are, and where they lie in a stage and in an mma.
//
// An mma multiplies 8 rows of x, n = 0 to 7. With fewer rows than that, the spare values of n can
// serve other ranges of the tile's k, called folds: fold f of row r takes n = f * kWidth + r, and
// is fed zeros outside its fold. One accumulator then keeps several groups apart, and a lane
// decodes only the scales of its own folds. For two rows:
//
//   n         0     1     2       3       4        5        6        7
//   row       0     1     0       1       0        1        0        1
//   k         0..63       64..127         128..191          192..255
//
// With kInvariant, the sums have the same bits for 2, 4 and 8 folds, so that a single row need not
// take the slower folds of four. Each pair of groups is then summed by itself, those sums meet in a
// balanced tree for each half of a tile, and the two halves stay apart until the end.
#pragma once
#include "common/numbers.cuh"

template <class XNumber, int kFewest, int kMost, int kFoldCount, bool kInvariantFolds = false>
struct MatvecRows {
  using Number = XNumber;
  static constexpr int kFewestTokens = kFewest, kTokens = kMost, kFolds = kFoldCount;
  static constexpr int kRows = kTokens * Number::kTerms, kN8s = ceil_div(kRows, 8);
  static constexpr int kWidth = 8 / kFolds, kFoldK = kTileK / kFolds;
  static constexpr bool kInvariant = kInvariantFolds && kFolds > 1;
  static_assert(kFolds == 1 || kRows <= kWidth, "each fold needs room for all rows");

  // A stage of x holds 256 k of each row. The 16-byte pieces of each 128 bytes are swizzled, so
  // that the 8 rows of an n8 lie in different banks. Padding instead would split up the copies.
  static constexpr int kRowBytes = 2 * kTileK;

  // Stages are contiguous, so a k of 256 or more gives an offset into a later stage.
  static DEVICE u32 offset_in_stage(u32 row, u32 k) {
    const u32 fold = k / kFoldK % kFolds, first_n = kFolds == 8 ? fold / 2 : fold * kWidth;
    const u32 in_first_row = (2 * k + k / kTileK * (kRows - 1) * kRowBytes) ^ (16 * first_n);
    return (in_first_row ^ (16 * (row % 8))) + row * kRowBytes;
  }

  // A whole warp calls this. The first fold gets the sums of all folds.
  static DEVICE SumFragment add_folds(SumFragment sum) {
#pragma unroll
    for (int i = 0; i < 4; i += kWidth == 1 ? 2 : 1) {
      float& value = sum.value[i];
      if constexpr (kWidth == 1 && !kInvariant) value = ptx::add(value, sum.value[i + 1]);
#pragma unroll
      for (int distance = kInvariant ? 2 : math::max(kWidth / 2, 1); distance < 4; distance *= 2)
        value = ptx::add(value, __shfl_xor_sync(~0u, value, distance));
    }
    return sum;
  }

  // A Reader holds the addresses in a stage that a lane gives to ldmatrix.
  class Reader {
   public:
    // A whole warp calls this.
    DEVICE explicit Reader(u32 lane) {
      const u32 fold = lane % 8 / kWidth, row = math::min<u32>(lane % kWidth, kRows - 1);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        line[i] = ptx::keep(offset_in_stage(row, fold * kFoldK + i * 2 * kStepK + lane / 8 * 8));
    }

    // A whole warp calls this. One load brings two consecutive steps of each fold, starting at an
    // even one.
    DEVICE void load(TokenFragment& even, TokenFragment& odd, int step, Shared stage) const {
      ptx::load_matrices(even, odd, stage + line[step / 2 % 2] + step / 4 * 128);
    }

   private:
    u32 line[2];  // Where in a stage this lane points for the first two loads.
  };
};
