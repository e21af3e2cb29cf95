// The arguments of the gated delta net, and what a sequence remembers between passes.
#pragma once
#include "common/numbers.cuh"

constexpr int kTaps = 4;
constexpr int kStepTokens = 4;
constexpr int kLogTokens = 12;
constexpr int kHistoryTokens = 16;  // The convolution's inputs are kept in a ring, by position.

using Float4 = SumFragment;

// A float32 array of (sequences, rows, columns). The strides are in bytes.
struct SequenceRows {
  const u8* data;
  i64 sequence_stride, row_stride;

  DEVICE const float* at(int sequence, int row) const {
    return (const float*)(data + sequence * sequence_stride + row * row_stride);
  }
};

struct DeltaNet {
  SequenceRows qkv, gate, beta, alpha;
  const Float4* conv;  // The taps of each channel.
  const float *rates, *dt_bias, *gain;
  const int *starts, *seats;
  u8* base;
  const i64* offsets;  // The bytes from `base` to each slot's memory.
  u16* y;
  int sequences, rows, key_heads, value_heads;
  int is_tiled, is_tentative;
  float eps;

  DEVICE int group() const { return value_heads / key_heads; }
  DEVICE int key_head(int head) const { return is_tiled ? head % key_heads : head / group(); }
  DEVICE int value_head(int key_head, int member) const {
    return is_tiled ? member * key_heads + key_head : key_head * group() + member;
  }
};

enum Role { kQuery, kKey, kValue, kRoles };

template <int kKeySize, int kValueSize>
struct HeadSizes {
  static constexpr int kKeys = kKeySize, kValues = kValueSize;
  static constexpr int kLargest = math::max(kKeys, kValues);
  static constexpr int kStrips = kValues / kStripChannels;  // A warp holds a strip of the matrix.
  // Only then does every warp do the same work, which takes the fewest registers.
  static constexpr bool kSquare = kKeys == kValues;
  static_assert(kLargest <= 4 * kLanes, "a warp must hold a head, with four values in each lane");

  static DEVICE int of(int role) { return kSquare || role < kValue ? kKeys : kValues; }
};

// What one token does to a head's matrix: S = decay * S + k u'.
template <class Sizes>
struct alignas(16) Update {
  float k[Sizes::kKeys], u[Sizes::kValues], decay;
  float unused[7];  // An update takes whole sectors.
};

// The matrix is the one before position `committed`, and the log has the updates from there to
// `end`. A pass can therefore start at any position between the two.
template <class Sizes>
struct HeadMemory {
  SumFragment matrix[Sizes::kStrips][Sizes::kKeys / 8][kLanes];
  Update<Sizes> log[kLogTokens];
  int committed, end;
  int unused[30];  // A head takes whole cache lines.
};

// One sequence of a pass. Its tokens are the rows after the padding, and count from 0.
template <class Sizes>
struct DeltaSequence {
  const DeltaNet& net;
  const int index;
  // These three do not depend on each other, and so take one trip to memory.
  const int start = net.starts[index], slot = net.seats[2 * index],
            idle_rows = net.seats[2 * index + 1];
  const int padding = math::max(idle_rows, start < 0 ? net.rows : 0);
  const int tokens = net.rows - padding;
  HeadMemory<Sizes>* const heads =
      tokens ? (HeadMemory<Sizes>*)(net.base + net.offsets[slot]) : nullptr;

  DEVICE int first_channel(int role, int head) const {
    return role * net.key_heads * Sizes::kKeys + head * Sizes::of(role);
  }

  DEVICE float* history(int token) const {
    const int channels = first_channel(kValue, net.value_heads);
    return (float*)(heads + net.value_heads) + u32(start + token) % kHistoryTokens * channels;
  }

  // Whether the convolution has an input for this token, which may lie before the pass.
  DEVICE bool has(int token) const { return -start <= token && token < tokens; }
  DEVICE const float* inputs(int token) const {
    return token < 0 ? history(token) : net.qkv.at(index, padding + token);
  }

  DEVICE const float* gate(int token, int head) const {
    return net.gate.at(index, padding + token) + head * Sizes::kValues;
  }
  DEVICE const float& beta(int token, int head) const {
    return net.beta.at(index, padding + token)[head];
  }
  DEVICE const float& alpha(int token, int head) const {
    return net.alpha.at(index, padding + token)[head];
  }

  // The rows of padding are the negative tokens.
  DEVICE u16* y(int token, int head) const {
    const i64 row = (i64)index * net.rows + padding + token;
    return net.y + (row * net.value_heads + head) * Sizes::kValues;
  }
};
