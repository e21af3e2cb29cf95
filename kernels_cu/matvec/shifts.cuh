// Computes the sum of shift * sum(x) over a tile's 8 or 16 groups, as small matrix products. See
// tile.cuh for the formula.
//
// Adding the terms group by group would cost as much as applying the scales does. Here lane i of
// each quad needs only the shifts of unit i.
#pragma once
#include "common/numbers.cuh"

template <int kGroups, class Operand, int kN8s>
class ShiftProduct {
 public:
  static constexpr int kProducts = kGroups / 8;  // Each product takes two groups of every unit.

  float shifts[4 * kProducts];  // The index is 2 * group + which of the lane's two channels.

  // A whole warp calls this. It sums x over an even step and the next. x is the mma's A operand
  // here, and B has ones in each group's own column. The sums thus end up where multiply() needs
  // them: a lane has two groups of unit `quad`, for row `pair` of x, each as two partial sums.
  DEVICE void add_x(int n8, const TokenFragment* steps, int step, u32 pair) {
    static_assert(kGroups == 8 || kGroups == 16, "a unit has two groups for each product");
    const int n = kGroups == 8 ? step / 2 : step / kUnitSteps * 2, next_n = n + kProducts - 1;
    const TokenFragment ones{{pair == n ? Operand::kOnes : 0, pair == next_n ? Operand::kOnes : 0}};
    const WeightFragment x{
        {steps[0].word[0], steps[0].word[1], steps[1].word[0], steps[1].word[1]}};
    SumFragment& sum = x_sums[n8][step / 2 % kProducts];
    sum = Operand::mma(x, ones, sum);
  }

  // A whole warp calls this. kNarrow says that the shifts are exact in tf32.
  template <bool kNarrow = false>
  DEVICE SumFragment multiply(int n8) const {
    SumFragment sum = {};
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const float* parts = x_sums[n8][product].value;
      WeightFragment w, w_rest;
      TokenFragment x, x_rest;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (kNarrow) w.word[i] = __float_as_uint(shifts[4 * product + i]);
        else split(shifts[4 * product + i], w.word[i], w_rest.word[i]);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        split(ptx::add(parts[i], parts[i + 2]), x.word[i], x_rest.word[i]);
      if constexpr (!kNarrow) sum = ptx::mma_tf32(w_rest, x, sum);
      sum = ptx::mma_tf32(w, x, ptx::mma_tf32(w, x_rest, sum));
    }
    return sum;
  }

 private:
  SumFragment x_sums[kN8s][kProducts] = {};

  // tf32 has 11 significant bits; two terms keep 22.
  static DEVICE void split(float value, u32& first, u32& rest) {
    first = __float_as_uint(value) & 0xffffe000;
    rest = __float_as_uint(ptx::fma(__uint_as_float(first), -1, value));
  }
};
