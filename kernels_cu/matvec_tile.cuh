// One warp's product of one tile with up to 16 rows of x.
//
// The tensor cores multiply x by the bare codes, and scales are applied to the fp32 sums of each
// group, so no weight is ever rounded:
//
//   sum(weight * x) = scale * sum((code - pivot) * x) + shift * sum(x)
//
// An mma has 8 token columns. With fewer rows than that, the tile's k is folded: fold f of row r
// takes column f * kWidth + r, and that column is fed zeros outside its fold. One accumulator then
// keeps several groups apart, and a lane decodes only the scales of its own columns. For two rows:
//
//   column    0     1     2       3       4        5        6        7
//   row       0     1     0       1       0        1        0        1
//   k         0..63       64..127         128..191          192..255
#pragma once
#include "format.cuh"

template <class Format, class Operand, int kRows, int kFolds>
struct MatvecTile {
  static constexpr int kOctets = ceil_div(kRows, 8);
  static constexpr int kWidth = 8 / kFolds;
  static_assert(kFolds == 1 || (kRows <= kWidth && kFolds <= Format::kGroups));

  // A slot of x has a line for each mma column. The padding spreads 8 lines over all banks.
  static constexpr int kFoldK = kTileK / kFolds;
  static constexpr int kLineBytes = 2 * kFoldK + 16;

  static DEVICE int place_in_slot(int row, int k) {
    return (k / kFoldK * kWidth + row) * kLineBytes + k % kFoldK * 2;
  }

  // Sums are stored as they lie in registers: [octet][lane].
  static constexpr int kSumFragments = kOctets * kLanes;

  static DEVICE float read_sum(const SumFragment* sums, int row, int channel) {
    float sum = 0;
#pragma unroll
    for (int fold = 0; fold < kFolds; ++fold) {
      const int column = fold * kWidth + row % 8;
      const SumFragment& held = sums[row / 8 * kLanes + channel % 8 * 4 + column / 2];
      sum = ptx::add(sum, held.value[channel / 8 * 2 + column % 2]);
    }
    return ptx::mul(sum, 1 / Operand::kUnit);
  }

  // Warp. `zeros` is a slot of x that holds only zeros.
  DEVICE MatvecTile(u32 lane, Shared zeros) : lane(lane) {
    const u32 line = kFolds > 1 ? lane % 8 : lesser<u32>(lane % 8, kRows - 1);
    line_at = ptx::keep(line * kLineBytes + lane / 8 * 16);
    zeros_line = ptx::keep(zeros + line_at);
    pair = ptx::keep(lane / 4);
    first_fold = kFolds > 1 ? ptx::keep(lane % 4 * 2 / kWidth) : 0;
#pragma unroll
    for (int fold = 0; fold < kFolds; ++fold) in_fold[fold] = ptx::keep(line / kWidth == fold);
    // Adding lane / 32, which is 0, hides that the four words are equal: they then stay in four
    // registers, and are not copied before every mma.
    u32 level = Operand::round(kLevel * Operand::kUnit, kLevel * Operand::kUnit) + lane / kLanes;
#pragma unroll
    for (u32& word : levels.word) word = level = ptx::keep(level);
  }

