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

// Four threads write one unit of a row. Each reads the codes of one lane of an mma's quad.
template <class Format, class Number>
__global__ void dequantize(const __grid_constant__ DequantizeArguments a) {
  const int k_tiles = ceil_div(a.k, kTileK), quad = threadIdx.x % 4,
            unit = threadIdx.x / 4 % kTileUnits;
  const i64 piece = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / (4 * kTileUnits),
            row = piece / k_tiles;
  if (row >= a.rows) return;

  const i64 id = a.id_bytes ? read_id(a.ids[row], a.id_bytes) : row % a.channels;
  const bool valid = id >= 0 && id < a.channels;
  const int channel = valid ? id : 0, pair = channel % kStripChannels / 2, k_tile = piece % k_tiles;
  const Strip strip{a.tiles, u32(channel / kStripChannels),
                    u32(ceil_div(a.channels, kStripChannels)),
                    u32(a.id_bytes ? 0 : row / a.channels)};
  const TileSource tile = find_source<Format>(strip, k_tile, k_tiles);
  auto* dense = (typename Number::Storage*)a.dense + row * a.dense_k;

  UnitWeights weights;
  read_unit<Format>(weights, tile, pair, quad, unit);
#pragma unroll
  for (int i = 0; i < 4 * kUnitSteps; ++i) {
    const int k = k_tile * kTileK + unit * kUnitK + i / 2 * 8 + 2 * quad + i % 2;
    const int to = a.sources && k < a.k ? a.sources[k] : k;
    const float weight = channel % 2 ? weights[i][1] : weights[i][0];
    if (k < a.k && to < a.dense_k) dense[to] = Number::round(valid ? weight : not_a_number());
  }
}
