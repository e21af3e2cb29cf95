// One warp's product of one tile with up to 16 rows of x.
//
// The tensor cores multiply x by the unscaled codes, and scales are applied to the fp32 sums of
// each group, so no weight is rounded, unless it comes from a table of floats:
//
//   sum(weight * x) = scale * sum((code - pivot) * x) + shift * sum(x)
#pragma once
#include "format/format.cuh"
#include "matvec/rows.cuh"
#include "matvec/shifts.cuh"
#include "matvec/stepped_tile.cuh"

// kTight says that there are too few registers to hold all of a tile's scales at once.
template <class WeightFormat, class XRows, bool kTight>
struct GroupedTile {
  using Format = WeightFormat;
  using LaneCodes = typename Format::LaneCodes;
  using Rows = XRows;
  using Operand = typename Rows::Number::Operand;
  static constexpr int kRows = Rows::kRows, kN8s = Rows::kN8s;
  static constexpr int kFolds = Rows::kFolds, kWidth = Rows::kWidth;
  static_assert(kFolds <= Format::kGroups, "each fold needs whole groups");

  // A code reaches the mma either biased, as 128 + code, or centred, as code - pivot. The biased
  // form costs one instruction less, but its bias must be cancelled. That takes extra mmas, unless
  // the format has a shift or the rows are folded.
  static constexpr bool kCentred =
      LaneCodes::template centres<Operand>(!Format::kShifted && kFolds == 1);
  static constexpr float kUnit =
      // multiply() gives the true sums times this.
      kCentred ? LaneCodes::template kCentredUnit<Operand> : 1;

