// Turns a tile into operands in fewer instructions, by leaving a factor out of the weights:
//
//     scale = factor * short scale
//
// The short scale is exact in 16 bits. It is a power of two, times the group's integer where scales
// have two levels. The factor is constant over a range of k, called a span: a tile if there are two
// levels, and otherwise a group. Sums are kept in units of that factor, so they are rescaled once
// for each span.
//
// Most of an offset is folded into the zero: as much as keeps code - zero exact in 16 bits. The
// rest is so small that rounding it costs nothing:
//
//     weight / factor = short scale * (code - zero) + rest
#pragma once
#include "format/format.cuh"

template <class WeightFormat, class XNumber>
class FactoredDequantizer {
 public:
  using Format = WeightFormat;
  using Number = XNumber;
  static constexpr bool kIsStepped = Format::Scales::kMostSteps > 0;
  static constexpr int kSpanUnits = (kIsStepped ? kTileK : Format::kGroupK) / kUnitK;
  static_assert(kSpanUnits >= 2, "short spans would cost more than they save");
  static_assert(Number::kTerms == 1, "a second term needs the whole weight");

  // As in Dequantizer, each lane of a quad decodes the groups of one unit.
  DEVICE void read_groups(const u8* tile, u32 lane, float gain) {
    Groups groups;
    groups.read(tile + Format::kCodeBytes, lane / 4, lane % 4 * kUnitK / Format::kGroupK);
    const float left[2] = {factor_out(groups, 0, gain), factor_out(groups, 1, gain)};
#pragma unroll
    for (int i = 0; i < kUnitGroups; ++i) {
      const Channel low = decode(groups, 2 * i, left[0], gain);
      const Channel high = decode(groups, 2 * i + 1, left[1], gain);
      decoded[i] = {{low.scale_and_shift, high.scale_and_shift},
                    Operand::round(low.minus, high.minus)};
    }
  }

  DEVICE void read_codes(const u8* tile, u32 lane, int unit) { codes.read(tile, lane, unit); }

  static DEVICE constexpr bool starts_span(u32 unit) { return unit % kSpanUnits == 0; }

  // A whole warp calls this. It rescales the sums to the factor of the span that starts at `unit`.
  template <class Sums>
  DEVICE void start_span(Sums& sums, int unit) {
    if constexpr (kSpanUnits == kTileUnits) rescale(sums, factors[0], factors[1]);
    else rescale(sums, float_from_quad(factors[0], unit), float_from_quad(factors[1], unit));
  }

  template <class Sums>
  DEVICE void finish(Sums& sums) {
    rescale(sums, kFills, kFills);
  }

  // A whole warp calls this. Steps come in order, and count from this unit or from the start of the
  // tile.
  DEVICE void convert(WeightFragment (&terms)[1], int unit, int step) {
    if (step * kStepK % Format::kGroupK == 0) {
      const Group& own = decoded[step % kUnitSteps * kStepK / Format::kGroupK];
      current = {{ptx::from_quad(own.scale_and_shift[0], unit),
                  ptx::from_quad(own.scale_and_shift[1], unit)},
                 Format::kShifted && !kAtOnce ? ptx::from_quad(own.minus, unit) : own.minus};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 values = codes.template lifted<Bytes::kMagic>(step % kUnitSteps, i);
      if constexpr (!kAtOnce)
        values = Operand::fma(values, Operand::constant(kCodeFill * lowering(i)),
                              i % 2 ? ptx::twice<1>(current.minus) : ptx::twice<0>(current.minus));
      const u32 both = current.scale_and_shift[i % 2];
      terms[0].word[i] = Operand::fma(values, ptx::twice<0>(both), ptx::twice<1>(both));
    }
  }

 private:
  using Operand = typename Number::Operand;
  using Bytes = typename Operand::Bytes;
  using LaneCodes = typename Format::LaneCodes;

  static constexpr int kUnitGroups = ceil_div(kUnitK, Format::kGroupK);
  using Groups = typename Format::template Groups<kUnitGroups>;

  static constexpr u32 kExponent = 0x7f800000;
  static constexpr float kUnit = Bytes::kUnit;
  static constexpr bool kHasOffset = !Format::Offsets::kFixed;
  static_assert(!kHasOffset || (kSame<Operand, BF16> && Format::kZeroIsNought &&
                                LaneCodes::kLargest < 32 && Format::Scales::kMostSteps < 64),
                "the fills and the zero's fraction need spare bits");

