// The cache of keys and values, for heads of kHead values. Shorter heads are padded with zeros.
//
// A tile holds 16 positions of one KV head: their keys in float16, which scores need for precision,
// and then their values in bfloat16, which keeps their range. Both lie as the B operands of an mma,
// in pieces of 16 bytes for each lane, so that a tile needs neither a swizzle nor a transpose.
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
  static constexpr int kKeyBytes = 2 * kTileKeys * kHead, kTileBytes = 2 * kKeyBytes;
  static constexpr bool kSharedFields = false;  // fetch_tiles() moves a tile in one copy.
  static constexpr int kPieceBytes = 16 * kLanes;
  static constexpr int kKeyPieces = kHead / 32;  // A piece of 8 keys is two steps of an mma.

  // These three give offsets in bytes.
  static DEVICE u32 key_at(u32 key, u32 column) {
    const u32 piece = key / 8 * kKeyPieces + column / 32;
    return piece * kPieceBytes + key % 8 * 64 + column % 32 * 2;
  }

  // A piece has 16 columns of all 16 keys, and a word has one column of two neighbouring keys.
  static DEVICE u32 value_at(u32 key, u32 column) {
    const u32 lane = column % 8 * 4 + key % 8 / 2, word = column % 16 / 8 * 2 + key / 8;
    return kKeyBytes + column / 16 * kPieceBytes + 16 * lane + 4 * word + key % 2 * 2;
  }

  // Sixteen queries take as many bytes as a tile's keys. They lie as the A operands for the same
  // columns, with a piece for each step of an mma.
  static DEVICE u32 query_at(u32 query, u32 column) {
    const u32 piece = column / 32 * 2 + column % 8 / 4, lane = query % 8 * 4 + column % 32 / 8;
    return piece * kPieceBytes + 16 * lane + column % 4 / 2 * 8 + query / 8 * 4 + column % 2 * 2;
  }

  // `lanes` is a tile's address plus 16 * lane.
  static DEVICE Words<16> keys(const u8* lanes, int n8, int piece) {
    return *(const Words<16>*)(lanes + (n8 * kKeyPieces + piece) * kPieceBytes);
  }
  static DEVICE WeightFragment queries(const u8* lanes, int step) {
    const Words<16> piece = *(const Words<16>*)(lanes + step * kPieceBytes);
    return {{piece.word[0], piece.word[1], piece.word[2], piece.word[3]}};
  }
  static DEVICE Words<16> values(const u8* lanes, int piece) {
    return *(const Words<16>*)(lanes + kKeyBytes + piece * kPieceBytes);
  }
};
