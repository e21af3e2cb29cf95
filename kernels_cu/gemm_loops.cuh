// The GEMM's main loops: one consumer warp's way from the two rings to its sums.
#pragma once
#include "gemm_weights.cuh"
#include "ring.cuh"

// A slot of x holds a unit of each row, in wgmma's 128-byte swizzle, which also suits ldmatrix.
constexpr int kXRowBytes = 2 * kUnitK;

DEVICE u32 place_in_x_slot(u32 row, u32 k) { return row * kXRowBytes + (2 * k ^ row % 8 * 16); }

template <int kStrips>
struct GemmStream {
  Ring weights, x;
  u32 tiles_at;  // Of this warp, in a slot.
  int columns;
  int way, ways;  // The warp takes units way, way + ways, and so on.
  float gain[kStrips];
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

// mma.sync, for every card and every type.
template <class WeightFormat, class XNumber, int kXRows, int kWarpStrips>
struct MmaLoop {
  using Format = WeightFormat;
  using Number = XNumber;
  static constexpr int kRows = kXRows, kStrips = kWarpStrips;
  static constexpr bool kWays = true;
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
      stream.weights.wait_until_full();
#pragma unroll 1
      for (int unit = stream.way; unit < kTileUnits; unit += stream.ways) {
        Dequantizer<Format, Number, 1> weights[kStrips];
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          const u8* tile =
              ptx::pointer(stream.weights.data() + stream.tiles_at) + i * Format::kTileBytes;
          weights[i].read_groups(tile, lane, unit);
          weights[i].read_codes(tile, lane, unit);
        }
        stream.x.wait_until_full();
#pragma unroll
        for (int step = 0; step < kUnitSteps; step += 2) {
          if (kRows * kStrips > 96 && step > 0) ptx::hold_loads(lane / kLanes);
          multiply_two_steps(sums, weights, stream.gain, step,
                             stream.x.data() + (line ^ 2 * step * kStepK));
        }
        stream.x.release(lane);
        stream.x.advance(stream.ways);
      }
      stream.weights.release(lane);
      if constexpr (Number::kTerms > 1) move_sums(sums, totals);
    }
  }

  static DEVICE void multiply_two_steps(Sums& sums, const Dequantizer<Format, Number, 1>* weights,
                                        const float* gain, int step, Shared line) {
    WeightFragment w[2][kStrips][Number::kTerms];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i)
      weights[i / 2].convert(w[i % 2][i / 2], step + i % 2, gain[i / 2]);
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
// next two steps.
template <class WeightFormat, class XNumber, int kXRows, int kWarpStrips>
struct WgmmaLoop {
  using Format = WeightFormat;
  using Number = XNumber;
  static constexpr int kRows = kXRows, kStrips = kWarpStrips;
  static constexpr bool kWays = false;
  static_assert(Number::kTerms == 1);
  using Sums = SumFragment[kStrips][kRows / 8];

  // Two strips' sums need more than an even share among three warpgroups, which is 168.
  static DEVICE void give_registers() {
    if constexpr (kStrips > 1) ptx::shrink_registers<40>();
  }
  static DEVICE void take_registers() {
    if constexpr (kStrips > 1) ptx::grow_registers<232>();
  }

  // Reading the fields of a whole tile at once saves instructions, and costs registers.
  static constexpr int kUnitsPerRead = Format::kFieldBytes * kStrips <= 320 ? kTileUnits : 1;

  static DEVICE void run(Sums& sums, GemmStream<kStrips>& stream, u32 lane) {
    Ring x_in_use = stream.x;
#pragma unroll 1
    for (int column = 0; column < stream.columns; ++column, stream.weights.advance()) {
      stream.weights.wait_until_full();
      Dequantizer<Format, Number, kUnitsPerRead> weights[kStrips];
#pragma unroll
      for (int step = 0; step < kTileK / kStepK; step += 2) {
        const int unit = step / kUnitSteps;
        const bool new_unit = step % kUnitSteps == 0;
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          const u8* tile =
              ptx::pointer(stream.weights.data() + stream.tiles_at) + i * Format::kTileBytes;
          if (new_unit && unit % kUnitsPerRead == 0) weights[i].read_groups(tile, lane, unit);
          if (new_unit) weights[i].read_codes(tile, lane, unit);
          WeightFragment w[2][1];
#pragma unroll
          for (int j = 0; j < 2; ++j)
            weights[i].convert(w[j], step % (kUnitsPerRead * kUnitSteps) + j, stream.gain[i]);

          if (new_unit && i == 0) stream.x.wait_until_full();
          start_two_steps(sums[i], w, stream.x.data(), step % kUnitSteps);
          ptx::wgmma_wait<1>();
          // Only now has the last product of the unit before finished reading its x.
          if (new_unit && i == 0) {
            if (unit > 0 || column > 0) x_in_use.release(lane);
            x_in_use = stream.x;
          }
        }
        if (!new_unit) stream.x.advance();
      }
      stream.weights.release(lane);
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& strip : sums)
#pragma unroll
      for (SumFragment& sum : strip) ptx::pin(sum);
  }

  static DEVICE void start_two_steps(SumFragment (&sums)[kRows / 8], WeightFragment (&w)[2][1],
                                     Shared x, int step) {
    ptx::pin(w[0][0]), ptx::pin(w[1][0]);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) Number::wgmma(sums, w[i][0], ptx::describe(x, step + i));
    ptx::wgmma_commit();
  }
};
