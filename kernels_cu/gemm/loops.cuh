// The GEMM's main loops: one consumer warp's way from the two rings to its sums.
#pragma once
#include "gemm/weights.cuh"
#include "gemm/x.cuh"

template <int kStrips>
struct GemmStream {
  Ring weights, x;
  u32 tiles_at;  // Of this warp, in a slot.
  int columns;
  int way, ways;  // This many warps share the strips, and take turns along K.
  float gain[kStrips];

  // For a warp with nothing to multiply, and no other ways.
  DEVICE void skip() {
#pragma unroll 1
    for (int unit = 1; unit <= columns * kTileUnits; ++unit) {
      x.wait_until_full(), x.release(), x.advance();
      if (unit % kTileUnits == 0) weights.wait_until_full(), weights.release(), weights.advance();
    }
  }
};

// Tensor cores cut their sums short where they should round, and over a long K that adds up. For
// float32, the sums move on to a properly rounded total after every column.
template <int kStrips, int kOctets>
DEVICE void move_sums(SumFragment (&from)[kStrips][kOctets], SumFragment (&to)[kStrips][kOctets]) {
#pragma unroll
  for (int i = 0; i < kStrips * kOctets * 4; ++i) {
    float& part = from[i / 4 / kOctets][i / 4 % kOctets].value[i % 4];
    float& total = to[i / 4 / kOctets][i / 4 % kOctets].value[i % 4];
    total = ptx::add(total, part), part = 0;
  }
}

// mma.sync, for every card and every type. Its ways take turns by units, which needs less memory.
template <class WeightFormat, class XNumber, int kXRows, int kWarpStrips>
struct MmaLoop {
  using Format = WeightFormat;
  using Number = XNumber;
  static constexpr int kRows = kXRows, kStrips = kWarpStrips;
  static constexpr bool kWaysShareTiles = true;
  using Sums = SumFragment[kStrips][kRows / 8];

  static DEVICE void give_registers() {}
  static DEVICE void take_registers() {}

  // The planner gives x a multiple of `ways` slots, so a warp sees every lap of the slots it uses.
  static DEVICE void run(Sums& totals, GemmStream<kStrips>& stream, u32 lane) {
    Sums recent = {};
    Sums& sums = Number::kTerms > 1 ? recent : totals;
    const u32 line = ptx::keep(place_in_x_slot(lane % 8, lane / 8 * 8));
    stream.x.advance(stream.way);
#pragma unroll 1
    for (int column = 0; column < stream.columns; ++column, stream.weights.advance()) {
      const u8* tiles = ptx::pointer(stream.weights.data() + stream.tiles_at);
      Dequantizer<Format, Number> weights[kStrips];
      stream.weights.wait_until_full();
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        weights[i].read_groups(tiles + i * Format::kTileBytes, lane, stream.gain[i]);
#pragma unroll 1
      for (int unit = stream.way; unit < kTileUnits; unit += stream.ways) {
#pragma unroll
        for (int i = 0; i < kStrips; ++i)
          weights[i].read_codes(tiles + i * Format::kTileBytes, lane, unit);
        stream.x.wait_until_full();
#pragma unroll
        for (int step = 0; step < kUnitSteps; step += 2) {
          if (kRows * kStrips > 96 && step > 0) ptx::hold_loads(lane / kLanes);
          multiply_two_steps(sums, weights, unit, step,
                             stream.x.data() + (line ^ 2 * step * kStepK));
        }
        stream.x.release();
        stream.x.advance(stream.ways);
      }
      stream.weights.release();
      if constexpr (Number::kTerms > 1) move_sums(sums, totals);
    }
  }

  static DEVICE void multiply_two_steps(Sums& sums, Dequantizer<Format, Number>* weights, int unit,
                                        int step, Shared line) {
    WeightFragment w[2][kStrips][Number::kTerms];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i)
      weights[i / 2].convert(w[i % 2][i / 2], unit, step + i % 2);
#pragma unroll
    for (int octet = 0; octet < kRows / 8; ++octet) {
      TokenFragment x[2];
      ptx::load_matrices(x[0], x[1], line + octet * 8 * kXRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i)
#pragma unroll
        for (const WeightFragment& term : w[i % 2][i / 2])
          sums[i / 2][octet] = Number::Operand::mma(term, x[i % 2], sums[i / 2][octet]);
    }
  }
};

// wgmma, for sm_90a. Four warps multiply their strips together, while each of them dequantizes the
// next steps. Its ways take turns by columns. With kRegisters, consumers take that many each.
template <class WeightFormat, class XNumber, int kXRows, int kRegisters>
struct WgmmaLoop {
  using Format = WeightFormat;
  using Number = XNumber;
  static constexpr int kRows = kXRows, kStrips = 1;
  static constexpr bool kWaysShareTiles = false;
  static_assert(Number::kTerms == 1);
  using Sums = SumFragment[1][kRows / 8];

  // Started together. Where sums and scales leave no room for two, the compiler would make every
  // wgmma wait for the one before.
  static constexpr int kSteps = Format::kGroups > 8 && kRegisters == kRows / 2 + 48 ? 1 : 2;

  static DEVICE void give_registers() {
    if constexpr (kRegisters) ptx::shrink_registers<32>();
  }
  static DEVICE void take_registers() {
    if constexpr (kRegisters) ptx::grow_registers<kRegisters>();
  }

  // The planner gives both rings room for a multiple of `ways` whole columns.
  static DEVICE void run(Sums& sums, GemmStream<1>& stream, u32 lane) {
    stream.weights.advance(stream.way), stream.x.advance(stream.way * kTileUnits);
    Ring x_before = stream.x;
#pragma unroll 1
    for (int column = stream.way; column < stream.columns; column += stream.ways) {
      const u8* tile = ptx::pointer(stream.weights.data() + stream.tiles_at);
      Dequantizer<Format, Number> weights;
      stream.weights.wait_until_full();
      weights.read_groups(tile, lane, stream.gain[0]);
#pragma unroll
      for (int step = 0; step < kTileK / kStepK; step += kSteps) {
        const int unit = step / kUnitSteps;
        const bool new_unit = step % kUnitSteps == 0;
        if (new_unit) weights.read_codes(tile, lane, unit);
        WeightFragment w[kSteps][1];
#pragma unroll
        for (int i = 0; i < kSteps; ++i) weights.convert(w[i], unit, step + i);

        if (new_unit) stream.x.ahead(unit).wait_until_full();
        start_steps(sums[0], w, stream.x.data(), step);
        ptx::wgmma_wait<1>();
        // Only now has the last product of the unit before finished reading its x.
        if (new_unit) {
          if (unit > 0 || column > stream.way) x_before.release();
          x_before = stream.x.ahead(unit);
        }
      }
      stream.weights.release();
      stream.weights.advance(stream.ways), stream.x.advance(stream.ways * kTileUnits);
    }
    ptx::wgmma_wait<0>();
    if (stream.columns > stream.way) x_before.release();
#pragma unroll
    for (SumFragment& sum : sums[0]) ptx::pin(sum);
  }

  static DEVICE void start_steps(SumFragment (&sums)[kRows / 8], WeightFragment (&w)[kSteps][1],
                                 Shared x, int step) {
    const int at = step / kUnitSteps * kRows * kXRowBytes + step % kUnitSteps * 2 * kStepK;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) ptx::pin(w[i][0]);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      Number::wgmma(sums, w[i][0], ptx::describe(x, at + i * 2 * kStepK));
    ptx::wgmma_commit();
  }
};
