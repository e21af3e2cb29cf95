// A prompt takes 32 tokens at a time through the recurrence, as products of matrices.
//
// Let S be the matrix before a chunk, g[t] the product of the chunk's decays up to token t, and
// D[t][s] the product of those after token s up to token t, or 0 if s > t. With a row for each
// token in Q, K, V and U, and * for the product of elements:
//
//   U    = solve (V - g * K S)         solve  = D * ((1 / beta + K K' below the diagonal)^-1)
//   read = g * Q S + scores U          scores = D * Q K'
//   S    = g[last] S + K' (D[last] * U)
//
// Only the left column depends on S. So prepare.cuh computes the right one for all chunks at once,
// scan.cuh walks through the left one, and finish.cuh applies the norm. The result's array carries
// V from the first kernel to the second, and `read` from the second to the third.
#pragma once
#include "delta/arguments.cuh"

constexpr int kChunkTokens = 32, kChunkN8s = kChunkTokens / 8;

// The kernels before and after the scan give a block one head of a chunk.
constexpr int kChunkWarps = 8, kWarpTokens = kChunkTokens / kChunkWarps;

// K and Q of one key head. They have length 1, so float16 holds them. The padding spreads the rows
// over the banks of shared memory.
template <class Sizes>
struct alignas(16) ChunkKeys {
  u16 of[2][kChunkTokens][Sizes::kKeys + 8];  // By role.

  // A strip holds the keys 4 i to 4 i + 3 as two pairs, which an mma expects at these columns.
  static DEVICE int column(int i, int pair) { return i / 4 * 16 + i % 4 * 2 + 8 * pair; }
};

// A lower triangular matrix of tokens by tokens, in tiles that are each an operand of a tf32 mma.
struct Triangle {
  float tiles[kChunkN8s * (kChunkN8s + 1) / 2][8][8];

  static DEVICE int tile(int row_n8, int column_n8) {
    return row_n8 * (row_n8 + 1) / 2 + column_n8;
  }

  DEVICE void set(int row, int column, float value) {
    if (column / 8 <= row / 8) tiles[tile(row / 8, column / 8)][row % 8][column % 8] = value;
  }
};

// The rest of what one value head needs.
struct alignas(16) ChunkFactors {
  Triangle solve, scores;
  float decay_until[kChunkTokens], decay_after[kChunkTokens];  // g, and D[last].
};

struct ChunkArguments {
  DeltaNet net;
  u8* keys;               // [sequence][key head][chunk]
  ChunkFactors* factors;  // [sequence][value head][chunk]
  int chunks;

  template <class Sizes>
  DEVICE ChunkKeys<Sizes>* keys_of(int sequence, int key_head) const {
    return (ChunkKeys<Sizes>*)keys + (sequence * net.key_heads + key_head) * chunks;
  }
  DEVICE ChunkFactors* factors_of(int sequence, int head) const {
    return factors + (sequence * net.value_heads + head) * chunks;
  }
};

// Neighbouring blocks take neighbouring heads, which lie side by side in memory.
struct ChunkPlace {
  int head, chunk, sequence;

  DEVICE ChunkPlace(u32 block, u32 heads, u32 chunks)
      : head(block % heads), chunk(block / heads % chunks), sequence(block / heads / chunks) {}
};
