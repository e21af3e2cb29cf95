// The cache of keys and values, for heads of kHead values. Shorter heads are padded with zeros.
//
// A tile holds 16 positions of one KV head: their keys in float16, which scores need for precision,
// and then their values in bfloat16, which keeps their range. Both lie in the 128-byte swizzle,
// which wgmma and ldmatrix read without bank conflicts, and so do the queries in shared memory. An
// atom of that swizzle is a line of 64 columns of each of 8 rows. With heads of 128:
//
//   bytes     0            1024           2048         3072           4096
//   rows      keys 0 to 7                 keys 8 to 15                values 0 to 7  ...
//   columns   0 to 63      64 to 127      0 to 63      64 to 127      0 to 63        ...
//
// A page holds the tiles of 256 positions for every KV head, and a table gives each sequence's
// pages. With a window, the table names the same few pages again and again, so they form a ring.
#pragma once
#include "common/numbers.cuh"

constexpr int kTileKeys = 16;
constexpr int kPageTiles = 16;

struct PageTable {
  u8* base;
  const i64* offsets;  // [slot][page], in bytes from `base`.
  int* oldest;         // For each slot, the first position that its ring still holds. May be null.
  int slot_pages;      // The length of a slot's row in the table.
  int head_tiles;      // A KV head's tiles in a page: kPageTiles, unless the context is shorter.
  int ring_tokens;
};

template <int kHead>
struct CacheTile {
  static constexpr int kLineColumns = 64, kAtomBytes = 8 * 2 * kLineColumns;
  static constexpr int kGroupBytes = 8 * 2 * kHead;         // 8 rows.
  static constexpr int kHalfBytes = kTileKeys * 2 * kHead;  // The keys, or the values.
  static constexpr int kTileBytes = 2 * kHalfBytes;
  static constexpr bool kSharedFields = false;  // fetch_tiles() moves a tile in one copy.

  // Gives an offset in bytes. The values are the rows from kTileKeys on.
  static DEVICE constexpr u32 at(u32 row, u32 column) {
    const u32 in_atom = (row % 8 * 2 * kLineColumns | column % kLineColumns * 2) ^ row % 8 * 16;
    return row / 8 * kGroupBytes + column / kLineColumns * kAtomBytes + in_atom;
  }

  // These two give a lane's offset for an ldmatrix of 16 rows by the first 16 columns. The matrices
  // come in the order of the operand A, which transposed is that of two operands B; or else in the
  // order of two operands B.
  static DEVICE u32 lane_of_rows(u32 rows) {
    return at(math::min(threadIdx.x % 16, rows - 1), threadIdx.x / 16 % 2 * 8);
  }
  static DEVICE u32 lane_of_keys() {
    return at(threadIdx.x / 16 % 2 * 8 + threadIdx.x % 8, threadIdx.x / 8 % 2 * 8);
  }

  // Moves a lane's address on by so many times 16 columns. The rows must be aligned to 128 bytes.
  static DEVICE Shared at_step(Shared lane, u32 step) {
    return (lane ^ step % 4 * 32) + step / 4 * kAtomBytes;
  }
};
