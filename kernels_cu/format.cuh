// A weight format: weight = scale * (code - zero) + offset, with three fields for each group.
//
//   tile    | codes | scales | zeros | offsets |      16 channels x 256 k
//   strip   | tile | tile | tile | ...                16 channels x K
//
// Where one group spans the whole row, the strip starts with its fields and its tiles hold only
// codes. In shared memory every tile has its fields behind it.
#pragma once
#include "codes.cuh"
#include "fields.cuh"

constexpr int kWholeRow = -1;

template <int kBits, int kGroupSize, class Scale, class Zero, class Offset>
struct Format {
  using LaneCodes = Codes<kBits>;

  static constexpr bool kSharedFields = kGroupSize == kWholeRow;
  static constexpr int kGroupK = kSharedFields ? kTileK : kGroupSize;
  static constexpr int kGroups = kTileK / kGroupK;

  static constexpr int kZerosAt = Scale::bytes(kGroups);
  static constexpr int kOffsetsAt = kZerosAt + Zero::bytes(kGroups);
  static constexpr int kFieldBytes = kOffsetsAt + Offset::bytes(kGroups);
  static constexpr int kCodeBytes = kTileUnits * LaneCodes::kUnitBytes;
  static constexpr int kTileBytes = kCodeBytes + kFieldBytes;

  // The same weight as scale * (code - kPivot) + shift, where a symmetric format has no shift.
  static constexpr bool kShifted = !Zero::kFixed || !Offset::kFixed;
  static constexpr int kPivot = kShifted ? 0 : Zero::kValue;
  static_assert(Offset::kValue == 0);

  static constexpr bool kZeroIsNought = Zero::kFixed && Zero::kValue == 0;
  // Every weight is a scale times an integer. Integer zeros are at most 2^bits, and below 256.
  static constexpr bool kScaledIntegers = Zero::kIntegers && Offset::kFixed;
  template <class Number>
  static constexpr bool kScalesAre = kSame<Scale, Floats<Number>>;

  static DEVICE i64 strip_bytes(int columns) {
    return kSharedFields ? kFieldBytes + (i64)columns * kCodeBytes : (i64)columns * kTileBytes;
  }
  static DEVICE const u8* codes_of(const u8* strip, int column) {
    return strip + strip_bytes(column);
  }
  static DEVICE const u8* fields_of(const u8* strip, int column) {
    return kSharedFields ? strip : codes_of(strip, column) + kCodeBytes;
  }

  // kCount neighbouring groups of channels 2 * pair + half, indexed by 2 * group + half.
  template <int kCount>
  struct Groups {
    typename Scale::template Run<kGroups, kCount> scale;
    typename Zero::template Run<kGroups, kCount> zero;
    typename Offset::template Run<kGroups, kCount> offset;

    DEVICE void read(const u8* fields, u32 pair, u32 first) {
      scale.read(fields, pair, first);
      zero.read(fields + kZerosAt, pair, first);
      offset.read(fields + kOffsetsAt, pair, first);
    }

    DEVICE float shift(int i) const {
      if constexpr (kZeroIsNought) return offset[i];
      else return ptx::fma(-scale[i], zero[i], offset[i]);
    }

    // Each operation rounds by itself, as in the tools that write these formats.
    DEVICE float weight(int i, float code) const {
      return ptx::add(ptx::mul(scale[i], ptx::add(code, -zero[i])), offset[i]);
    }
  };
};
