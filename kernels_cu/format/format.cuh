// A weight format: weight = scale * (value - zero) + offset, with three fields for each group. A
// decoder gives the value: the code itself, an entry of a table, or an 8-bit float.
//
//   tile    | codes | scales | zeros | offsets |      16 channels x 256 k
//   k tile  | tile | tile | tile | ...                the tile of every strip for the same 256 k
//   matrix  | k tile | k tile | ...
//
// All blocks go through the k tiles together, so the GPU reads a matrix from start to end, which
// the memory serves faster than many separate runs.
//
// Where one group spans the whole row, the matrix starts with the fields of every strip, and its
// tiles hold only codes. In shared memory, every tile's codes are followed by its fields.
#pragma once
#include "format/fields.cuh"
#include "format/fp8.cuh"
#include "format/tables.cuh"

constexpr int kWholeRow = -1;

// Strip `index` of the `count` in matrix number `matrix` of a weight.
struct Strip {
  const u8* tiles;
  u32 index, count, matrix;
};

// Where a tile lies in global memory.
struct TileSource {
  const u8 *codes, *fields;
};

template <class Format>
DEVICE TileSource find_source(Strip strip, u32 k_tile, u32 k_tiles) {
  constexpr int kFirst = Format::kSharedFields ? Format::kFieldBytes : 0;
  constexpr int kEach = Format::kTileBytes - kFirst;
  const u8* matrix =
      strip.tiles + (u64)strip.matrix * strip.count * (kFirst + (u64)k_tiles * kEach);
  const u8* codes =
      matrix + (u64)strip.count * kFirst + ((u64)k_tile * strip.count + strip.index) * kEach;
  return {codes,
          Format::kSharedFields ? matrix + (u64)strip.index * kFirst : codes + Format::kCodeBytes};
}

template <class Decoder, int kGroupSize, class Scale, class Zero, class Offset, bool kHasShift>
struct Format {
  using LaneCodes = Decoder;
  using Scales = Scale;
  using Offsets = Offset;
  static constexpr bool kIsFloat = false;

  static constexpr bool kSharedFields = kGroupSize == kWholeRow;
  static constexpr int kGroupK = kSharedFields ? kTileK : kGroupSize;
  static constexpr int kGroups = kTileK / kGroupK;

  static constexpr int kZerosAt = Scale::bytes(kGroups);
  static constexpr int kOffsetsAt = kZerosAt + Zero::bytes(kGroups);
  // A tile that starts inside one of the memory's 32-byte sectors is read 3% more slowly.
  static constexpr int kFieldBytes = ceil_div(kOffsetsAt + Offset::bytes(kGroups), 32) * 32;
  static constexpr int kCodeBytes = kTileUnits * LaneCodes::kUnitBytes;
  static constexpr int kTileBytes = kCodeBytes + kFieldBytes;

  // The kernels write the same weight as scale * (value - kPivot) + shift. A symmetric format has
  // no shift.
  static constexpr bool kShifted = kHasShift;
  static constexpr int kPivot = kShifted ? 0 : Zero::kValue;
  static_assert(kShifted || (Zero::kFixed && Offset::kFixed), "a stored zero or offset is a shift");
  static_assert(Offset::kValue == 0, "an offset is stored, or else it is 0");

  static constexpr bool kZeroIsNought = Zero::kFixed && Zero::kValue == 0;
  // Whether every weight is a scale times an integer or an 8-bit float, which both operand types
  // hold exactly. Integer zeros are at most 2^bits, and below 256.
  static constexpr bool kScaledIntegers = Zero::kIntegers && Offset::kFixed && !Decoder::kRounds;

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

    // The scale of values that are `lift` times too large.
    DEVICE float scale_over(int i, int lift) const {
      return lift > 1 ? scale.times(i, 1.f / lift) : scale[i];
    }

    DEVICE float shift(int i) const {
      if constexpr (kZeroIsNought) return offset[i];
      else return ptx::fma(-scale[i], zero[i], offset[i]);
    }

    // Each operation rounds by itself, as in the tools that write these formats.
    DEVICE float weight(int i, float value) const {
      const float centred = ptx::add(value, -zero[i]);
      if constexpr (Scale::kDivides)
        return ptx::add(ptx::mul(scale.quotient(i), centred), offset[i]);
      else return ptx::add(ptx::mul(scale[i], centred), offset[i]);
    }
  };
};

// Weights that are 16-bit floats, with no fields. A tile is the A operands of its 16 steps.
template <class Number>
struct FloatFormat {
  using Weight = Number;
  static constexpr bool kIsFloat = true, kSharedFields = false;
  static constexpr int kFieldBytes = 0, kCodeBytes = 2 * kStripChannels * kTileK;
  static constexpr int kTileBytes = kCodeBytes;

  static DEVICE WeightFragment read(const u8* tile, u32 lane, int step) {
    Words<16> words;
    words.read(tile + 16 * (step * kLanes + lane));
    return {{words.word[0], words.word[1], words.word[2], words.word[3]}};
  }
};
