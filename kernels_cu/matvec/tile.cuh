// One warp's product of one tile with up to 16 rows of x.
//
// The tensor cores multiply x by the bare codes, and scales are applied to the fp32 sums of each
// group, so no weight is ever rounded:
//
//   sum(weight * x) = scale * sum((code - pivot) * x) + shift * sum(x)
#pragma once
#include "format/format.cuh"
#include "matvec/rows.cuh"
#include "matvec/shifts.cuh"

// kTight says that a tile's scales would crowd the registers if they were read at once.
template <class WeightFormat, class XRows, bool kTight>
struct MatvecTile {
  using Format = WeightFormat;
  using Rows = XRows;
  using Operand = typename Rows::Number::Operand;
  static constexpr int kRows = Rows::kRows, kN8s = Rows::kN8s;
  static constexpr int kFolds = Rows::kFolds, kWidth = Rows::kWidth;
  static_assert(kFolds <= Format::kGroups, "each fold needs whole groups");

  // A code reaches the mma either as 128 + code, which costs one instruction less, or centred, as
  // code - pivot. Without folds, centring is cheaper than a product that cancels the 128. float16
  // always needs it: its bias would be 1024, and a subnormal code loses as many bits in the mma.
  static constexpr bool kCentred = kSame<Operand, F16> || (!Format::kShifted && kFolds == 1);
  static constexpr float kUnit = kCentred ? Operand::Bytes::kUnit : 1;  // Of the sums.

  // Warp. `zeros` is a stage of x that holds only zeros.
  DEVICE MatvecTile(u32 lane, Shared zeros) : lane(lane), reader(lane), zeros(zeros) {
    const u32 fold = lane % 8 / kWidth;
    pair = ptx::keep(lane / 4);
    first_fold = kFolds > 1 ? ptx::keep(lane % 4 * 2 / kWidth) : 0;
#pragma unroll
    for (int i = 0; i < kFolds; ++i) in_fold[i] = kSparing ? fold == i : ptx::keep(fold == i);
    // Adding lane / 32, which is 0, hides that the four words are equal: they then stay in four
    // registers, and are not copied before every mma.
    u32 level = Operand::round(kLevel, kLevel) + lane / kLanes;
#pragma unroll
    for (u32& word : levels.word) word = level = ptx::keep(level);
  }

