// Dequantizes rows of a tiled weight into a dense array: all of them, or those that ids name.
#pragma once
#include "common/strided.cuh"
#include "format/format.cuh"

struct DequantizeArguments {
  Strided ids;
  const u8* tiles;
  // With act-order, this gives each stored column's true column, which for padding lies beyond the
  // row.
  const u16* sources;
  u8* dense;  // (rows, dense_k), contiguous.
  i64 rows;
  int channels, k, dense_k;
  int id_bytes;  // It is 0 if there are no ids.
};

using UnitWeights = float[4 * kUnitSteps][2];  // A lane's 16 k of a unit, for both of its channels.

// `weight` takes the step, and the word and the shift in that step's fragment.
template <class Weight>
DEVICE void fill(UnitWeights& weights, Weight weight) {
#pragma unroll
  for (int i = 0; i < 4 * kUnitSteps; ++i)
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights[i][half] = weight(i / 4, i % 4 / 2 * 2 + half, 16 * (i % 2));
}

template <class Format>
DEVICE void read_unit(UnitWeights& weights, TileSource tile, int pair, int quad, int unit) {
  if constexpr (Format::kIsFloat) {
    fill(weights, [&](int step, int word, int shift) {
      const WeightFragment fragment =
          Format::read(tile.codes, 4 * pair + quad, unit * kUnitSteps + step);
      return Format::Weight::widen(fragment.word[word] >> shift);
    });
  } else {
    typename Format::LaneCodes codes;
    typename Format::template Groups<ceil_div(kUnitK, Format::kGroupK)> groups;
    codes.read(tile.codes, 4 * pair + quad, unit);
    groups.read(tile.fields, pair, unit * kUnitK / Format::kGroupK);
    fill(weights, [&](int step, int word, int shift) {
      const float value = codes.exact(step, word, shift / 16);
      return groups.weight(step * kStepK / Format::kGroupK * 2 + word % 2, value);
    });
  }
}

// Run i is the four columns from first + i * kStepK on.
template <class Number>
DEVICE void store_runs(const DequantizeArguments& a, const float (&runs)[kUnitSteps][4], i64 row,
                       int first) {
  using Storage = typename Number::Storage;
  struct alignas(4 * sizeof(Storage)) Run {
    Storage values[4];
  };
  Storage* const dense = (Storage*)a.dense + row * a.dense_k;
  const bool is_plain = !a.sources && a.k % 4 == 0 && (u64)dense % sizeof(Run) == 0;
#pragma unroll
  for (int step = 0; step < kUnitSteps; ++step) {
    const int k = first + step * kStepK;
    Run run;
#pragma unroll
    for (int i = 0; i < 4; ++i) run.values[i] = Number::round(runs[step][i]);
    if (is_plain) {
      if (k < a.k) *(Run*)(dense + k) = run;
      continue;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (k + i < a.k)
        if (const int to = a.sources ? a.sources[k + i] : k + i; to < a.dense_k)
          dense[to] = run.values[i];
  }
}

// Four threads write one unit of a row. Each reads the codes of one lane of an mma's quad.
template <class Format, class Number>
__global__ void dequantize(const __grid_constant__ DequantizeArguments a) {
  const int k_tiles = ceil_div(a.k, kTileK), quad = threadIdx.x % 4,
            unit = threadIdx.x / 4 % kTileUnits;
  // Threads past the last row repeat it, since their warp's shuffles need them.
  const u64 piece = math::min<i64>(((i64)blockIdx.x * blockDim.x + threadIdx.x) / (4 * kTileUnits),
                                   a.rows * k_tiles - 1);
  const i64 row = piece / u32(k_tiles);

  const u32 matrix = a.id_bytes ? 0 : u64(row) / u32(a.channels);
  const i64 id = a.id_bytes ? read_id(a.ids[row], a.id_bytes) : row - (i64)matrix * a.channels;
  const bool valid = id >= 0 && id < a.channels;
  const int channel = valid ? id : 0, pair = channel % kStripChannels / 2,
            k_tile = piece - row * k_tiles;
  const Strip strip{a.tiles, u32(channel / kStripChannels),
                    u32(ceil_div(a.channels, kStripChannels)), matrix};
  UnitWeights both;
  read_unit<Format>(both, find_source<Format>(strip, k_tile, k_tiles), pair, quad, unit);

  // A lane has two neighbouring k of every eight. Neighbouring lanes trade these, so that each has
  // runs of four, and a quad's store fills whole sectors.
  float runs[kUnitSteps][4];
#pragma unroll
  for (int i = 0; i < 2 * kUnitSteps; ++i) {
    const auto own = [&](int at) {
      return !valid ? not_a_number() : channel % 2 ? both[at][1] : both[at][0];
    };
    const float early = own(i / 2 * 4 + i % 2), late = own(i / 2 * 4 + 2 + i % 2);
    const float other = __shfl_xor_sync(~0u, quad % 2 ? early : late, 1);
    runs[i / 2][i % 2] = quad % 2 ? other : early, runs[i / 2][2 + i % 2] = quad % 2 ? late : other;
  }
  store_runs<Number>(a, runs, row, k_tile * kTileK + unit * kUnitK + quad % 2 * 8 + quad / 2 * 4);
}
