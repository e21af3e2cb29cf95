// The arguments of attention, and the way from a head of Q, K or V to the operands of an mma.
#pragma once
#include "model/cache.cuh"

// The queries of one KV head are numbered by token, and then by their place in its group.
struct Attention {
  const float* qkv;              // [token][the heads of Q, then of K, then of V][head]
  const float *q_gain, *k_gain;  // Of the RMS norm of each head, or null.
  const float* turns;            // [position][pair][cos, sin]
  const int* start;              // The position of the first token.
  u8* cache;                     // [KV head][tile]
  u8* y;                         // bfloat16, [token][the heads of Q][head]
  int tokens, kv_heads, group, head, cache_tiles;
  int window;       // A query sees this many positions, its own included.
  int interleaved;  // Whether RoPE turns neighbours together, or else i and i + head / 2.
  float eps;

  DEVICE int queries() const { return tokens * group; }
  DEVICE int first_tile(int position) const {
    return math::max(position - window + 1, 0) / kTileKeys;
  }
  template <class Tile>
  DEVICE u8* tile(int kv_head, int index) const {
    return cache + ((i64)kv_head * cache_tiles + index) * Tile::kTileBytes;
  }
  DEVICE u32* result(int kv_head, int query) const {
    return (u32*)(y + 2ll * ((query / group * kv_heads + kv_head) * group + query % group) * head);
  }
};

enum Role { kQuery, kKey, kValue };

// Eight lanes hold one head, after its norm and RoPE, as pairs of 16-bit values.
template <int kHead>
struct Head {
  static constexpr int kPairs = kHead / 16;
  u32 words[kPairs];

  static DEVICE int pair(int i) { return 8 * i + threadIdx.x % 8; }

  // Warp. `index` counts queries, or else tokens.
  DEVICE Head(const Attention& a, Role role, int kv_head, int index, int start) {
    const int token = role == kQuery ? index / a.group : index, half = a.head / 2;
    const int own = role == kQuery ? kv_head * a.group + index % a.group
                                   : (a.group + role - kKey) * a.kv_heads + kv_head;
    const float* from = a.qkv + ((i64)token * (a.group + 2) * a.kv_heads + own) * a.head;
    const auto* turns = (const Words<8>*)a.turns + (i64)(start + token) * half;
    const bool neighbours = a.interleaved || role == kValue;
    const int step = neighbours ? 2 : 1, apart = neighbours ? 1 : half;

    float values[kPairs][2];
    Words<8> turn[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {  // With no branch, so that all loads go out at once.
      const int at = math::min(pair(i), half - 1);
      values[i][0] = from[at * step], values[i][1] = from[at * step + apart], turn[i] = turns[at];
    }
    if (a.q_gain) normalize(values, a, role, step, apart);

    // Scores come out in units of log(2), for exp2.
    const float scale = role == kQuery ? 1.442695041f * rsqrtf(a.head) : 1;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float cos = __uint_as_float(turn[i].word[0]), sin = __uint_as_float(turn[i].word[1]);
      const float first = values[i][0], second = values[i][1];
      const u32 turned =
          F16::round(scale * (first * cos - second * sin), scale * (second * cos + first * sin));
      words[i] = pair(i) >= half ? 0 : role == kValue ? BF16::round(first, second) : turned;
    }
  }

 private:
  static DEVICE void normalize(float (&values)[kPairs][2], const Attention& a, Role role, int step,
                               int apart) {
    float gains[kPairs][2], squares = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float* gain =
          (role == kQuery ? a.q_gain : a.k_gain) + math::min(pair(i), a.head / 2 - 1) * step;
      gains[i][0] = gain[0], gains[i][1] = gain[apart];
      if (pair(i) < a.head / 2)
        squares += values[i][0] * values[i][0] + values[i][1] * values[i][1];
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
      squares += __shfl_xor_sync(~0u, squares, distance);
    const float factor = rsqrtf(squares / a.head + a.eps);
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i)
      values[i / 2][i % 2] *= role == kValue ? 1 : factor * gains[i / 2][i % 2];
  }
};
