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

// ---- Small integers. biased(i) is kBias + value i, made by dropping a byte into a float's
// mantissa: the conversion instruction runs at an eighth of the speed.

DEVICE float biased_byte(u32 word, int byte) {
  return __uint_as_float(__byte_perm(0x47000000, word, 0x3040 | byte << 4));
}

template <bool kSigned>
struct Byte {
  static constexpr int kBits = 8;
  static constexpr float kBias = kSigned ? 32768 + 128 : 32768;

  template <int kValues>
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
  static constexpr int kBits = 4;
  static constexpr float kBias = 32768;

  template <int kValues>
  struct Run {
    Words<kValues / 2> nibbles;

    DEVICE void read(const u8* plane, u32 index) { nibbles.read(plane + index / 2); }
    DEVICE float biased(int i) const {
      return biased_byte(nibbles.word[i / 8] >> 4 * (i % 2) & 0x0f0f0f0f, i % 8 / 2);
    }
  };
};

// For 8 groups to a tile: 64 bytes of low nibbles, then 32 bytes of top bits. Four neighbouring
// values lie at the same bits of the four bytes of a word of each.
struct U6 {
  static constexpr int kBits = 6;
  static constexpr float kBias = 32768;

  template <int kValues>
  struct Run {
    static_assert(kValues % 4 == 0, "6-bit values are read four at a time");
    Words<math::max(kValues / 2, 4)> low;
    u32 top, first_four;

    DEVICE void read(const u8* plane, u32 index) {
      low.read(plane + index / 8 * 4);
      top = *(const u32*)(plane + 64 + index / 16 * 4);
      first_four = index / 4 % 4;
    }
    DEVICE float biased(int i) const {
      const u32 four = first_four + i / 4;
      const u32 nibbles = low.word[i / 8] >> 4 * (kValues > 4 ? i / 4 % 2 : four % 2) & 0x0f0f0f0f;
      const u32 bytes = and_or(__funnelshift_l(top, top, 4 - 2 * four), 0x30303030, nibbles);
      return biased_byte(bytes, i % 4);
    }
  };
};

// ---- Fields

// The same value everywhere, and nothing stored.
template <int kConstant>
struct Fixed {
  static constexpr bool kFixed = true, kIntegers = true;
  static constexpr int kValue = kConstant;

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
};

template <class Number>
struct Floats : Stored {
  static constexpr int kSize = sizeof(typename Number::Storage);

  static DEVICE constexpr int bytes(int groups) { return plane_bytes(groups, 8 * kSize); }

  template <int kGroups, int kCount>
  struct Run {
    Words<2 * kCount * kSize> raw;

    DEVICE void read(const u8* field, u32 pair, u32 first) {
      raw.read(field + (pair * kGroups + first) * 2 * kSize);
    }
    DEVICE float operator[](int i) const {
      return Number::widen(raw.word[i * kSize / 4] >> 8 * (i * kSize % 4));
    }
    DEVICE float times(int i, float factor) const { return ptx::mul((*this)[i], factor); }
  };
};

template <class Integer>
struct Integers : Stored {
  static constexpr bool kIntegers = true;

  static DEVICE constexpr int bytes(int groups) { return plane_bytes(groups, Integer::kBits); }

  template <int kGroups, int kCount>
  struct Run {
    static_assert(Integer::kBits != 6 || kGroups == 8, "U6 is laid out for 8 groups to a tile");
    typename Integer::template Run<2 * kCount> integers;

    DEVICE void read(const u8* field, u32 pair, u32 first) {
      integers.read(field, (pair * kGroups + first) * 2);
    }
    DEVICE float operator[](int i) const { return integers.biased(i) - Integer::kBias; }
    DEVICE float times(int i, float factor) const {
      return fmaf(integers.biased(i), factor, -Integer::kBias * factor);
    }
  };
};

// Two levels, as in K-quants: a small integer for each group, times a float16 step for the tile.
template <class Integer>
struct Stepped : Stored {
  static DEVICE constexpr int bytes(int groups) {
    return Integers<Integer>::bytes(groups) + Floats<F16>::bytes(1);
  }

  template <int kGroups, int kCount>
  struct Run {
    static_assert(Integer::kBits != 6 || kGroups == 8, "U6 is laid out for 8 groups to a tile");
    typename Integer::template Run<2 * kCount> integers;
    Floats<F16>::Run<1, 1> steps;

    DEVICE void read(const u8* field, u32 pair, u32 first) {
      integers.read(field, (pair * kGroups + first) * 2);
      steps.read(field + Integers<Integer>::bytes(kGroups), pair, 0);
    }
    // Exact: the bias times the step, and the result, both fit in 24 bits.
    DEVICE float times(int i, float factor) const {
      const float step = steps[i % 2] * factor;
      return fmaf(integers.biased(i), step, -Integer::kBias * step);
    }
    DEVICE float operator[](int i) const { return times(i, 1); }
  };
};
