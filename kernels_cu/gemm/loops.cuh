// The GEMM's main loops, in which one consumer warp drains the two pipelines into its sums.
//
//   run<kUsed>()  multiplies the first kUsed of an output tile's rows
//   kIsWgmma      whether wgmma reads x, or else ldmatrix
//   kSplitsK      whether the warps of a block can split K
//   kIsCrowded    whether its sums take so many registers that other values must be recomputed
#pragma once
#include "gemm/factored.cuh"
#include "gemm/weights.cuh"
#include "gemm/x.cuh"

template <int kStrips>
struct GemmStream {
  Pipeline weights, x;
  u32 tile_at[kStrips], source_lane[kStrips];  // What this lane reads of a stage: see strips.cuh.
  int k_tiles;
  int warp_rank, warp_splits;  // Split-K among the warps that share these strips.
  float gain[kStrips];
  bool is_tight;  // Whether the kernel around the loop leaves it few registers.

  // Releases an output tile's stages unread. It is for a warp that has nothing to multiply, and on
  // which no other warp's wgmma or reduction depends.
  DEVICE void skip() {
#pragma unroll 1
    for (int unit = 1; unit <= k_tiles * kTileUnits; ++unit) {
      pass(x);
      if (unit % kTileUnits == 0) pass(weights);
    }
  }

  static DEVICE void pass(Pipeline& pipeline) {
    pipeline.idle_until_full();  // An earlier release could count towards the previous phase.
    pipeline.release();          // The producer waits for every consumer.
    pipeline.advance();
  }
};

// Tensor cores truncate their sums instead of rounding them, and over a long K that error adds up.
// For float32, the sums move on to a properly rounded total after every k tile.
template <int kN8s>
DEVICE void move_sums(SumFragment (&from)[kN8s], SumFragment* to) {
#pragma unroll
  for (int n8 = 0; n8 < kN8s; ++n8) add_to(to[n8], from[n8]), from[n8] = {};
}

// The main loop with mma.sync, which serves every card.
template <class Weights, int kXRows, int kWarpStrips>
struct MmaLoop {
  using Format = typename Weights::Format;
  using Number = typename Weights::Number;
  static constexpr int kRows = kXRows, kStrips = kWarpStrips;
  static constexpr bool kIsWgmma = false, kSplitsK = false, kIsCrowded = kRows * kStrips > 96;
  using Sums = SumFragment[kStrips][kRows / 8];

  static DEVICE void give_registers() {}
  static DEVICE void take_registers() {}

  // The planner gives x room for whole k tiles.
  template <int kUsed>
  static DEVICE void run(Sums& totals, GemmStream<kStrips>& stream, u32 lane) {
    Sums recent = {};
#pragma unroll
    for (int i = 0; i < kStrips * kRows / 8; ++i) totals[i % kStrips][i / kStrips] = {};
    Sums& sums = Number::kTerms > 1 ? recent : totals;
    Weights weights[kStrips];
    const auto start_spans = [&](int unit) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) weights[i].start_span(sums[i], unit);
    };
    const u32 line = ptx::keep(offset_in_x_stage(lane % 8, lane / 8 * 8));
#pragma unroll 1
    for (int k_tile = 0; k_tile < stream.k_tiles; ++k_tile) {
      const u8* tiles = ptx::pointer(stream.weights.data());
      stream.weights.wait_until_full();  // The tiles have landed.
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        weights[i].read_groups(tiles + stream.tile_at[i], stream.source_lane[i], stream.gain[i]);
      if (Weights::kSpanUnits == kTileUnits) start_spans(0);
#pragma unroll(kUnrolled)
      for (int unit = 0; unit < kTileUnits; ++unit) {
#pragma unroll
        for (int i = 0; i < kStrips; ++i)
          weights[i].read_codes(tiles + stream.tile_at[i], stream.source_lane[i], unit);
        const Pipeline x = stream.x.ahead(unit);
        x.wait_until_full();  // This wait comes late, since reading the codes needs no x.
        if (kHasShortSpans && Weights::starts_span(unit)) start_spans(unit);
#pragma unroll
        for (int step = 0; step < kUnitSteps; step += 2)
          multiply_two_steps<kUsed>(sums, weights, unit, unit % kUnrolled * kUnitSteps + step,
                                    x.data() + (line ^ 2 * step * kStepK));
        x.release();  // The producer may fill the stage again.
      }
      stream.weights.release();  // The producer may fill the stage again.
      stream.weights.advance();
      stream.x.advance(kTileUnits);
      if constexpr (Number::kTerms > 1)
#pragma unroll
        for (int i = 0; i < kStrips; ++i) move_sums(sums[i], totals[i]);
    }
#pragma unroll
    for (int i = 0; i < kStrips; ++i) weights[i].finish(sums[i]);
  }

 private:
  // Spans within a tile are cheap only if their rescaling can be interleaved with the products.
  static constexpr bool kHasShortSpans = Weights::kSpanUnits % kTileUnits != 0;
  static constexpr int kUnrolled = kHasShortSpans ? kTileUnits : 1;
  // A crowded loop loads this many n8s of x at a time.
  static constexpr int kN8sAtOnce = kHasShortSpans ? 8 : 4;

  template <int kUsed>
  static DEVICE void multiply_two_steps(Sums& sums, Weights* weights, int unit, int step,
                                        Shared line) {
    WeightFragment w[2][kStrips][Number::kTerms];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i)
      weights[i / 2].convert(w[i % 2][i / 2], unit, step + i % 2);
