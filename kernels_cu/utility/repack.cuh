// Moves one plane between the plain layout and the tiled one. That only permutes bits, so these
// kernels know no format: they follow a table from cuqmv/_formats/tile_layout.py.
#pragma once
#include "common/types.cuh"

struct RepackArguments {
  u8* plain;  // (matrices * channels, row_bytes)
  u8* tiled;  // The plane's start in the first tile.
  const u16* table;
  i64 strips, matrix_bytes, row_bytes;
  int channels, k_tiles;
  int tile_stride;  // Bytes from one tile's share of the plane to the next.
  int tile_words;   // The size of that share.
  int span;         // Bits of a plain row that go into it.

  DEVICE int matrix_strips() const { return ceil_div(channels, kStripChannels); }

  // `strip` counts through all matrices.
  DEVICE u8* share(i64 strip, i64 k_tile) const {
    return tiled + strip / matrix_strips() * matrix_bytes +
           (k_tile * matrix_strips() + strip % matrix_strips()) * tile_stride;
  }
};

// Each thread writes one word of the tiled layout. table[bit][word] is row * span + the bit's
// position in the span; padding has a row past the strip.
__global__ void tile(const RepackArguments a) {
  const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i64 strip = index / a.tile_words / a.k_tiles;
  if (strip >= a.strips) return;
  const int word = index % a.tile_words, k_tile = index / a.tile_words % a.k_tiles;
  const int first_channel = strip % a.matrix_strips() * kStripChannels;
  const int rows = math::min(a.channels - first_channel, kStripChannels);
  const u8* plain =
      a.plain + (strip / a.matrix_strips() * a.channels + first_channel) * a.row_bytes;

  u32 bits = 0;
  for (int bit = 0; bit < 32; ++bit) {
    const int entry = a.table[bit * a.tile_words + word], row = entry / a.span;
    const i64 at = (i64)k_tile * a.span + entry % a.span;
    if (row < rows && at / 8 < a.row_bytes)
      bits |= (plain[row * a.row_bytes + at / 8] >> at % 8 & 1u) << bit;
  }
  ((u32*)a.share(strip, k_tile))[word] = bits;
}

// Each thread writes one byte of the plain layout. table[row][position in the span] is a bit of the
// tile's share.
__global__ void untile(const RepackArguments a) {
  const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i64 row = index / a.row_bytes;
  const int channel = row % a.channels;
  const i64 strip = row / a.channels * a.matrix_strips() + channel / kStripChannels;
  if (strip >= a.strips) return;

  u32 bits = 0;
  for (int bit = 0; bit < 8; ++bit) {
    const i64 at = index % a.row_bytes * 8 + bit, k_tile = at / a.span;
    if (k_tile >= a.k_tiles) break;
    const int position = a.table[channel % kStripChannels * a.span + at % a.span];
    const u8 byte = a.share(strip, k_tile)[position / 8];
    bits |= (byte >> position % 8 & 1u) << bit;
  }
  a.plain[index] = bits;
}
