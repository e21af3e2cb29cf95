// Turns a tile into operands of the GEMM: gain * weight, rounded once.
// For float32 x, a second term holds what that rounding lost.
//
// wgmma takes about half of the register file's bandwidth, so every instruction here counts. The
// four lanes of a quad hold the same channels, so each decodes the groups of only one unit.
#pragma once
#include "format/format.cuh"

// Rounds two floats into word i of each term.
template <class Number>
DEVICE void round_to_terms(WeightFragment (&terms)[Number::kTerms], int i, float low, float high) {
  using Operand = typename Number::Operand;
  const u32 rounded = terms[0].word[i] = Operand::round(low, high);
  if constexpr (Number::kTerms == 2)
    terms[1].word[i] =
        Operand::round(low - Operand::widen(rounded), high - Operand::widen(rounded >> 16));
}

// The base of converters that leave no factor out of the weights. See factored.cuh for one that
// does.
struct WholeWeights {
  static constexpr int kSpanUnits = 0;
  static DEVICE constexpr bool starts_span(u32) { return false; }

  template <class Sums>
  DEVICE void start_span(Sums&, int) {}
  template <class Sums>
  DEVICE void finish(Sums&) {}
};

// With kInPairs, a Dequantizer computes on pairs of 16-bit values, and otherwise in float32. In
// float32, the four possible weights of a group of 2-bit codes are computed once, and each code
// picks one.
template <class WeightFormat, class XNumber, bool kInPairs>
class Dequantizer : public WholeWeights {
 public:
  using Format = WeightFormat;
  using Number = XNumber;
  static_assert(!kInPairs || (Format::kScaledIntegers && Number::kTerms == 1),
                "in 16 bits, only a scale times an integer is rounded just once");

  DEVICE void read_groups(const u8* tile, u32 lane, float gain) {
    Groups groups;
    groups.read(tile + Format::kCodeBytes, lane / 4, lane % 4 * kUnitK / Format::kGroupK);
#pragma unroll
    for (int at = 0; at < 2 * kUnitGroups; ++at)
      if constexpr (kInPairs) decoded[at] = for_pairs(groups, at, gain);
      else if constexpr (kPicks) decoded[at] = for_picking(groups, at, gain);
      else decoded[at] = for_floats(groups, at, gain, LaneCodes::float_unit(at));
  }

  DEVICE void read_codes(const u8* tile, u32 lane, int unit) { codes.read(tile, lane, unit); }

  // A whole warp calls this. Steps come in order, and count from this unit or from the start of the
  // tile.
  DEVICE void convert(WeightFragment (&terms)[Number::kTerms], int unit, int step) {
    if (step * kStepK % Format::kGroupK == 0)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Group& own = decoded[step % kUnitSteps * kStepK / Format::kGroupK * 2 + half];
        current[half] = {ptx::from_quad(own.scale, unit),
                         kSharesShift ? ptx::from_quad(own.shift, unit) : own.shift};
      }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if constexpr (kInPairs) terms[0].word[i] = in_pairs(step % kUnitSteps, i);
      else if constexpr (kPicks)
        terms[0].word[i] =
            codes.pick(current[i % 2].scale, current[i % 2].shift, step % kUnitSteps, i);
      else in_floats(terms, step % kUnitSteps, i);
  }

 private:
  using Operand = typename Number::Operand;
  using LaneCodes = typename Format::LaneCodes;

  static constexpr int kUnitGroups = ceil_div(kUnitK, Format::kGroupK);
  using Groups = typename Format::template Groups<kUnitGroups>;

  static constexpr bool kPicks = LaneCodes::kLargest == 3 && Number::kTerms == 1;
  static constexpr bool kSharesShift = (!kInPairs && !LaneCodes::kRounds) || Format::kShifted;

  // The members are the bits of floats, or pairs of 16-bit values.
  struct Group {
    u32 scale, shift;
  };

  LaneCodes codes;
  Group decoded[2 * kUnitGroups], current[2];

  // code - zero is exact in 16 bits. A scale that 16 bits cannot hold is split into two terms. The
  // second is so small that rounding its product does no harm.
  static DEVICE Group for_pairs(const Groups& groups, int at, float gain) {
    const float scale = groups.scale.times(at, gain / LaneCodes::template kCentredUnit<Operand>);
    const float rest = ptx::fma(Operand::widen(Operand::round(scale)), -1, scale);
    return {Operand::round(scale, rest), LaneCodes::template minus<Operand>(groups.zero[at], at)};
  }

  DEVICE u32 in_pairs(int step, int i) const {
    // The compiler turns an fma with -0 into a multiplication.
    constexpr u32 kMinusZeros = 0x80008000;
    const auto [scale, shift] = current[i % 2];
    const u32 integers = codes.template centred<Operand>(step, i, shift);
    const u32 rest = Format::Scales::template kFits<Operand>
                         ? kMinusZeros
                         : Operand::fma(integers, ptx::twice<1>(scale), kMinusZeros);
    return Operand::fma(integers, ptx::twice<0>(scale), rest);
  }

  // Gives the scale and the shift for values that the decoder has multiplied by `unit`.
  static DEVICE Group for_floats(const Groups& groups, int at, float gain, float unit) {
    const float scale = groups.scale.times(at, gain / unit);
    float shift = groups.offset.times(at, gain);
    if constexpr (!Format::kZeroIsNought)
      shift = ptx::fma(scale, groups.zero.times(at, -unit), shift);
    return {__float_as_uint(scale), __float_as_uint(shift)};
  }

  static DEVICE Group for_picking(const Groups& groups, int at, float gain) {
    const Group floats = for_floats(groups, at, gain, 1);
    const auto weight = [=](float code) {
      return ptx::fma(F32::widen(floats.scale), code, F32::widen(floats.shift));
    };
    return {Operand::round(weight(0), weight(1)), Operand::round(weight(2), weight(3))};
  }

  DEVICE void in_floats(WeightFragment (&terms)[Number::kTerms], int step, int i) const {
    const float scale = F32::widen(current[i % 2].scale), shift = F32::widen(current[i % 2].shift);
    const auto [low, high] = codes.template floats<Number>(step, i);
    round_to_terms<Number>(terms, i, ptx::fma(low, scale, shift), ptx::fma(high, scale, shift));
  }
};

// This is the Dequantizer of a FloatFormat. The gain is 1 where the weights have the operands'
// type.
template <class WeightFormat, class XNumber>
class FloatConverter : public WholeWeights {
 public:
  using Format = WeightFormat;
  using Number = XNumber;

  DEVICE void read_groups(const u8*, u32, float gain) { factor = gain; }
  DEVICE void read_codes(const u8* tile, u32 lane, int) { own = tile + 16 * lane; }

  DEVICE void convert(WeightFragment (&terms)[Number::kTerms], int unit, int step) const {
    terms[0] = Format::read(own, 0, unit * kUnitSteps + step % kUnitSteps);
    if constexpr (!kSame<Weight, Number>)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 pair = terms[0].word[i];
        round_to_terms<Number>(terms, i, ptx::mul(Weight::widen(pair), factor),
                               ptx::mul(Weight::widen(pair >> 16), factor));
      }
  }

 private:
  using Weight = typename Format::Weight;

  const u8* own;
  float factor;
};
