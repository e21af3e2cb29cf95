// Scalar types, tile geometry and fragment types. No system header is included anywhere: some add
// a second to every compile.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__

constexpr int kLanes = 32;
constexpr int kStripChannels = 16;  // A strip is this many rows of the weight.
constexpr int kTileK = 256;         // A tile is one strip by this many k.
constexpr int kUnitK = 64;          // A unit's codes fill a whole number of words in each lane.
constexpr int kStepK = 16;          // A step is one mma.
constexpr int kTileUnits = kTileK / kUnitK;
constexpr int kUnitSteps = kUnitK / kStepK;

// An n8 is the 8 rows of x that one mma multiplies.
//
// These are the operands of mma.m16n8k16, as held by lane 4 * pair + quad. "A quad" also means the
// four lanes that have the same `pair`. A word is two neighbouring k. Rows r and r + 8 of the mma
// stand for neighbouring channels, which a lane can store as one word.
struct WeightFragment {
  u32 word[4];  // Word i: channel 2 * pair + i % 2, k = 2 * quad + 8 * (i / 2).
};
struct TokenFragment {
  u32 word[2];  // Word i: token pair, k = 2 * quad + 8 * i.
};
struct alignas(16) SumFragment {
  float value[4];  // Value i: channel 2 * pair + i / 2, token 2 * quad + i % 2.
};

using Shared = u32;  // An address in shared memory.

// The driver's description of a matrix, for TMA.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class A, class B>
constexpr bool kSame = false;
template <class T>
constexpr bool kSame<T, T> = true;

// CUDA's own min and max are not constexpr.
namespace math {
template <class T>
DEVICE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}
}  // namespace math

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The host precomputes a reciprocal, to spare a kernel a division, which is a chain of two dozen
// instructions. A dividend times the value must be below 2^31.
struct Divisor {
  int value;
  u32 reciprocal;  // 2^31 / value, rounded up.

  DEVICE u32 divide(u32 dividend) const { return (u64)dividend * reciprocal >> 31; }
};

// A run of bytes that moves in the widest loads its size allows, and must be aligned to match.
template <int kBytes>
struct alignas(math::min(math::max(kBytes, 4), 16)) Words {
  u32 word[ceil_div(kBytes, 4)];

  DEVICE void read(const u8* from) {
    if constexpr (kBytes == 1) word[0] = *from;
    else if constexpr (kBytes == 2) word[0] = *(const u16*)from;
    else *this = *(const Words*)from;
  }
};
