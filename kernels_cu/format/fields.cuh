// The ways to store one number for each group: a scale, a zero or an offset.
// cuqmv/_formats/tile_layout.py writes what these read.
//
// A lane always needs both channels 2 * pair + half, so a tile's values are ordered
// [pair][group][half]. A field has:
//
//   bytes(groups)       its size in a tile of that many groups, a multiple of 16
//   Run<groups, count>  `count` neighbouring groups, from a multiple of `count` on. It holds them
//                       as they are stored, and decodes value 2 * group + half on demand.
//                       times(i, factor) is that value times a power of two.
#pragma once
#include "common/numbers.cuh"

DEVICE constexpr int plane_bytes(int groups, int bits) {
  return ceil_div(kStripChannels * groups * bits / 8, 16) * 16;
}

// ---- Small integers. biased(i) is kBias + value i. It is made by placing a byte in a float's
// mantissa, since the conversion instruction runs at an eighth of the speed.

DEVICE float biased_byte(u32 word, int byte) {
  return __uint_as_float(__byte_perm(0x47000000, word, 0x3040 | byte << 4));
}

template <bool kSigned>
struct Byte {
  static constexpr int kBits = 8, kLargest = kSigned ? 128 : 255;
  static constexpr float kBias = kSigned ? 32768 + 128 : 32768;

  template <int kGroups, int kValues>
  struct Run {
    Words<kValues> bytes;

    DEVICE void read(const u8* plane, u32 index) { bytes.read(plane + index); }
    DEVICE float biased(int i) const {
      return biased_byte(bytes.word[i / 4] ^ (kSigned ? 0x80808080 : 0), i % 4);
    }
  };
};
using U8 = Byte<false>;
using I8 = Byte<true>;

struct U4 {
  static constexpr int kBits = 4, kLargest = 15;
  static constexpr float kBias = 32768;

  template <int kGroups, int kValues>
  struct Run {
    Words<kValues / 2> nibbles;

    DEVICE void read(const u8* plane, u32 index) { nibbles.read(plane + index / 2); }
    DEVICE float biased(int i) const {
      return biased_byte(nibbles.word[i / 8] >> 4 * (i % 2) & 0x0f0f0f0f, i % 8 / 2);
    }
  };
};

// The plane holds all low nibbles of a tile, and then all top two bits. In both parts, four
// neighbouring values lie in the four bytes of one word, at the same bit position.
template <bool kSigned>
struct SixBits {
  static constexpr int kBits = 6, kLargest = kSigned ? 32 : 63;
  static constexpr float kBias = kSigned ? 32768 + 32 : 32768;

  template <int kGroups, int kValues>
  struct Run {
    static_assert(kGroups >= 8 && kValues % 4 == 0, "6-bit values are read four at a time");
    Words<math::max(kValues / 2, 4)> low;
    Words<math::max(kValues / 4, 4)> top;
    u32 first_four;

    DEVICE void read(const u8* plane, u32 index) {
      low.read(plane + index / 8 * 4);
      top.read(plane + kStripChannels * kGroups / 2 + index / 16 * 4);
      first_four = kValues < 16 ? index / 4 % 4 : 0;
    }
    DEVICE float biased(int i) const {
      const u32 four = first_four + i / 4 % 4, tops = top.word[i / 16];
      const u32 lows = low.word[i / 8] >> 4 * (kValues > 4 ? i / 4 % 2 : four % 2);
      const u32 nibbles = kSigned ? and_or(lows, 0x0f0f0f0f, 0x20202020) : lows & 0x0f0f0f0f;
      const u32 bytes = and_xor(__funnelshift_l(tops, tops, 4 - 2 * four), 0x30303030, nibbles);
      return biased_byte(bytes, i % 4);
    }
  };
};
using U6 = SixBits<false>;
using I6 = SixBits<true>;

// ---- Fields

// A Fixed field has the same value in every group, and stores nothing.
template <int kConstant>
struct Fixed {
  static constexpr bool kFixed = true, kIntegers = true;
  static constexpr int kValue = kConstant, kMostSteps = 0;

  static DEVICE constexpr int bytes(int) { return 0; }

  template <int kGroups, int kCount>
  struct Run {
    DEVICE void read(const u8*, u32, u32) {}
    DEVICE float operator[](int) const { return kValue; }
    DEVICE float times(int, float factor) const { return kValue ? kValue * factor : 0; }
  };
};

struct Stored {
  static constexpr bool kFixed = false, kIntegers = false;
  static constexpr int kValue = 0;
  static constexpr bool kCostly = false;   // Whether a value takes more to decode than to shuffle.
  static constexpr bool kDivides = false;  // If so, only a Run's quotient(i) is exact.
  static constexpr int kMostSteps = 0;     // A Stepped field gives its integers' largest magnitude.
  template <class Number>
  static constexpr bool kFits = false;  // Whether that type has enough bits for every value.
};

template <class Number>
struct Floats : Stored {
  static constexpr int kSize = sizeof(typename Number::Storage);
  template <class Other>
  static constexpr bool kFits = kSame<Other, Number>;

  static DEVICE constexpr int bytes(int groups) { return plane_bytes(groups, 8 * kSize); }

  template <int kGroups, int kCount>
  struct Run {
    Words<2 * kCount * kSize> raw;

