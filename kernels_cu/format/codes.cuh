// Code widths: where a lane finds its 16 pairs of codes among the `bits` words of a unit.
// cuqmv/_formats/tile_layout.py puts them there.
//
// Pair p is word p % 4 of the WeightFragment of step p / 4. Its two codes lie 16 bits apart, and
// align() brings them down to bits 0 and 16, with other codes' bits still above them.
#pragma once
#include "common/numbers.cuh"

template <int kBits>
struct Width;

template <>
struct Width<4> {
  static DEVICE u32 align(const u32* unit, int p) { return unit[p / 4] >> 4 * (p % 4); }
};

// Three codes to a half word. The five spare top bits make the last pair.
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

// One code to a byte. The spare top bits of three words make a fourth.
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

// One lane's codes of a unit. The first four words of every lane come first, and then the rest,
// so that both loads are wide and free of bank conflicts.
template <int kBits>
struct Codes {
  static constexpr int kUnitBytes = kLanes * kBits * 4;
  static constexpr u32 kMask = ((1 << kBits) - 1) * 0x00010001;

  // biased<Operand>() holds (kBias<Operand> + code) * Operand::kUnit, exactly.
  template <class Operand>
  static constexpr int kBias = kBits <= Operand::kMantissaBits ? Operand::kBias : -Operand::kBias;

  u32 word[kBits];

  DEVICE void read(const u8* tile, u32 lane, int unit) {
    read_words<0, 4>(tile + unit * kUnitBytes, lane);
    if constexpr (kBits > 4) read_words<4, kBits - 4>(tile + unit * kUnitBytes, lane);
  }

  template <int kFirst, int kCount>
  DEVICE void read_words(const u8* unit, u32 lane) {
    Words<4 * kCount> loaded;
    loaded.read(unit + 4 * (kFirst * kLanes + kCount * lane));
#pragma unroll
    for (int i = 0; i < kCount; ++i) word[kFirst + i] = loaded.word[i];
  }

  // Word i of a step's fragment.
  template <class Operand>
  DEVICE u32 biased(int step, int i) const {
    const u32 pair = Width<kBits>::align(word, 4 * step + i);
    if constexpr (kBits <= Operand::kMantissaBits) {
      return Operand::kMagic ? and_or(pair, kMask, Operand::kMagic) : pair & kMask;
    } else {
      // Eight bits overflow bfloat16's mantissa: 128 + the low seven, less 128 or 256.
      static_assert(kBits == 8 && Operand::kMagic == BF16::kMagic,
                    "only 8-bit codes in bfloat16 may be wider than the mantissa");
      const u32 low = and_or(pair, 0x007f007f, BF16::kMagic);
      const u32 top = and_xor(pair, 0x00800080, BF16::kMagic | 0x00800080);
      return BF16::fma(top, BF16::round(-1, -1), low);
    }
  }

  // Two nibbles share a byte, so the second channel's codes need no shift if they may stay 16 times
  // too large. The word is then magic | code * lift(i).
  static DEVICE constexpr int lift(int i) { return kBits == 4 && i % 2 ? 16 : 1; }

  template <u32 kMagic>
  DEVICE u32 lifted(int step, int i) const {
    const u32 pair = Width<kBits>::align(word, 4 * step + i - (lift(i) > 1));
    return kMagic ? and_or(pair, kMask * lift(i), kMagic) : pair & kMask * lift(i);
  }

  // (code - zero) * Operand::Bytes::kUnit, exactly, where `minus` is minus(zero, i).
  template <class Operand>
  DEVICE u32 centred(int step, int i, u32 minus) const {
    const float factor = Operand::Bytes::kFactor / lift(i);
    return Operand::fma(lifted<Operand::Bytes::kMagic>(step, i), Operand::round(factor, factor),
                        minus);
  }

  template <class Operand>
  static DEVICE u32 minus(float zero, int i) {
    const float value = (Operand::Bytes::kBias / lift(i) + zero) * -Operand::Bytes::kUnit;
    return Operand::round(value, value);
  }
};