  // Warp.
  DEVICE void multiply(SumFragment (&sums)[kN8s], const u8* tile, Shared x) const {
    typename Format::LaneCodes codes[kTileUnits];
    const u8* fields = tile + Format::kCodeBytes;
    typename Format::template Groups<kGroupsPerRead> groups;

    TokenFragment whole[kN8s][kFoldSteps], masked[kFolds][kFoldSteps];
    SumFragment shifted[kN8s] = {};
    ShiftProduct<Format, Operand, kN8s> shifts;
    if constexpr (kShiftsByMma) shifts.read(fields, pair, lane % 4);
#pragma unroll
    for (SumFragment& sum : sums) sum = {};

#pragma unroll
    for (int start = 0; start < kFoldSteps; start += kRunSteps) {
      const int group = start / kGroupSteps;
      if (start > 0 && start % kPieceSteps == 0) ptx::hold_loads(lane / kLanes);
#pragma unroll
      for (int unit = 0; unit < kTileUnits; ++unit)
        if (unit * kUnitSteps % kFoldSteps == start) codes[unit].read(tile, lane, unit);
      float lent[2];
      if constexpr (kShiftsByMma)
        lent[0] = shifts.scale(group, 0), lent[1] = shifts.scale(group, 1);
      else if (start % (kGroupSteps * kGroupsPerRead) == 0)
        groups.read(fields, pair, first_fold * kFoldGroups + group);

#pragma unroll
      for (int n8 = 0; n8 < kN8s; ++n8) {
        // kLevel * sum(x): one product both cancels the codes' bias and serves the shift.
        SumFragment x_sum = {};
#pragma unroll
        for (int step = start; step < start + kRunSteps; ++step) {
          if (kFolds == 1 || kNeedsXSum) load(whole[n8], step, x + n8 * 8 * Rows::kRowBytes);
          if (kNeedsXSum) x_sum = Operand::mma(levels, whole[n8][step], x_sum);
        }
        if constexpr (kShiftsByMma) shifts.add_x(n8, whole[n8] + start, group, pair);

        SumFragment dot[kChains] = {kExcess ? x_sum : SumFragment{}};
#pragma unroll
        for (int fold = 0; fold < kFolds; ++fold)
#pragma unroll
          for (int step = start; step < start + kRunSteps; ++step) {
            if (kFolds > 1) load(masked[fold], step, zeros + in_fold[fold] * (x - zeros));
            const int at = fold * kFoldSteps + step;
            dot[fold % kChains] = Operand::mma(fragment(codes[at / kUnitSteps], at % kUnitSteps),
                                               kFolds > 1 ? masked[fold][step] : whole[n8][step],
                                               dot[fold % kChains]);
          }

#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int own = group % kGroupsPerRead + (kWidth == 1 ? i % 2 * kFoldGroups : 0);
          const float scale = kShiftsByMma ? lent[i / 2] : groups.scale[2 * own + i / 2];
#pragma unroll
          for (const SumFragment& chain : dot)
            multiply_add(sums[n8].value[i], scale, chain.value[i]);
          if (Format::kShifted && !kShiftsByMma)
            multiply_add(shifted[n8].value[i], groups.shift(2 * own + i / 2), x_sum.value[i]);
        }
      }
    }

#pragma unroll
    for (int n8 = 0; n8 < kN8s; ++n8) {
      if constexpr (kShiftsByMma) shifted[n8] = shifts.multiply(n8);
      if constexpr (Format::kShifted)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          multiply_add(sums[n8].value[i], shifted[n8].value[i], kShiftsByMma ? 1 : 1.f / kLevel);
    }
  }

 private:
  static constexpr int kFoldSteps = Rows::kFoldK / kStepK;
  static constexpr int kGroupSteps = Format::kGroupK / kStepK;
  static constexpr int kFoldGroups = Format::kGroups / kFolds;

  static constexpr bool kSparing = kTight && kFolds == 2;  // Where a norm has taken its registers.

  // A lane has two values of n, which for a single row are two folds. It reads all their groups at
  // once, unless they would crowd the registers.
  static constexpr int kLaneGroups = kWidth == 1 ? 2 * kFoldGroups : kFoldGroups;
  static constexpr int kGroupsPerRead = math::min(kLaneGroups, kSparing ? 2 : kTight ? 4 : 16);
  static_assert(kWidth > 1 || kGroupsPerRead == kLaneGroups, "two folds share one read");

  // Each mma in a chain waits for the one before it, so long groups are cut into runs, and many
  // folds share two chains.
  static constexpr int kRunSteps = math::min(kGroupSteps, 4);
  static constexpr int kChains = kFolds * kRunSteps > 8 ? 2 : 1;

  // What a fragment holds beyond code - pivot. With a shift it is a power of two, or 0.
  static constexpr int kExcess =
      kCentred ? 0 : Format::LaneCodes::template kBias<Operand> + Format::kPivot;
  static constexpr int kLevel = kExcess ? -kExcess : 1;
  static constexpr bool kShiftsByMma = Format::kShifted && Format::kGroups == 8 && kFolds == 1;
  static constexpr bool kNeedsXSum = (kExcess || Format::kShifted) && !kShiftsByMma;

  // With much to load, a tile goes in pieces, or NVRTC 12.9 to 13 would spill.
  static constexpr bool kCrowded =
      Format::kShifted && (kShiftsByMma ? kN8s > 1 || Format::kCodeBytes > 3072 : kRows >= 8);
  static constexpr int kPieceSteps = kTight ? 4 : kCrowded ? 8 : 16;

  u32 lane, pair, first_fold, in_fold[kFolds];
  typename Rows::Reader reader;
  Shared zeros;
  WeightFragment levels;

  static DEVICE WeightFragment fragment(const typename Format::LaneCodes& codes, int step) {
    WeightFragment w;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      w.word[i] = kCentred ? codes.template centred<Operand>(
                                 step, i, codes.template minus<Operand>(Format::kPivot, i))
                           : codes.template biased<Operand>(step, i);
    return w;
  }

  DEVICE void load(TokenFragment (&x)[kFoldSteps], int step, Shared stage) const {
    if (step % 2 == 0) reader.load(x[step], x[step + 1], step, stage);
  }

  static DEVICE void multiply_add(float& sum, float a, float b) { sum = ptx::fma(a, b, sum); }
};