    DEVICE void read(const u8* field, u32 pair, u32 first) {
      raw.read(field + (pair * kGroups + first) * 2 * kSize);
    }
    DEVICE float operator[](int i) const { return widen_at<Number>(raw, i); }
    DEVICE float times(int i, float factor) const { return ptx::mul((*this)[i], factor); }
  };
};

// All channels of a strip have the same values, so a tile holds one for each group.
template <class Number>
struct StripFloats : Floats<Number> {
  static constexpr int kSize = Floats<Number>::kSize;

  static DEVICE constexpr int bytes(int groups) { return ceil_div(groups * kSize, 16) * 16; }

  template <int kGroups, int kCount>
  struct Run {
    Words<kCount * kSize> raw;

    DEVICE void read(const u8* field, u32, u32 first) { raw.read(field + first * kSize); }
    DEVICE float operator[](int i) const { return widen_at<Number>(raw, i / 2); }
    DEVICE float times(int i, float factor) const { return ptx::mul((*this)[i], factor); }
  };
};

template <class Integer>
struct Integers : Stored {
  static constexpr bool kIntegers = true;

  static DEVICE constexpr int bytes(int groups) { return plane_bytes(groups, Integer::kBits); }

  template <int kGroups, int kCount>
  struct Run {
    typename Integer::template Run<kGroups, 2 * kCount> integers;

    DEVICE void read(const u8* field, u32 pair, u32 first) {
      integers.read(field, (pair * kGroups + first) * 2);
    }
    DEVICE float operator[](int i) const { return integers.biased(i) - Integer::kBias; }
    DEVICE float times(int i, float factor) const {
      return fmaf(integers.biased(i), factor, -Integer::kBias * factor);
    }
  };
};

// A Stepped field has two levels, as in K-quants: a small integer for each group, times a float16
// step for the tile, over kDivisor, which is a power of two.
template <class Integer, int kDivisor = 1>
struct Stepped : Stored {
  static constexpr bool kCostly = Integer::kBits == 6;
  static constexpr int kMostSteps = Integer::kLargest;

  static DEVICE constexpr int bytes(int groups) {
    return Integers<Integer>::bytes(groups) + Floats<F16>::bytes(1);
  }

  template <int kGroups, int kCount>
  struct Run {
    typename Integers<Integer>::template Run<kGroups, kCount> counts;
    Floats<F16>::Run<1, 1> steps;

    DEVICE void read(const u8* field, u32 pair, u32 first) {
      counts.read(field, pair, first);
      steps.read(field + Integers<Integer>::bytes(kGroups), pair, 0);
    }
    DEVICE float step(int half, float factor) const { return steps[half] * (factor / kDivisor); }
    // This is exact, since the bias times the step, and the result, both fit in 24 bits.
    DEVICE float times(int i, float factor) const { return counts.times(i, step(i % 2, factor)); }
    DEVICE float operator[](int i) const { return times(i, 1); }
  };
};

// ---- The scales of FP4 formats. Their tables hold the E2M1 values doubled, to make them integers,
// so these scales are halved. MXFP8's importer adds 1 to its exponents to make up for that.

// A byte e stands for 2^(e - 128), which is finite for every e, and subnormal for 0 and 1.
struct E8M0 : Stored {
  static constexpr bool kCostly = true;
  template <class Number>
  static constexpr bool kFits = true;

  static DEVICE constexpr int bytes(int groups) { return plane_bytes(groups, 8); }

  template <int kGroups, int kCount>
  struct Run {
    Words<2 * kCount> raw;

    DEVICE void read(const u8* field, u32 pair, u32 first) {
      raw.read(field + (pair * kGroups + first) * 2);
    }
    DEVICE float operator[](int i) const {
      const int e = __byte_perm(raw.word[i / 4], 0, 0x4440 | i % 4);
      return __uint_as_float(math::max((e - 1) * (1 << 23), (e + 1) * (1 << 21)));
    }
    DEVICE float times(int i, float factor) const { return ptx::mul((*this)[i], factor); }
  };
};

// A byte is an E4M3 number, whose sign is ignored. With kPower 1 or -1 it is multiplied or divided
// by a float32 factor, which each tile repeats for each channel.
template <int kPower>
struct E4M3 : Stored {
  static constexpr bool kDivides = kPower < 0;

  static DEVICE constexpr int bytes(int groups) {
    return plane_bytes(groups, 8) + (kPower ? Floats<F32>::bytes(1) : 0);
  }

  template <int kGroups, int kCount>
  struct Run {
    Words<2 * kCount> raw;
    Floats<F32>::Run<1, 1> factors;

    DEVICE void read(const u8* field, u32 pair, u32 first) {
      raw.read(field + (pair * kGroups + first) * 2);
      if constexpr (kPower != 0) factors.read(field + plane_bytes(kGroups, 8), pair, 0);
    }
    // The same bits in a float16 stand for 2^-8 times as much, subnormals included.
    DEVICE float small(int i) const {
      const u32 word = raw.word[i / 4];
      return F16::widen(((i % 2 ? word >> 1 : word << 7) & 0x3f803f80) >> 8 * (i & 2));
    }
    DEVICE float operator[](int i) const {
      if constexpr (kPower == 0) return small(i) * 128;
      else return small(i) * (kDivides ? __fdividef(128, factors[i % 2]) : 128 * factors[i % 2]);
    }
    DEVICE float quotient(int i) const { return small(i) * 128 / factors[i % 2]; }
    DEVICE float times(int i, float factor) const { return ptx::mul((*this)[i], factor); }
  };
};