  // Warp.
  DEVICE void multiply(SumFragment (&result)[kOctets], const u8* tile, Shared x) const {
    SumFragment scaled[kOctets] = {}, shifted[kOctets] = {};
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece)
      multiply_piece(scaled, shifted, tile, x + line_at + piece * kPieceSteps * kStepBytes, piece);

#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      result[octet] = scaled[octet];
      if constexpr (Format::kShifted)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          multiply_add(result[octet].value[i], shifted[octet].value[i], 1.f / kLevel);
    }
  }

 private:
  static constexpr int kStepBytes = 2 * kStepK;
  static constexpr int kGroupSteps = Format::kGroupK / kStepK;
  static constexpr int kFoldGroups = Format::kGroups / kFolds;

  // A fold is unrolled whole, unless that would spill: the compiler hoists every load it can see.
  static constexpr int kPieces = kFolds == 1 && (kOctets > 1 || Format::kFieldBytes > 512) ? 2 : 1;
  static constexpr int kPieceSteps = kFoldK / kStepK / kPieces;
  static constexpr int kPieceGroups = ceil_div(kFoldGroups, kPieces);

  // Each mma in a chain waits for the one before it, so long groups are cut into runs, and many
  // folds share two chains.
  static constexpr int kRunSteps = lesser(kGroupSteps, 4);
  static constexpr int kChains = kFolds * kRunSteps > 8 ? 2 : 1;

  // What a fragment holds beyond code - pivot. With a shift it is a power of two, or 0.
  static constexpr int kExcess = Format::LaneCodes::template kBias<Operand> + Format::kPivot;
  static constexpr int kLevel = kExcess ? -kExcess : 1;
  static constexpr bool kNeedsXSum = kExcess || Format::kShifted;

  u32 lane, pair, first_fold, line_at, in_fold[kFolds];
  Shared zeros_line;
  WeightFragment levels;

  DEVICE void multiply_piece(SumFragment (&scaled)[kOctets], SumFragment (&shifted)[kOctets],
                             const u8* tile, Shared x, int piece) const {
    typename Format::LaneCodes codes[kTileUnits / kPieces];
#pragma unroll
    for (int unit = 0; unit < kTileUnits / kPieces; ++unit)
      codes[unit].read(tile, lane, piece * kTileUnits / kPieces + unit);

    // A lane has two columns, which for a single row are two folds.
    typename Format::template Groups<kPieceGroups * (kWidth == 1 ? 2 : 1)> groups;
    groups.read(tile + Format::kCodeBytes, pair, (first_fold + piece) * kFoldGroups / kPieces);

    TokenFragment whole[kOctets][kPieceSteps], masked[kFolds][kPieceSteps];
#pragma unroll
    for (int start = 0; start < kPieceSteps; start += kRunSteps)
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        // kLevel * sum(x): one product both cancels the codes' bias and serves the shift.
        SumFragment x_sum = {};
#pragma unroll
        for (int step = start; step < start + kRunSteps; ++step) {
          if (kFolds == 1 || kNeedsXSum) load(whole[octet], step, x + octet * 8 * kLineBytes);
          if (kNeedsXSum) x_sum = Operand::mma(levels, whole[octet][step], x_sum);
        }

        SumFragment dot[kChains] = {kExcess ? x_sum : SumFragment{}};
#pragma unroll
        for (int fold = 0; fold < kFolds; ++fold)
#pragma unroll
          for (int step = start; step < start + kRunSteps; ++step) {
            if (kFolds > 1) load(masked[fold], step, zeros_line + in_fold[fold] * (x - zeros_line));
            const int at = fold * kPieceSteps + step;
            dot[fold % kChains] = Operand::mma(
                codes[at / kUnitSteps].template fragment<Operand>(at % kUnitSteps),
                kFolds > 1 ? masked[fold][step] : whole[octet][step], dot[fold % kChains]);
          }

#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int group = start / kGroupSteps + (kWidth == 1 ? i % 2 * kFoldGroups : 0);
          const int at = 2 * group + i / 2;
#pragma unroll
          for (const SumFragment& chain : dot)
            multiply_add(scaled[octet].value[i], groups.scale[at], chain.value[i]);
          if (Format::kShifted)
            multiply_add(shifted[octet].value[i], groups.shift(at), x_sum.value[i]);
        }
      }
  }

  // One load brings two steps.
  static DEVICE void load(TokenFragment (&x)[kPieceSteps], int step, Shared line) {
    if (step % 2 == 0) ptx::load_matrices(x[step], x[step + 1], line + step * kStepBytes);
  }

  static DEVICE void multiply_add(float& sum, float a, float b) { sum = ptx::fma(a, b, sum); }
};