  // A code times a 6-bit integer is exact, so rounding would only drop the offset's rest. That
  // error would be the same for a whole group, and would add up wherever x has a nonzero mean.
  // Multiplying the code and the scale by these constants fills their spare bits, so that the
  // rounding varies from weight to weight. finish() undoes both.
  static constexpr float kCodeFill = kHasOffset ? 7 / 8.f : 1,
                         kScaleFill = kHasOffset ? 3 / 4.f : 1, kFills = kCodeFill * kScaleFill;

  // One fma makes a weight, if a byte can serve as an operand without a magic number, and zero *
  // short scale is exact too.
  static constexpr bool kAtOnce =
      !Bytes::kMagic && !kHasOffset &&
      (!kIsStepped || (!Format::kShifted && (Format::kPivot & (Format::kPivot - 1)) == 0));

  // `minus` is what centres a code: see ByteValues.
  struct Channel {
    u32 scale_and_shift;
    float minus;
  };

  struct Group {
    u32 scale_and_shift[2], minus;  // `minus` holds both channels, one in each half.
  };

  LaneCodes codes;
  Group decoded[kUnitGroups], current;
  float factors[2], factors_of_sums[2] = {1, 1};

  // This factor turns the bytes of word i into codes times kUnit.
  static DEVICE constexpr float lowering(int i) { return Bytes::kFactor / LaneCodes::lift(i); }

  // Splits a channel's step or scale into a factor, which it stores and which is never 0, and the
  // remaining multiplier, which it returns.
  DEVICE float factor_out(const Groups& groups, int half, float gain) {
    float whole;
    if constexpr (kIsStepped) whole = groups.scale.step(half, gain / kUnit);
    else whole = groups.scale.times(half, gain / kUnit);
    float power = __uint_as_float(__float_as_uint(whole) & kExponent);
    if constexpr (kAtOnce) {
      power = fminf(power, kIsStepped ? 0x1p-7f : 1);  // This keeps a scale times kFactor finite.
      factors[half] = power ? whole * reciprocal_of_power(power) : 1;
    } else {
      factors[half] = __uint_as_float(and_or(__float_as_uint(whole), ~kExponent, F32::round(1)));
    }
    return power * kScaleFill;
  }

  DEVICE Channel decode(const Groups& groups, int at, float left, float gain) const {
    float scale = left;
    if constexpr (kIsStepped) scale = groups.scale.counts.times(at, left);
    if constexpr (kHasOffset)
      return with_offset(scale,
                         groups.offset.times(at, gain * kFills * __fdividef(1, factors[at % 2])));
    const float minus = LaneCodes::template float_minus<Operand>(groups.zero[at], at);
    if constexpr (kAtOnce) return {Operand::round(scale * lowering(at), ptx::mul(scale, minus))};
    else return {Operand::round(scale), minus};
  }

  // The zero is rounded to a multiple of 1/8 within ±32, which is exact in bfloat16. If the scale
  // is 0, any zero will do, and the clamp turns the quotient's NaN into one of its limits.
  static DEVICE Channel with_offset(float scale, float offset) {
    static_assert(!kHasOffset || 64 * kUnit == 1, "saturating clamps to a range of 1");
    constexpr float kRounding = 0x1.8p23f * kUnit / 8;
    const float clamped = ptx::fma_saturating(offset, __fdividef(1, scale), 0.5f);
    const float minus = ptx::add(clamped, kRounding) - (kRounding + 0.5f);
    return {Operand::round(scale, fmaf(-scale, minus, offset)), minus};
  }

  template <int kN8s>
  DEVICE void rescale(SumFragment (&sums)[kN8s], float low, float high) {
    const float ratios[2] = {factors_of_sums[0] * __fdividef(1, low),
                             factors_of_sums[1] * __fdividef(1, high)};
    factors_of_sums[0] = low, factors_of_sums[1] = high;
#pragma unroll
    for (int i = 0; i < 4 * kN8s; ++i)
      sums[i / 4].value[i % 4] = ptx::mul(sums[i / 4].value[i % 4], ratios[i % 4 / 2]);
  }
};