#pragma unroll
    for (int n8 = 0; n8 < kUsed / 8; ++n8) {
      // The compiler moves no load across __syncwarp. Without it, it hoists so many that it spills.
      if (kIsCrowded && n8 % kN8sAtOnce == 0 && n8 + step % kUnitSteps > 0) __syncwarp();
      TokenFragment x[2];
      ptx::load_matrices(x[0], x[1], line + n8 * 8 * kXRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i)
#pragma unroll
        for (const WeightFragment& term : w[i % 2][i / 2])
          sums[i / 2][n8] = Number::Operand::mma(term, x[i % 2], sums[i / 2][n8]);
    }
  }
};

// The producers give up registers (setmaxnreg, on sm_90a), so that each consumer thread has
// kRegisters.
template <int kRegisters, int kProducerRegisters>
struct DonatingLoop {
  static DEVICE void give_registers() { ptx::shrink_registers<kProducerRegisters>(); }
  static DEVICE void take_registers() { ptx::grow_registers<kRegisters>(); }
};

// The main loop with wgmma, for sm_90a. Four warps multiply their strips together, while each of
// them dequantizes the next steps. Warps split K by k tiles. kSteps wgmmas are issued as one batch.
template <class Weights, int kXRows, int kRegisters, int kProducerRegisters, int kSteps>
struct WgmmaLoop : DonatingLoop<kRegisters, kProducerRegisters> {
  using Format = typename Weights::Format;
  using Number = typename Weights::Number;
  static constexpr int kRows = kXRows, kStrips = 1;
  static constexpr bool kIsWgmma = true, kSplitsK = true, kIsCrowded = false;
  using Sums = SumFragment[1][(kRows + 31) / 32 * 4];  // The size is rounded up to whole pieces.

  // The planner gives both pipelines room for a multiple of `warp_splits` whole k tiles.
  template <int kUsed>
  static DEVICE void run(Sums& totals, GemmStream<1>& stream, u32) {
    SumFragment sums[kUsed / 8] = {};
#pragma unroll
    for (int n8 = 0; n8 < kUsed / 8; ++n8) totals[0][n8] = {};
    const u32 lane = stream.source_lane[0];
    stream.weights.advance(stream.warp_rank);
    stream.x.advance(stream.warp_rank * kTileUnits);
    Pipeline x_before = stream.x;
    Weights weights;
#pragma unroll 1
    for (int k_tile = stream.warp_rank; k_tile < stream.k_tiles; k_tile += stream.warp_splits) {
      const u8* tile = ptx::pointer(stream.weights.data() + stream.tile_at[0]);
      stream.weights.wait_until_full();  // The tile has landed.
      // Where registers are short, the fields' addresses are recomputed for each tile and not kept.
      const bool finds_fields_anew = stream.is_tight && Weights::kSpanUnits > 0;
      weights.read_groups(tile, finds_fields_anew ? ptx::keep(lane) : lane, stream.gain[0]);
#pragma unroll
      for (int step = 0; step < kTileK / kStepK; step += kSteps) {
        const int unit = step / kUnitSteps;
        const bool new_unit = step % kUnitSteps == 0;
        if (new_unit) weights.read_codes(tile, lane, unit);
        WeightFragment w[kSteps][Number::kTerms];
#pragma unroll
        for (int i = 0; i < kSteps; ++i) weights.convert(w[i], unit, step + i);

        // This wait comes late, since dequantizing needs no x.
        if (new_unit) stream.x.ahead(unit).wait_until_full();
        if (new_unit && Weights::starts_span(unit)) {
          wait_for(sums);  // The sums are about to be rescaled.
          weights.start_span(sums, unit);
          pin_all(sums);
        }
        start_steps(sums, w, stream.x.data(), step);
        ptx::wgmma_wait<1>();  // The batch before this one is done, and its registers are free.
        // Only now has the last product of the unit before finished reading its x.
        if (new_unit) {
          if (unit > 0 || k_tile > stream.warp_rank) x_before.release();
          x_before = stream.x.ahead(unit);
        }
      }
      stream.weights.release();  // wgmma takes the weights from registers.
      stream.weights.advance(stream.warp_splits);
      stream.x.advance(stream.warp_splits * kTileUnits);
      if constexpr (Number::kTerms > 1) wait_for(sums), move_sums(sums, totals[0]), pin_all(sums);
    }
    wait_for(sums);  // The sums are complete, and the last x has been read.
    if (stream.k_tiles > stream.warp_rank) x_before.release();
    weights.finish(sums);
    if constexpr (Number::kTerms == 1)
#pragma unroll
      for (int n8 = 0; n8 < kUsed / 8; ++n8) totals[0][n8] = sums[n8];
  }

 private:
  template <int kN8s>
  static DEVICE void wait_for(SumFragment (&sums)[kN8s]) {
    ptx::wgmma_wait<0>();
    pin_all(sums);
  }

  template <int kN8s>
  static DEVICE void start_steps(SumFragment (&sums)[kN8s],
                                 WeightFragment (&w)[kSteps][Number::kTerms], Shared x, int step) {
    const int at = step / kUnitSteps * kRows * kXRowBytes + step % kUnitSteps * 2 * kStepK;
#pragma unroll
    for (int i = 0; i < kSteps * Number::kTerms; ++i) ptx::pin(w[i % kSteps][i / kSteps]);
    ptx::wgmma_fence();  // wgmma must see the registers that were just written.
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
#pragma unroll
      for (const WeightFragment& term : w[i])
        Number::Operand::wgmma(sums, term, ptx::describe(x, at + i * 2 * kStepK));
    ptx::wgmma_commit();
  }
};
