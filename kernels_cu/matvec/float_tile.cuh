// One warp's product of one tile of 16-bit floats with up to 16 rows of x. It has the interface of
// MatvecTile.
#pragma once
#include "format/format.cuh"
#include "matvec/rows.cuh"

template <class WeightFormat, class XRows>
class FloatTile {
 public:
  using Format = WeightFormat;
  using Rows = XRows;
  static constexpr float kUnit = 1;
  static_assert(Rows::kFolds == 1, "there are no groups to keep apart");

  // A whole warp calls this.
  DEVICE FloatTile(u32 lane, Shared) : lane(lane), reader(lane) {}

  // A whole warp calls this. Even and odd steps have separate accumulators, since an mma must wait
  // for the previous one on the same accumulator.
  DEVICE void multiply(SumFragment (&sums)[Rows::kN8s], const u8* tile, Shared x) const {
    SumFragment odd_sums[Rows::kN8s] = {};
#pragma unroll
    for (SumFragment& sum : sums) sum = {};
#pragma unroll
    for (int step = 0; step < kTileK / kStepK; step += 2) {
      const WeightFragment even = Format::read(tile, lane, step);
      const WeightFragment odd = Format::read(tile, lane, step + 1);
#pragma unroll
      for (int n8 = 0; n8 < Rows::kN8s; ++n8) {
        TokenFragment tokens[2];
        reader.load(tokens[0], tokens[1], step, x + n8 * 8 * Rows::kRowBytes);
        sums[n8] = mma(even, tokens[0], sums[n8]);
        odd_sums[n8] = mma(odd, tokens[1], odd_sums[n8]);
      }
    }
#pragma unroll
    for (int n8 = 0; n8 < Rows::kN8s; ++n8) add_to(sums[n8], odd_sums[n8]);
  }

 private:
  using Operand = typename Rows::Number::Operand;
  using Weight = typename Format::Weight;

  u32 lane;
  typename Rows::Reader reader;

  // Neither 16-bit type holds the other, but tf32 holds both exactly.
  static DEVICE SumFragment mma(WeightFragment w, TokenFragment x, SumFragment sums) {
    if constexpr (kSame<Weight, Operand>) return Operand::mma(w, x, sums);
#pragma unroll
    for (int shift = 0; shift < 32; shift += 16) {
      WeightFragment wide_w;
      TokenFragment wide_x;
#pragma unroll
      for (int i = 0; i < 4; ++i) wide_w.word[i] = F32::round(Weight::widen(w.word[i] >> shift));
#pragma unroll
      for (int i = 0; i < 2; ++i) wide_x.word[i] = F32::round(Operand::widen(x.word[i] >> shift));
      sums = ptx::mma_tf32(wide_w, wide_x, sums);
    }
    return sums;
  }
};