  // A whole warp calls this. `zeros` is a stage of x that holds only zeros.
  DEVICE GroupedTile(u32 lane, Shared zeros) : lane(lane), reader(lane), zeros(zeros) {
    const u32 fold = lane % 8 / kWidth;
    pair = ptx::keep(lane / 4);
    first_fold = kFolds > 1 ? ptx::keep(lane % 4 * 2 / kWidth) : 0;
#pragma unroll
    for (int i = 0; i < kFolds; ++i) in_fold[i] = kSparing ? fold == i : ptx::keep(fold == i);
    // Adding lane / 32, which is 0, hides that the four words are equal: they then stay in four
    // registers, and are not copied before every mma.
    u32 word = Operand::round(level(0), level(0)) + lane / kLanes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (level(1) != level(0)) word = Operand::round(level(i), level(i)) + lane / kLanes * i;
      levels.word[i] = word = ptx::keep(word);
    }
  }

  // A whole warp calls this.
  DEVICE void multiply(SumFragment (&sums)[kN8s], const u8* tile, Shared x) const {
    LaneCodes codes[kTileUnits];
    const u8* fields = tile + Format::kCodeBytes;
    typename Format::template Groups<kGroupsPerRead> groups;

    TokenFragment whole[kN8s][kFoldSteps], masked[kFolds][kFoldSteps];
    SumFragment shifted[kN8s] = {}, pairs[kPairs];
    ShiftProduct<8, Operand, kN8s> shifts;
    float own_scales[4];
    if constexpr (kLends) read_own_groups(fields, own_scales, shifts.shifts);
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
      if constexpr (kLends)
        lent[0] = borrow(own_scales, group, 0), lent[1] = borrow(own_scales, group, 1);
      else if (start % (kGroupSteps * kGroupsPerRead) == 0)
        groups.read(fields, pair, first_fold * kFoldGroups + group);

#pragma unroll
      for (int n8 = 0; n8 < kN8s; ++n8) {
        // x_sum is level * sum(x). This one mma both cancels the codes' bias and serves the shift.
        SumFragment x_sum = {};
#pragma unroll
        for (int step = start; step < start + kRunSteps; ++step) {
          if (kFolds == 1 || kNeedsXSum) load(whole[n8], step, x + n8 * 8 * Rows::kRowBytes);
          if (kNeedsXSum) x_sum = Operand::mma(levels, whole[n8][step], x_sum);
        }
        if constexpr (kShiftsByMma) shifts.add_x(n8, whole[n8] + start, start, pair);

        SumFragment dot[kChains] = {kExcess ? x_sum : SumFragment{}};
        if (kInvariant) dot[kChains - 1] = dot[0];  // Each value will read only its fold's chain.
#pragma unroll
        for (int fold = 0; fold < kFolds; ++fold)
#pragma unroll
          for (int step = start; step < start + kRunSteps; ++step) {
            if (kFolds > 1) load(masked[fold], step, zeros + in_fold[fold] * (x - zeros));
            const int at = fold * kFoldSteps + step;
            const TokenFragment tokens = kFolds > 1 ? masked[fold][step] : whole[n8][step];
            SumFragment& chain = dot[fold % kChains];
            chain = Operand::mma(fragment(codes[at / kUnitSteps], at % kUnitSteps), tokens, chain);
            if constexpr (LaneCodes::kRounds && Rows::Number::kTerms > 1)
              chain = Operand::mma(codes[at / kUnitSteps].rest(at % kUnitSteps), tokens, chain);
          }

#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int own = group % kGroupsPerRead + (kWidth == 1 ? i % 2 * kFoldGroups : 0);
          const float scale =
              kLends ? lent[i / 2] : groups.scale_over(2 * own + i / 2, lift(i / 2));
          // With a single group in each fold, a lane's two folds are a pair.
          const int to = kInvariant && kFoldGroups == 1 ? i & 2 : i;
#pragma unroll
          for (int chain = 0; chain < kChains; ++chain)
            if (!kInvariant || chain == i % kChains)
              multiply_add(sums[n8].value[to], scale, dot[chain].value[i]);
          if (Format::kShifted && !kShiftsByMma)
            multiply_add(shifted[n8].value[to], groups.shift(2 * own + i / 2), x_sum.value[i]);
        }
      }
      if (kInvariant && (group % 2 == 1 || kFoldGroups == 1)) {
        add_shifts(sums[0], shifted[0]);
        pairs[group / 2] = sums[0], sums[0] = shifted[0] = {};
      }
    }

    if constexpr (kInvariant) {
      sums[0] = add_pairs(pairs);
    } else {
#pragma unroll
      for (int n8 = 0; n8 < kN8s; ++n8) {
        if constexpr (kShiftsByMma) shifted[n8] = shifts.multiply(n8);
        add_shifts(sums[n8], shifted[n8]);
      }
    }
  }

 private:
  static constexpr int kFoldSteps = Rows::kFoldK / kStepK;
  static constexpr int kGroupSteps = Format::kGroupK / kStepK;
  static constexpr int kFoldGroups = Format::kGroups / kFolds;

  static constexpr bool kInvariant = Rows::kInvariant;
  static constexpr int kPairs = kInvariant ? ceil_div(kFoldGroups, 2) : 1;  // Of a fold's groups.
  static_assert(!kInvariant || Format::kGroups >= 8, "a run of steps must be a whole group");

  static constexpr bool kSparing = kTight && kFolds == 2;  // A fused norm leaves few registers.

  // A lane holds two of the mma's values of n, which are two folds when x has a single row. The
  // lane reads the fields of all their groups at once, unless registers are short.
  static constexpr int kLaneGroups = kWidth == 1 ? 2 * kFoldGroups : kFoldGroups;
  static constexpr int kGroupsPerRead = math::min(kLaneGroups, kSparing ? 2 : kTight ? 4 : 16);
  static_assert(kWidth > 1 || kGroupsPerRead == kLaneGroups, "two folds share one read");

  // A chain is the mmas on one accumulator, and each waits for the one before. To keep chains
  // short, a long group is cut into runs of steps, and many folds are spread over two chains.
  static constexpr int kRunSteps = math::min(kGroupSteps, 4);
  static constexpr int kChains = kFolds * kRunSteps > 8 ? 2 : 1;

  // A fragment holds code - pivot + kExcess. If the format has a shift, kExcess is a power of two,
  // or 0.
  static constexpr int kExcess = kCentred ? 0 : LaneCodes::template kBias<Operand> + Format::kPivot;
  static DEVICE constexpr int lift(int i) {
    return kCentred ? 1 : LaneCodes::template bias_lift<Operand>(i);
  }
  static DEVICE constexpr int level(int i) {
    return kExcess ? -kExcess - Format::kPivot * (lift(i) - 1) : 1;
  }

  // With kLends, each lane of a quad decodes only two groups, and the other lanes get their scales
  // by shuffles.
  static constexpr bool kLends =
      (Format::kShifted || Format::Scales::kCostly) && Format::kGroups == 8 && kFolds == 1;
  static constexpr bool kShiftsByMma = kLends && Format::kShifted;
  static constexpr bool kNeedsXSum = (kExcess || Format::kShifted) && !kShiftsByMma;

  // If a tile needs many loads, they are issued kPieceSteps steps at a time. NVRTC 12.9 to 13 would
  // otherwise hoist them all, and spill.
  static constexpr bool kCrowded =
      Format::kShifted && (kShiftsByMma ? kN8s > 1 || Format::kCodeBytes > 3072 : kRows >= 8);
  static constexpr int kPieceSteps = kTight ? 4 : kCrowded ? 8 : 16;

  u32 lane, pair, first_fold, in_fold[kFolds];
  typename Rows::Reader reader;
  Shared zeros;
  WeightFragment levels;

  // The codes' bias is cancelled along with the shifts.
  DEVICE void read_own_groups(const u8* fields, float* scales, float* shifts) const {
    typename Format::template Groups<2> groups;
    groups.read(fields, pair, lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = groups.scale_over(i, lift(i));
      if constexpr (kShiftsByMma)
        shifts[i] = kExcess ? ptx::fma(-kExcess, scales[i], groups.shift(i)) : groups.shift(i);
    }
  }

  static DEVICE void add_shifts(SumFragment& sums, const SumFragment& shifted) {
    if constexpr (Format::kShifted)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        multiply_add(sums.value[i], shifted.value[i], kShiftsByMma ? 1 : 1.f / level(0));
  }

  // A whole warp calls this. Every lane gets the sum of its half of the tile: see rows.cuh.
  static DEVICE SumFragment add_pairs(SumFragment (&pairs)[kPairs]) {
#pragma unroll
    for (int apart = 1; apart < kPairs; apart *= 2)
#pragma unroll
      for (int i = 0; i < kPairs; i += 2 * apart) add_to(pairs[i], pairs[i + apart]);
    float* const values = pairs[0].value;
#pragma unroll
    for (int i = 0; i < 4; i += kWidth == 1 ? 2 : 1) {
      if (kWidth == 1 && kFoldGroups > 1) values[i] = ptx::add(values[i], values[i + 1]);
      if (kFolds > 2) values[i] = ptx::add(values[i], __shfl_xor_sync(~0u, values[i], 1));
    }
    return pairs[0];
  }

  // A whole warp calls this.
  static DEVICE float borrow(const float* scales, int group, int half) {
    return float_from_quad(scales[group % 2 * 2 + half], group / 2);
  }

  static DEVICE WeightFragment fragment(const LaneCodes& codes, int step) {
    WeightFragment w;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if constexpr (kCentred)
        w.word[i] = codes.template centred<Operand>(
            step, i, LaneCodes::template minus<Operand>(Format::kPivot, i));
      else w.word[i] = codes.template biased<Operand>(step, i);
    return w;
  }

  DEVICE void load(TokenFragment (&x)[kFoldSteps], int step, Shared stage) const {
    if (step % 2 == 0) reader.load(x[step], x[step + 1], step, stage);
  }

  static DEVICE void multiply_add(float& sum, float a, float b) { sum = ptx::fma(a, b, sum); }
};

template <class Format, class Rows, bool kTight, bool kStepped>
struct TileChoice {
  using Tile = GroupedTile<Format, Rows, kTight>;
};

template <class Format, class Rows, bool kTight>
struct TileChoice<Format, Rows, kTight, true> {
  using Tile = SteppedTile<Format, Rows>;
};

template <class Format, class Rows, bool kTight>
using MatvecTile = typename TileChoice<Format, Rows, kTight,
                                       Rows::kFolds == 1 && suits_stepped_tile<Format>()>::Tile;
