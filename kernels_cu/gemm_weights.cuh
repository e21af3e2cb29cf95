// Turns kUnits units of a tile into operands of the GEMM: gain * weight, rounded once.
// For float32 x, a second term holds what that rounding lost.
#pragma once
#include "format.cuh"

template <class Format, class Number, int kUnits>
class Dequantizer {
 public:
  DEVICE void read_groups(const u8* tile, u32 lane, int first_unit) {
    groups.read(tile + Format::kCodeBytes, lane / 4, first_unit * kUnitK / Format::kGroupK);
  }
  DEVICE void read_codes(const u8* tile, u32 lane, int unit) { codes.read(tile, lane, unit); }

  // `step` counts from the first unit.
  DEVICE void convert(WeightFragment (&terms)[Number::kTerms], int step, float gain) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = step * kStepK / Format::kGroupK * 2 + i % 2;
      if constexpr (kInPairs) terms[0].word[i] = in_pairs(step % kUnitSteps, i, at, gain);
      else in_floats(terms, step % kUnitSteps, i, at, gain);
    }
  }

 private:
  using Operand = typename Number::Operand;
  using LaneCodes = typename Format::LaneCodes;

  // Pairs take fewer instructions for each weight, and more for each group.
  static constexpr bool kInPairs =
      Format::kScaledIntegers && Format::kGroupK > 16 && Number::kTerms == 1;

  LaneCodes codes;
  typename Format::template Groups<ceil_div(kUnits* kUnitK, Format::kGroupK)> groups;

  // code - zero is exact in 16 bits. A scale that is not takes two terms, of which the second is
  // too small for the rounding of its product to count.
  DEVICE u32 in_pairs(int step, int i, int at, float gain) const {
    using Normal = typename Operand::Normal;
    const float zero = LaneCodes::template kBias<Normal> + groups.zero[at];
    const u32 integers = Operand::fma(codes.template biased<Normal>(step, i), Operand::kOnes,
                                      Operand::round(-zero, -zero));
    const float scale = groups.scale.times(at, gain);
    const u32 first = Operand::round(scale, scale);
    if constexpr (Format::template kScalesAre<Operand>)
      return Operand::fma(integers, first, kMinusZeros);
    const float rest = ptx::add(scale, -Operand::widen(first));
    return Operand::fma(integers, first,
                        Operand::fma(integers, Operand::round(rest, rest), kMinusZeros));
  }

  // Adding this changes nothing, so the compiler makes a plain multiplication.
  static constexpr u32 kMinusZeros = 0x80008000;

  // A bare code is a subnormal float16, and widening one is cheaper than converting an integer.
  DEVICE void in_floats(WeightFragment (&terms)[Number::kTerms], int step, int i, int at,
                        float gain) const {
    const float scale = groups.scale.times(at, gain / F16::kUnit);
    float shift = groups.offset.times(at, gain);
    if constexpr (!Format::kZeroIsNought)
      shift = ptx::fma(scale, groups.zero.times(at, -F16::kUnit), shift);
    const u32 pair = codes.template biased<F16>(step, i);
    const float low = ptx::fma(F16::widen(pair), scale, shift);
    const float high = ptx::fma(F16::widen(pair >> 16), scale, shift);
    const u32 rounded = terms[0].word[i] = Operand::round(low, high);
    if constexpr (Number::kTerms == 2)
      terms[1].word[i] =
          Operand::round(low - Operand::widen(rounded), high - Operand::widen(rounded >> 16));
  }
};
