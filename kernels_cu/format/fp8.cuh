// The decoder for codes that are E4M3 floats: see codes.cuh for its members.
//
// A code's sign, exponent and mantissa are moved to their places in a 16-bit float, without adding
// to the exponent. The result is too small by a power of two, but exact, since subnormal codes
// become subnormal numbers:
//
//   code       s eeee mmm
//   float16    s 0eeee mmm0000000     2^-8 times the value
//   bfloat16   s 0000eeee mmm0000     2^-120 times the value
//
// The host refuses NaN codes, which would count as 480.
#pragma once
#include "format/codes.cuh"

struct Fp8Codes : UnitWords<8>, FloatValues {
  static constexpr bool kRounds = false;
  template <class Operand>
  static constexpr float kCentredUnit = 0x1p-8f;

  DEVICE float exact(int step, int i, int half) const {
    return F16::widen(placed<F16>(step, i) >> 16 * half) * 0x1p8f;
  }

  static DEVICE constexpr float float_unit(int) { return 0x1p-8f; }

  template <class Number>
  DEVICE FloatPair floats(int step, int i) const {
    const u32 pair = placed<F16>(step, i);
    return {F16::widen(pair), F16::widen(pair >> 16)};
  }

  // A bfloat16 is brought up to the size of the float16, or its products with x would underflow.
  template <class Operand>
  DEVICE u32 centred(int step, int i, u32) const {
    constexpr u32 kMinusZeros = 0x80008000;
    const u32 pair = placed<Operand>(step, i);
    return kSame<Operand, F16> ? pair : BF16::fma(pair, BF16::constant(0x1p112f), kMinusZeros);
  }

  template <class Operand>
  static DEVICE float float_minus(float, int) {
    return 0;
  }

  // As a bfloat16, a byte counts in units of 2^-133, and a placed code in units of 2^-120.
  static DEVICE constexpr int lift(int) { return 1 << 13; }

  template <u32 kMagic>
  DEVICE u32 lifted(int step, int i) const {
    static_assert(kMagic == BF16::Bytes::kMagic, "only bfloat16 takes codes as they are");
    return placed<BF16>(step, i);
  }

 private:
  // A word holds two pairs, as in Width<8>. Each code is first extended by its sign, so that one
  // shift serves all three of its parts.
  template <class Operand>
  DEVICE u32 placed(int step, int i) const {
    constexpr int kShift = Operand::kMantissaBits - 3;
    const u32 extended = ptx::permute(word[2 * step + i / 2], 0, i % 2 ? 0xb391 : 0xa280);
    return extended << kShift & (0x80008000 | 0x007f007f << kShift);
  }
};
