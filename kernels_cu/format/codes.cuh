// Decoders turn a lane's codes of a unit into operands. Codes<kBits> is the decoder for integer
// codes, and the decoders in tables.cuh and fp8.cuh have the same members. In each, (step, i) names
// word i of a step's WeightFragment: two values.
//
//   exact(step, i, half)      one of them
//   floats<Number>(step, i)   both, times float_unit(i), and precise enough for x of that type
//   centred<Operand>(...)     (value - zero) * kCentredUnit<Operand>
//   biased<Operand>(step, i)  kBias<Operand> + value * bias_lift<Operand>(i), which takes no
//                             arithmetic. centres<Operand>() says which of these two a matvec
//                             takes.
#pragma once
#include "common/numbers.cuh"

// Width says where a lane finds its 16 pairs of codes among the `bits` words of a unit.
// cuqmv/_formats/tile_layout.py puts them there.
//
// Pair p is word p % 4 of the WeightFragment of step p / 4. Its two codes lie 16 bits apart, and
// align() brings them down to bits 0 and 16, with other codes' bits still above them. For codes of
// up to four bits, the bits right above an even pair are those of the next pair.
template <int kBits>
struct Width;

template <>
struct Width<2> {
  static DEVICE u32 align(const u32* unit, int p) { return unit[p / 8] >> 2 * (p % 8); }
};

// Each half word holds four codes. The spare top bits of the three words make the last step.
template <>
struct Width<3> {
  static DEVICE u32 align(const u32* unit, int p) {
    if (p < 12) return unit[p / 4] >> 3 * (p % 4);
    const int couple = (p - 12) / 2;
    return choose_bits(0x000f000f, unit[couple] >> 12, unit[2] >> (8 + 2 * couple)) >> 3 * (p % 2);
  }
};

template <>
struct Width<4> {
  static DEVICE u32 align(const u32* unit, int p) { return unit[p / 4] >> 4 * (p % 4); }
};

// Each half word holds three codes. The five spare top bits make the last pair.
template <>
struct Width<5> {
  static DEVICE u32 align(const u32* unit, int p) {
    if (p < 15) return unit[p / 3] >> 5 * (p % 3);
    u32 spare = unit[0] >> 15 & 0x00010001;
#pragma unroll
    for (int i = 1; i < 5; ++i) spare = and_or(unit[i] >> (15 - i), 0x00010001 << i, spare);
    return spare;
  }
};

// Each byte holds one code. The spare top bits of three words make a fourth.
template <>
struct Width<6> {
  static DEVICE u32 align(const u32* unit, int p) {
    if (p < 12) return unit[p / 2] >> 8 * (p % 2);
    const u32* three = unit + (p - 12) / 2 * 3;
    u32 spare = three[0] >> 6 & 0x03030303;
    spare = and_or(three[1] >> 4, 0x0c0c0c0c, spare);
    spare = and_or(three[2] >> 2, 0x30303030, spare);
    return spare >> 8 * (p % 2);
  }
};

template <>
struct Width<8> {
  static DEVICE u32 align(const u32* unit, int p) { return unit[p / 2] >> 8 * (p % 2); }
};

// One lane's codes of a unit. A unit holds the first four words of every lane (two, if a lane has
// fewer than four), and then the remaining words of every lane, so that both loads are wide and
// free of bank conflicts.
template <int kBits>
struct UnitWords {
  static constexpr int kUnitBytes = kLanes * kBits * 4;

  u32 word[kBits];

  DEVICE void read(const u8* tile, u32 lane, int unit) {
    constexpr int kWide = kBits < 4 ? 2 : 4;
    read_words<0, kWide>(tile + unit * kUnitBytes, lane);
    if constexpr (kBits > kWide) read_words<kWide, kBits - kWide>(tile + unit * kUnitBytes, lane);
  }

  template <int kFirst, int kCount>
  DEVICE void read_words(const u8* unit, u32 lane) {
    Words<4 * kCount> loaded;
    loaded.read(unit + 4 * (kFirst * kLanes + kCount * lane));
#pragma unroll
    for (int i = 0; i < kCount; ++i) word[kFirst + i] = loaded.word[i];
  }
};

struct FloatPair {
  float low, high;
};

// The base of decoders whose values are floats. Those have no zero, and come out centred.
struct FloatValues {
  static constexpr int kLargest = 0;  // The values are not integers.

  template <class Operand>
  static DEVICE constexpr bool centres(bool) {
    return true;
  }

  template <class Operand>
  static constexpr int kBias = 0;

  template <class Operand>
  static DEVICE constexpr int bias_lift(int) {
    return 1;
  }

  template <class Operand>
  static DEVICE u32 minus(float, int) {
    return 0;
  }
};

