// The sum of shift * sum(x) over a tile's 8 groups, for 8 rows of x, as a small matrix product.
//
// Done group by group, it would cost as much as the scales do. Here a lane decodes the shifts of
// only two groups. The codes' bias is cancelled along with them.
#pragma once
#include "format.cuh"

template <class Format, class Operand>
class ShiftProduct {
 public:
  // Warp. Takes a group's two steps. x is the 16-row operand here, against ones in the group's own
  // column, so that the sums end up as multiply() needs them: groups 2 * quad and 2 * quad + 1 of
  // row `pair`, each in two parts.
  DEVICE void add_x(const TokenFragment* steps, int group, u32 pair) {
    const u32 ones = pair == group ? Operand::kOnes : 0;
    const WeightFragment x{
        {steps[0].word[0], steps[0].word[1], steps[1].word[0], steps[1].word[1]}};
    x_sums = Operand::mma(x, {{ones, ones}}, x_sums);
  }

  // Warp.
  DEVICE SumFragment multiply(const u8* fields, u32 pair, u32 quad) const {
    static_assert(Format::kGroups == 8);
    constexpr float kBias = Format::LaneCodes::template kBias<Operand>;
    typename Format::template Groups<2> groups;
    groups.read(fields, pair, 2 * quad);

    WeightFragment shifts, shifts_rest;
    TokenFragment x, x_rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float shift =
          kBias ? ptx::fma(-kBias, groups.scale[i], groups.shift(i)) : groups.shift(i);
      split(shift, shifts.word[i], shifts_rest.word[i]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      split(ptx::add(x_sums.value[i], x_sums.value[i + 2]), x.word[i], x_rest.word[i]);
    return ptx::mma_tf32(shifts, x,
                         ptx::mma_tf32(shifts, x_rest, ptx::mma_tf32(shifts_rest, x, {})));
  }

 private:
  SumFragment x_sums = {};

  // tf32 has 11 significant bits; two terms keep 22.
  static DEVICE void split(float value, u32& first, u32& rest) {
    first = __float_as_uint(value) & 0xffffe000;
    rest = __float_as_uint(ptx::add(value, -__uint_as_float(first)));
  }
};
