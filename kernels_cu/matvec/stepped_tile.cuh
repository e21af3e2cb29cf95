// A matvec's tile for narrow codes in groups of 16, whose scales are small integers times a step.
//
// Without folds, scaling the sums of 16 groups would cost more than all the rest. But such an
// integer times a code is exact in 16 bits, so it goes into the operand, and the whole tile makes
// one sum, or two with offsets:
//
//   sum(weight * x) = scale's step * sum(integer * (code - pivot) * x)
//                   + offset's step * sum(integer * sum(x))
#pragma once
#include "format/format.cuh"
#include "matvec/rows.cuh"
#include "matvec/shifts.cuh"

template <class Format>
DEVICE constexpr bool suits_stepped_tile() {
  constexpr int kCode = math::max(Format::kPivot, Format::LaneCodes::kLargest - Format::kPivot);
  constexpr int kScale = Format::Scales::kMostSteps;
  if constexpr (Format::kShifted)
    if (!Format::kZeroIsNought || !Format::Offsets::kMostSteps) return false;
  return Format::kGroups == 16 && 0 < kScale && kScale < 64 && kScale * kCode <= 256;
}

template <class WeightFormat, class XRows>
struct SteppedTile {
  using Format = WeightFormat;
  using Rows = XRows;
  using Operand = typename Rows::Number::Operand;
  static constexpr int kN8s = Rows::kN8s;
  static constexpr float kUnit = 1;  // multiply() gives the true sums times this.
  static_assert(Rows::kFolds == 1, "with folds, a lane has few scales anyway");

  // A whole warp calls this.
  DEVICE SteppedTile(u32 lane, Shared) : lane(lane), pair(ptx::keep(lane / 4)), reader(lane) {}

  // A whole warp calls this.
  DEVICE void multiply(SumFragment (&sums)[kN8s], const u8* tile, Shared x) const {
    // Each lane of a quad decodes the groups of one unit, and the other lanes get them by shuffles.
    // A word holds the integer scales of both of a lane's channels.
    typename Format::template Groups<kUnitSteps> groups;
    groups.read(tile + Format::kCodeBytes, pair, lane % 4 * kUnitSteps);
    u32 factors[kUnitSteps];
#pragma unroll
    for (int i = 0; i < kUnitSteps; ++i)
      factors[i] = Operand::round(integer(groups, 2 * i), integer(groups, 2 * i + 1));

    ShiftProduct<Format::kGroups, Operand, kN8s> shifts;
    SumFragment dot[kN8s][kChains] = {};
#pragma unroll
    for (int unit = 0; unit < kTileUnits; ++unit) {
      LaneCodes codes;
      codes.read(tile, lane, unit);
#pragma unroll
      for (int step = 0; step < kUnitSteps; step += 2) {
        WeightFragment w[2];
#pragma unroll
        for (int i = 0; i < 2; ++i)
          w[i] = fragment(codes, step + i, ptx::from_quad(factors[step + i], unit));
#pragma unroll
        for (int n8 = 0; n8 < kN8s; ++n8) {
          TokenFragment steps[2];
          reader.load(steps[0], steps[1], unit * kUnitSteps + step, x + n8 * 8 * Rows::kRowBytes);
#pragma unroll
          for (int i = 0; i < 2; ++i)
            dot[n8][i % kChains] = Operand::mma(w[i], steps[i], dot[n8][i % kChains]);
          if constexpr (Format::kShifted) shifts.add_x(n8, steps, unit * kUnitSteps + step, pair);
        }
      }
    }

    if constexpr (Format::kShifted)
#pragma unroll
      for (int i = 0; i < 2 * kUnitSteps; ++i) shifts.shifts[i] = groups.offset.counts[i];
#pragma unroll
    for (int n8 = 0; n8 < kN8s; ++n8) {
      if constexpr (kChains > 1) add_to(dot[n8][0], dot[n8][1]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[n8].value[i] =
            ptx::mul(dot[n8][0].value[i], groups.scale.step(i / 2, 1 / Products::kUnit));
      if constexpr (Format::kShifted) {
        const SumFragment shifted = shifts.template multiply<true>(n8);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[n8].value[i] =
              ptx::fma(shifted.value[i], groups.offset.step(i / 2, 1), sums[n8].value[i]);
      }
    }
  }

 private:
  using LaneCodes = typename Format::LaneCodes;
  using Products = typename Operand::Products;

  // A chain is the mmas on one accumulator. Each waits for the one before, so two chains overlap.
  static constexpr int kChains = kN8s == 1 ? 2 : 1;

  u32 lane, pair;
  typename Rows::Reader reader;

  template <class Groups>
  static DEVICE float integer(const Groups& groups, int i) {
    return groups.scale.counts[i] * (Products::kFactor / LaneCodes::lift(i));
  }

  static DEVICE WeightFragment fragment(const LaneCodes& codes, int step, u32 factors) {
    constexpr u32 kMinusZeros = 0x80008000;
    constexpr u32 kPivots = Format::kPivot * (LaneCodes::lift(0) | LaneCodes::lift(1) << 16);
    const u32 minus = kPivots ? Operand::fma(factors, kMinusZeros | kPivots, kMinusZeros) : 0;
    WeightFragment w;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto own = [=](u32 both) { return i % 2 ? ptx::twice<1>(both) : ptx::twice<0>(both); };
      w.word[i] = Operand::fma(codes.template lifted<0>(step, i), own(factors),
                               kPivots ? own(minus) : kMinusZeros);
    }
    return w;
  }
};