// The base of decoders whose values are bytes, which are exact in every operand type. The decoder's
// lifted<kMagic>(step, i) is kMagic | value * lift(i), in each half.
template <class Decoder>
struct ByteValues {
  static constexpr bool kRounds = false;
  template <class Operand>
  static constexpr float kCentredUnit = Operand::Bytes::kUnit;

  DEVICE float exact(int step, int i, int half) const {
    return u16(bytes<0>(step, i) >> 16 * half) / Decoder::lift(i);
  }

  // A zero-extended byte is a subnormal float16, and widening one is cheaper than converting an
  // integer.
  static DEVICE constexpr float float_unit(int i) { return F16::kUnit * Decoder::lift(i); }

  template <class Number>
  DEVICE FloatPair floats(int step, int i) const {
    const u32 pair = bytes<0>(step, i);
    return {F16::widen(pair), F16::widen(pair >> 16)};
  }

  // `minus` is minus(zero, i).
  template <class Operand>
  DEVICE u32 centred(int step, int i, u32 minus) const {
    const float factor = Operand::Bytes::kFactor / Decoder::lift(i);
    return Operand::fma(bytes<Operand::Bytes::kMagic>(step, i), Operand::constant(factor), minus);
  }

  template <class Operand>
  static DEVICE float float_minus(float zero, int i) {
    return (Operand::Bytes::kBias / Decoder::lift(i) + zero) * -Operand::Bytes::kUnit;
  }

  template <class Operand>
  static DEVICE u32 minus(float zero, int i) {
    const float value = float_minus<Operand>(zero, i);
    return Operand::round(value, value);
  }

 private:
  template <u32 kMagic>
  DEVICE u32 bytes(int step, int i) const {
    return static_cast<const Decoder*>(this)->template lifted<kMagic>(step, i);
  }
};

template <int kBits>
struct Codes : UnitWords<kBits>, ByteValues<Codes<kBits>> {
  static constexpr int kLargest = (1 << kBits) - 1;
  static constexpr u32 kMask = kLargest * 0x00010001;

  // Where two codes fit in a byte, the second channel's code is masked but not shifted down. It is
  // then lift(i) times too large, and its scale makes up for that.
  static DEVICE constexpr int lift(int i) { return kBits <= 4 && i % 2 ? 1 << kBits : 1; }

  template <u32 kMagic>
  DEVICE u32 lifted(int step, int i) const {
    const u32 pair = Width<kBits>::align(this->word, 4 * step + i - (lift(i) > 1));
    return kMagic ? and_or(pair, kMask * lift(i), kMagic) : pair & kMask * lift(i);
  }

  // float16 always centres: its bias would be 1024, and a subnormal code loses as many bits in the
  // mma. Otherwise centring is cheaper than a product that serves only to cancel the bias.
  template <class Operand>
  static DEVICE constexpr bool centres(bool bias_is_costly) {
    return kSame<Operand, F16> || bias_is_costly;
  }

  template <class Operand>
  static constexpr int kBias = kBits <= Operand::kMantissaBits ? Operand::kBias : -Operand::kBias;

  template <class Operand>
  static DEVICE constexpr int bias_lift(int i) {
    return Operand::kMagic && 2 * kBits <= Operand::kMantissaBits ? lift(i) : 1;
  }

  template <class Operand>
  DEVICE u32 biased(int step, int i) const {
    if (bias_lift<Operand>(i) > 1) return lifted<Operand::kMagic>(step, i);
    const u32 pair = Width<kBits>::align(this->word, 4 * step + i);
    if constexpr (kBits <= Operand::kMantissaBits) {
      return and_or(pair, kMask, Operand::kMagic);
    } else {
      // Eight bits overflow bfloat16's mantissa: 128 + the low seven, less 128 or 256.
      static_assert(kBits == 8 && Operand::kMagic == BF16::kMagic,
                    "only 8-bit codes in bfloat16 may be wider than the mantissa");
      const u32 low = and_or(pair, 0x007f007f, BF16::kMagic);
      const u32 top = and_xor(pair, 0x00800080, BF16::kMagic | 0x00800080);
      return BF16::fma(top, BF16::round(-1, -1), low);
    }
  }

  // Each code of a pair picks one of four 16-bit values, which lie in `low` and `high`. Bytes 0 and
  // 2 of a word are brought together, so that one multiplication turns two pairs into selectors.
  DEVICE u32 pick(u32 low, u32 high, int step, int i) const {
    static_assert(kBits == 2, "two words hold four values");
    const u32 codes = __byte_perm(this->word[step / 2], 0, 0x3120) >> 2 * i & 0x03030303;
    return ptx::permute(low, high, (codes * 0x22 + 0x10101010) >> 16 * (step % 2));
  }
};
