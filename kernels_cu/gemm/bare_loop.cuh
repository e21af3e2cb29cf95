// The GEMM's main loop for up to 64 rows of x and weights that are a scale times an integer, on
// sm_90a. With so few rows, dequantizing every weight costs more than scaling every group's sums.
// So wgmma multiplies the unscaled ("bare") integers, as the matvec does, and no weight is rounded.
//
// Formats with an offset do not use this loop: they would need the sums of x too, which cost as
// much as the loop saves.
#pragma once
#include "gemm/loops.cuh"

template <class WeightFormat, class XNumber, int kXRows, int kRegisters, int kProducerRegisters>
struct BareLoop : DonatingLoop<kRegisters, kProducerRegisters> {
  using Format = WeightFormat;
  using Number = XNumber;
  static constexpr int kRows = kXRows, kStrips = 1;
  static constexpr bool kIsWgmma = true, kSplitsK = true, kIsCrowded = false;
  static_assert(Format::kScaledIntegers && Number::kTerms == 1, "integers must be exact operands");
  static_assert(Format::kGroupK >= 2 * kStepK, "a batch of two steps lies in one group");
  using Sums = SumFragment[1][kRows / 8];

  // The planner gives both pipelines room for a multiple of `warp_splits` whole k tiles.
  template <int kUsed>
  static DEVICE void run(Sums& all_sums, GemmStream<1>& stream, u32) {
    SumFragment sums[kUsed / 8] = {}, group_sums[kBuffers][kUsed / 8] = {};
    stream.weights.advance(stream.warp_rank);
    stream.x.advance(stream.warp_rank * kTileUnits);
#pragma unroll 1
    for (int k_tile = stream.warp_rank; k_tile < stream.k_tiles; k_tile += stream.warp_splits) {
      stream.weights.wait_until_full();  // The tile has landed.
      multiply_tile(sums, group_sums, stream);
      stream.weights.advance(stream.warp_splits);
      stream.x.advance(stream.warp_splits * kTileUnits);
    }
#pragma unroll
    for (int n8 = 0; n8 < kUsed / 8; ++n8) all_sums[0][n8] = sums[n8];
  }

 private:
  using LaneCodes = typename Format::LaneCodes;
  static constexpr int kGroupSteps = Format::kGroupK / kStepK;
  static constexpr int kUnitGroups = (kUnitK + Format::kGroupK - 1) / Format::kGroupK;

  // If a group is a single batch of wgmmas, there are two buffers, so that one group's sums can be
  // scaled while the next group's are computed.
  static constexpr int kBuffers = kGroupSteps == 2 ? 2 : 1;

  // The decoded groups of one unit. Each lane of a quad decodes one unit, and the other lanes get
  // its values by shuffles.
  struct Decoded {
    u32 scale[2 * kUnitGroups], minus[2 * kUnitGroups];

    DEVICE Decoded(const u8* tile, u32 lane, float gain) {
      constexpr float kUnit = LaneCodes::template kCentredUnit<Number>;
      typename Format::template Groups<kUnitGroups> groups;
      groups.read(tile + Format::kCodeBytes, lane / 4, lane % 4 * kUnitK / Format::kGroupK);
#pragma unroll
      for (int i = 0; i < 2 * kUnitGroups; ++i) {
        scale[i] = __float_as_uint(groups.scale.times(i, gain / kUnit));
        minus[i] = LaneCodes::template minus<Number>(groups.zero[i], i);
      }
    }
  };

  // Each batch is two steps. The next batch's codes are unpacked while one runs.
  template <int kN8s>
  static DEVICE void multiply_tile(SumFragment (&sums)[kN8s],
                                   SumFragment (&group_sums)[kBuffers][kN8s],
                                   GemmStream<1>& stream) {
    const u8* tile = ptx::pointer(stream.weights.data() + stream.tile_at[0]);
    const Decoded decoded(tile, stream.source_lane[0], stream.gain[0]);
    LaneCodes codes;
    u32 minus[2];
#pragma unroll
    for (int step = 0; step < kTileK / kStepK; step += 2) {
      const int unit = step / kUnitSteps, batch = step / 2;
      const bool new_unit = step % kUnitSteps == 0, new_group = step % kGroupSteps == 0;
      if (new_unit) codes.read(tile, stream.source_lane[0], unit);
#pragma unroll
      for (int half = 0; half < 2 && new_group; ++half)
        minus[half] = Format::kShifted ? lend(decoded.minus, step, half) : decoded.minus[half];
      WeightFragment w[2];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        w[i / 4].word[i % 4] =
            codes.template centred<Number>(step % kUnitSteps + i / 4, i % 4, minus[i % 2]);
      if (new_unit) stream.x.ahead(unit).wait_until_full();  // Unpacking codes needs no x.

      const bool ends_group = new_group && step > 0;
      if (kBuffers == 1 && ends_group) add_group<0>(sums, group_sums[0], decoded, step - 1);
      start_batch(group_sums[batch % kBuffers], w, new_group, stream.x.data(), step);
      if (kBuffers > 1 && ends_group)
        add_group<1>(sums, group_sums[(batch - 1) % kBuffers], decoded, step - 1);
      if (!new_group) ptx::wgmma_wait<1>();  // In every case, the previous batch is now done,
      if (new_unit && unit > 0) stream.x.ahead(unit - 1).release();  // and has read its x.
    }
    stream.weights.release();  // wgmma takes the weights from registers.
    add_group<0>(sums, group_sums[kBuffers - 1], decoded, kTileK / kStepK - 1);
    stream.x.ahead(kTileUnits - 1).release();
  }

  template <int kN8s>
  static DEVICE void start_batch(SumFragment (&sums)[kN8s], WeightFragment (&w)[2], bool from_zero,
                                 Shared x, int step) {
    const int at = step / kUnitSteps * kRows * kXRowBytes + step % kUnitSteps * 2 * kStepK;
    ptx::pin(w[0]), ptx::pin(w[1]);
    ptx::wgmma_fence();  // wgmma must see the registers that were just written.
    if (from_zero) Number::template wgmma<false>(sums, w[0], ptx::describe(x, at));
    else Number::wgmma(sums, w[0], ptx::describe(x, at));
    Number::wgmma(sums, w[1], ptx::describe(x, at + 2 * kStepK));
    ptx::wgmma_commit();
  }

  // A whole warp calls this. It fetches the value for a step's group from the lane that decoded it.
  static DEVICE u32 lend(const u32 (&values)[2 * kUnitGroups], int step, int half) {
    const int group = step % kUnitSteps * kStepK / Format::kGroupK;
    return ptx::from_quad(values[2 * group + half], step / kUnitSteps);
  }

  // Scales a group's sums and adds them. kRunning batches have been issued since the group's last
  // one.
  template <int kRunning, int kN8s>
  static DEVICE void add_group(SumFragment (&sums)[kN8s], SumFragment (&group_sums)[kN8s],
                               const Decoded& decoded, int last_step) {
    const u32 scales[2] = {lend(decoded.scale, last_step, 0), lend(decoded.scale, last_step, 1)};
    ptx::wgmma_wait<kRunning>();  // The group's sums are complete.
#pragma unroll
    for (int n8 = 0; n8 < kN8s; ++n8) {
      ptx::pin(group_sums[n8]), ptx::pin(sums[n8]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[n8].value[i] =
            ptx::fma(F32::widen(scales[i / 2]), group_sums[n8].value[i], sums[n8].value[i]);
    }
  }
};
