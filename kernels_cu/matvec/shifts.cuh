// For 8 groups to a tile: the sum of shift * sum(x) over them, as a small matrix product.
//
// Done group by group, it would cost as much as the scales do. Here a lane decodes only two groups,
// and lends their scales to the other lanes of its channels. The codes' bias is cancelled along
// with the shifts.
#pragma once
#include "format/format.cuh"

template <class Format, class Operand, int kN8s>
class ShiftProduct {
 public:
  DEVICE void read(const u8* fields, u32 pair, u32 quad) {
    static_assert(Format::kGroups == 8, "each lane of a quad decodes two groups");
    constexpr float kBias = Format::LaneCodes::template kBias<Operand>;
    typename Format::template Groups<2> groups;
    groups.read(fields, pair, 2 * quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = groups.scale[i];
      shifts[i] = kBias ? ptx::fma(-kBias, scales[i], groups.shift(i)) : groups.shift(i);
    }
  }

  // Warp.
  DEVICE float scale(int group, int half) const {
    return F32::widen(ptx::from_quad(__float_as_uint(scales[group % 2 * 2 + half]), group / 2));
  }

  // Warp. Takes a group's two steps. x is the 16-row operand here, against ones at the group's own
  // n, so that the sums end up as multiply() needs them: groups 2 * quad and 2 * quad + 1 of
  // row `pair`, each in two parts.
  DEVICE void add_x(int n8, const TokenFragment* steps, int group, u32 pair) {
    const u32 ones = pair == group ? Operand::kOnes : 0;
    const WeightFragment x{
        {steps[0].word[0], steps[0].word[1], steps[1].word[0], steps[1].word[1]}};
    x_sums[n8] = Operand::mma(x, {{ones, ones}}, x_sums[n8]);
  }

  // Warp.
  DEVICE SumFragment multiply(int n8) const {
    WeightFragment w, w_rest;
    TokenFragment x, x_rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) split(shifts[i], w.word[i], w_rest.word[i]);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      split(ptx::add(x_sums[n8].value[i], x_sums[n8].value[i + 2]), x.word[i], x_rest.word[i]);
    return ptx::mma_tf32(w, x, ptx::mma_tf32(w, x_rest, ptx::mma_tf32(w_rest, x, {})));
  }

 private:
  float scales[4], shifts[4];
  SumFragment x_sums[kN8s] = {};

  // tf32 has 11 significant bits; two terms keep 22.
  static DEVICE void split(float value, u32& first, u32& rest) {
    first = __float_as_uint(value) & 0xffffe000;
    rest = __float_as_uint(ptx::fma(__uint_as_float(first), -1, value));
  }
};
