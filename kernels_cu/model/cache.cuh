// The cache of keys and values, for heads of kHead values. Shorter heads are padded with zeros.
//
// A tile holds 16 positions of one KV head: their keys in float16, which scores need for precision,
// and then their values in bfloat16, which keeps their range. Both lie as the B operands of an mma,
// in pieces of 16 bytes for each lane, so that a tile needs neither a swizzle nor a transpose.
#pragma once
#include "common/numbers.cuh"

constexpr int kTileKeys = 16;

template <int kHead>
struct CacheTile {
  static constexpr int kKeyBytes = 2 * kTileKeys * kHead, kTileBytes = 2 * kKeyBytes;
  static constexpr bool kSharedFields = false;  // For fetch_tiles(): it moves in one copy.
  static constexpr int kPieceBytes = 16 * kLanes;
  static constexpr int kKeyPieces = kHead / 32;    // For 8 keys. Each is two steps of an mma.
  static constexpr int kValuePieces = kHead / 16;  // For 16 keys. Each is two n8s of the result.

  // A word holds two values that RoPE turns together. Sixteen queries are laid out in the same way.
  static DEVICE void put_key(u8* tile, u32 key, u32 pair, u32 word) {
    const u32 piece = key / 8 * kKeyPieces + pair / 16;
    *(u32*)(tile + piece * kPieceBytes + key % 8 * 64 + pair % 16 * 4) = word;
  }

  // Values 2 * pair and 2 * pair + 1. In the tile, a word holds one value of two neighbouring keys.
  static DEVICE void put_value(u8* tile, u32 key, u32 pair, u32 word) {
    const u32 lane = pair % 4 * 8 + key % 8 / 2, index = pair % 8 / 4 * 2 + key / 8;
    u8* const at = tile + kKeyBytes + pair / 8 * kPieceBytes + 16 * lane + 4 * index + key % 2 * 2;
    *(u16*)at = word, *(u16*)(at + 4 * 16) = word >> 16;
  }

  // `lanes` is a tile's address plus 16 * lane.
  static DEVICE Words<16> keys(const u8* lanes, int n8, int piece) {
    return *(const Words<16>*)(lanes + (n8 * kKeyPieces + piece) * kPieceBytes);
  }
  static DEVICE Words<16> values(const u8* lanes, int piece) {
    return *(const Words<16>*)(lanes + kKeyBytes + piece * kPieceBytes);
  }
};
