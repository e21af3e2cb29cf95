// Decoders for codes that are indices into a table: see codes.cuh for their members.
//
// The tables are in registers, and prmt looks up four codes at a time among eight bytes. Its
// selectors are nibbles, so a step's codes are the nibbles of one word, pair after pair.
#pragma once
#include "format/codes.cuh"

// A table of up to 16 bytes: the entries for codes 0 to 7, and those for codes 8 to 15.
template <u64 kFirstEight, u64 kLastEight = 0>
struct Bytes {
  static constexpr u64 kFirst = kFirstEight, kLast = kLastEight;
};

// Only one operand of a prmt can be an immediate, and the compiler would load a second constant
// into a register again for each use. Adding a 0 that it cannot see through keeps the constant in a
// register.
DEVICE u32 in_register(u32 constant) {
  return constant ? constant + ptx::permute(0, 0, threadIdx.x) : 0;
}

// Looks up the low four nibbles of `codes` among eight bytes.
DEVICE u32 look_up(u64 eight, u32 codes) {
  return ptx::permute(in_register(eight), eight >> 32, codes);
}

// Entries are below 128, or else the first eight are 1 to 128 and the others 128 or more.
template <int kBits, class Entries>
struct ByteTable : UnitWords<kBits>, ByteValues<ByteTable<kBits, Entries>> {
  static constexpr u64 kTopBits = 0x8080808080808080;
  static constexpr bool kIsWide = (Entries::kFirst | Entries::kLast) & kTopBits;
  static constexpr int kLargest = kIsWide ? 255 : 127;

  static DEVICE constexpr int lift(int) { return 1; }

  template <u32 kMagic>
  DEVICE u32 lifted(int step, int i) const {
    return ptx::permute(four_values(step, i / 2), in_register(kMagic), i % 2 ? 0x5352 : 0x5150);
  }

  // The bias comes free with the prmt that spreads the bytes, if the mantissa has room for them.
  template <class Operand>
  static DEVICE constexpr bool centres(bool) {
    return kSame<Operand, F16> || kIsWide;
  }

  template <class Operand>
  static constexpr int kBias = Operand::kBias;

  template <class Operand>
  static DEVICE constexpr int bias_lift(int) {
    return 1;
  }

  template <class Operand>
  DEVICE u32 biased(int step, int i) const {
    return lifted<Operand::kMagic>(step, i);
  }

 private:
  DEVICE u32 four_values(int step, int half) const {
    const u32* word = this->word;
    if constexpr (kBits == 3) {
      // The top bits of the three words' nibbles make the last step.
      const u32 spare = choose_bits(0x11111111, word[0] >> 3, word[1] >> 2);
      const u32 codes = step < 3 ? word[step] : choose_bits(0x33333333, spare, word[2] >> 1);
      return look_up(Entries::kFirst, and_or(codes, 0x77777777, 0) >> 16 * half);
    } else {
      // A selector of 8 or more gives the sign of a byte, which below 128 is 0. So each half of the
      // table answers only for its own codes. Wide entries are looked up as distances from 128.
      // With a plain ^, the compiler would flip each half of the word by itself.
      const u32 codes = word[step] >> 16 * half,
                flipped = and_xor(word[step], ~0u, 0x88888888) >> 16 * half;
      if constexpr (kIsWide)
        return u32(kTopBits) + look_up(Entries::kLast - kTopBits, flipped) -
               look_up(kTopBits - Entries::kFirst, codes);
      else return look_up(Entries::kFirst, codes) + look_up(Entries::kLast, flipped);
    }
  }
};

// A table of sixteen 16-bit entries, stored as their low and their high bytes.
template <class Low, class High>
struct Halves {
  // Gives the entries for pair i of a step.
  static DEVICE u32 pair(u32 codes, int i) {
    const u32 indices = and_or(codes, 0x77777777, 0) >> 16 * (i / 2);
    const u32 is_last = ptx::permute(codes << 4, codes, i / 2 ? 0xfbea : 0xd9c8);
    const auto find = [=](u64 first, u64 last) {
      return choose_bits(is_last, look_up(last, indices), look_up(first, indices));
    };
    return ptx::permute(find(Low::kFirst, Low::kLast), find(High::kFirst, High::kLast),
                        i % 2 ? 0x7362 : 0x5140);
  }
};

// A table of sixteen float32 entries, with no zero and no offset. Each class is a Halves: the
// entries' own upper and lower bits; the entries in float16; and kGain / 1024 times them in
// bfloat16, with what that rounding lost.
template <class Upper, class Lower, class InF16, int kGain, class InBF16, class Rest>
struct FloatTable : UnitWords<4>, FloatValues {
  static constexpr bool kRounds = true;
  template <class Operand>
  static constexpr float kCentredUnit = kSame<Operand, F16> ? 1 : kGain / 1024.f;

  DEVICE float exact(int step, int i, int half) const {
    const u32 lower = Lower::pair(word[step], i), upper = Upper::pair(word[step], i);
    return __uint_as_float(ptx::permute(lower, upper, half ? 0x7632 : 0x5410));
  }

  static DEVICE constexpr float float_unit(int) { return 1; }

  template <class Number>
  DEVICE FloatPair floats(int step, int i) const {
    if constexpr (Number::kTerms > 1) return {exact(step, i, 0), exact(step, i, 1)};
    const u32 pair = InF16::pair(word[step], i);
    return {F16::widen(pair), F16::widen(pair >> 16)};
  }

  template <class Operand>
  DEVICE u32 centred(int step, int i, u32) const {
    return kSame<Operand, F16> ? InF16::pair(word[step], i) : InBF16::pair(word[step], i);
  }

  // Gives the rounding error of centred<BF16>(), for a second mma.
  DEVICE WeightFragment rest(int step) const {
    WeightFragment w;
#pragma unroll
    for (int i = 0; i < 4; ++i) w.word[i] = Rest::pair(word[step], i);
    return w;
  }
};
