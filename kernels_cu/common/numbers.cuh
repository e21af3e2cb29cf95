// The floating-point types of activations, results and scales.
#pragma once
#include "common/ptx.cuh"

DEVICE u32 and_or(u32 a, u32 b, u32 c) { return ptx::logic<(0xf0 & 0xcc) | 0xaa>(a, b, c); }
DEVICE u32 and_xor(u32 a, u32 b, u32 c) { return ptx::logic<(0xf0 & 0xcc) ^ 0xaa>(a, b, c); }

// The bits of `a` where the mask has ones, and elsewhere those of `b`.
DEVICE u32 choose_bits(u32 mask, u32 a, u32 b) {
  return ptx::logic<(0xf0 & 0xcc) | (0x0f & 0xaa)>(mask, a, b);
}

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// This is right only for a power of two, and far cheaper than a division.
DEVICE float reciprocal_of_power(float power) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power));
}

// A whole warp calls this. It is ptx::from_quad for a float.
DEVICE float float_from_quad(float value, int quad) {
  return __uint_as_float(ptx::from_quad(__float_as_uint(value), quad));
}

// A whole warp calls this. Every lane gets the same bits.
DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = ptx::add(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// A float as an integer of the same order, in which a NaN is the largest.
DEVICE u32 rank_of(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float value_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

DEVICE void add_to(SumFragment& sum, SumFragment part) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.value[i] = ptx::add(sum.value[i], part.value[i]);
}

template <class Fragment, int kCount>
DEVICE void pin_all(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) ptx::pin(fragments[i]);
}

DEVICE void scale(SumFragment& sum, float factor) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.value[i] = ptx::mul(sum.value[i], factor);
}

// Widens element i of the packed Numbers in `stored`.
template <class Number, int kBytes>
DEVICE float widen_at(const Words<kBytes>& stored, int i) {
  constexpr int kSize = sizeof(typename Number::Storage);
  return Number::widen(stored.word[i * kSize / 4] >> 8 * (i * kSize % 4));
}

// For arrays whose type is known only at run time.
enum NumberType : i64 { kAbsent, kF16, kBF16, kF32 };

// A 16-bit type is also an operand of the tensor cores. There a code q is not converted, but placed
// in the mantissa of kMagic, where it stands for (kBias + q) * kUnit.

struct F16 {
  using Storage = u16;
  using Operand = F16;
  static constexpr int kTerms = 1;

  // A zero-extended code is a subnormal, which widens exactly.
  static constexpr u32 kMagic = 0;
  static constexpr int kBias = 0;
  static constexpr float kUnit = 0x1p-24f;
  static constexpr int kMantissaBits = 10;
  static constexpr u32 kOnes = 0x3c003c00;

  // A zero-extended byte, times a 6-bit integer times kFactor, is their product times kUnit: a
  // normal number.
  struct Products {
    static constexpr float kFactor = 0x1p10f, kUnit = 0x1p-14f;
  };

  // The form for arithmetic in 16 bits: (kMagic | byte) * kFactor is (kBias + byte) * kUnit.
  struct Bytes {
    static constexpr u32 kMagic = 0x64006400;
    static constexpr float kFactor = 1, kBias = 1024, kUnit = 1;
  };

  static DEVICE float widen(u32 bits) { return ptx::widen_f16(bits); }
  static DEVICE u32 round(float low, float high = 0) { return ptx::round_f16x2(low, high); }
  // Puts a normal number that needs no rounding into both halves of a word. Unlike round(), it
  // takes no register.
  static DEVICE u32 constant(float value) {
    return ((__float_as_uint(value) >> 13) - (112 << 10)) * 0x00010001;
  }
  static DEVICE u32 fma(u32 a, u32 b, u32 c) { return ptx::fma_f16x2(a, b, c); }
  static DEVICE SumFragment mma(WeightFragment w, TokenFragment x, SumFragment sums) {
    return ptx::mma_f16(w, x, sums);
  }
  template <bool kAdds = true, class Sums>
  static DEVICE void wgmma(Sums& sums, WeightFragment w, u64 x) {
    ptx::wgmma_f16<kAdds>(sums, w, x);
  }
};

struct BF16 {
  using Storage = u16;
  using Operand = BF16;
  static constexpr int kTerms = 1;

  static constexpr u32 kMagic = 0x43004300;
  static constexpr int kBias = 128;
  static constexpr float kUnit = 1;
  static constexpr int kMantissaBits = 7;
  static constexpr u32 kOnes = 0x3f803f80;

  // A zero-extended byte is a multiple of 2^-133, since the smallest normal numbers continue the
  // subnormals.
  struct Bytes {
    static constexpr u32 kMagic = 0;
    static constexpr float kFactor = 0x1p127f, kBias = 0, kUnit = 0x1p-6f;
  };

  struct Products {
    static constexpr float kFactor = 0x1p122f, kUnit = 0x1p-11f;
  };

  static DEVICE float widen(u32 bits) { return __uint_as_float(bits << 16); }
  static DEVICE u32 round(float low, float high = 0) { return ptx::round_bf16x2(low, high); }
  static DEVICE u32 constant(float value) { return (__float_as_uint(value) >> 16) * 0x00010001; }
  static DEVICE u32 fma(u32 a, u32 b, u32 c) { return ptx::fma_bf16x2(a, b, c); }
  static DEVICE SumFragment mma(WeightFragment w, TokenFragment x, SumFragment sums) {
    return ptx::mma_bf16(w, x, sums);
  }
  template <bool kAdds = true, class Sums>
  static DEVICE void wgmma(Sums& sums, WeightFragment w, u64 x) {
    ptx::wgmma_bf16<kAdds>(sums, w, x);
  }
};

// A float32 token reaches the tensor cores as two neighbouring rows of bfloat16 that add up to it.
struct F32 {
  using Storage = u32;
  using Operand = BF16;
  static constexpr int kTerms = 2;

  static DEVICE float widen(u32 bits) { return __uint_as_float(bits); }
  static DEVICE u32 round(float value) { return __float_as_uint(value); }
};

// With no branch.
DEVICE float widen(NumberType type, u32 bits) {
  const float half = F16::widen(bits), other = F32::widen(bits << 16 * (type == kBF16));
  return type == kF16 ? half : other;
}
