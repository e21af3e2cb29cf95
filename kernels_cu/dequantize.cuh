// Tiles to a dense array, one warp for each tile.
#pragma once
#include "format.cuh"

struct DequantizeArguments {
  const u8* tiles;
  u8* dense;  // (matrices, channels, k), contiguous.
  i64 strips;
  int channels, k;
};

template <class Format, class Number>
__global__ void dequantize(const DequantizeArguments arguments) {
  const auto [tiles, dense, strips, channels, k] = arguments;
  const int lane = threadIdx.x % kLanes, pair = lane / 4, quad = lane % 4;
  const int columns = ceil_div(k, kTileK), matrix_strips = ceil_div(channels, kStripChannels);
  const i64 tile = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / kLanes;
  const i64 strip = tile / columns;
  if (strip >= strips) return;

  const int column = tile % columns;
  const int first_channel = strip % matrix_strips * kStripChannels + pair;
  auto* matrix = (typename Number::Storage*)dense + strip / matrix_strips * channels * k;
  const u8* source = tiles + strip * Format::strip_bytes(columns);
  typename Format::LaneCodes codes;

  constexpr int kUnitGroups = ceil_div(kUnitK, Format::kGroupK);
  typename Format::template Groups<kUnitGroups> groups;
#pragma unroll
  for (int step = 0; step < kTileK / kStepK; ++step) {
    const int group = step * kStepK / Format::kGroupK;
    if (step % kUnitSteps == 0) {
      codes.read(Format::codes_of(source, column), lane, step / kUnitSteps);
      groups.read(Format::fields_of(source, column), pair, group);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int word = i / 2, half = word % 2;
      const int channel = first_channel + 8 * half;
      const int at = column * kTileK + step * kStepK + 8 * (word / 2) + 2 * quad + i % 2;
      const float code = (u16)(codes.template biased<F16>(step % kUnitSteps, word) >> 16 * (i % 2));
      const float weight = groups.weight(2 * (group % kUnitGroups) + half, code);
      if (channel < channels && at < k) matrix[(i64)channel * k + at] = Number::round(weight);
    }
  }
}
