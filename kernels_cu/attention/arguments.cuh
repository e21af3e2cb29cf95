// What attention's kernels are told. The structs have twins in cuqmv/_backends/gpu/attention.py.
// All strides are in bytes. Offsets within a head have 32 bits, which makes addresses cheap.
#pragma once
#include "attention/cache.cuh"

constexpr float kLog2E = 1.442695041f;  // Scores are kept in units of log(2), for exp2.
constexpr int kWarpQueries = 16;

// The choices that a kernel is compiled for.
template <class InputNumber, class ResultNumber, int kPaddedHead, bool kHasGate>
struct Variant {
  using Input = InputNumber;
  using Result = ResultNumber;
  using Tile = CacheTile<kPaddedHead>;
  static constexpr int kHead = kPaddedHead;
  static constexpr bool kGated = kHasGate;

  // With mma.sync, a warp has registers for the sums of 128 columns. So a wider head takes a team
  // of warps, each with a slice of the columns.
  static constexpr int kSliceColumns = math::min(kHead, 128), kTeamWarps = kHead / kSliceColumns;
};

// Floats whose type is known only at run time.
struct FloatVector {
  const u8* data;
  int stride;
  NumberType type;

  DEVICE const u8* at(int index) const { return data + index * stride; }

  // `address` gives that of each value. All loads go out before any is used.
  template <int kCount, class Address>
  DEVICE void read(float (&values)[kCount], Address address) const {
    if (type == kF32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = *(const float*)address(i);
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = widen(type, *(const u16*)address(i));
  }
};

// An array of (sequences, tokens, heads, columns).
struct HeadArray {
  const u8* data;
  i64 sequence_stride, token_stride, head_stride;
  int stride;
};

struct HeadNorm {
  FloatVector gain;  // V's norm has none.
  float eps;
  int is_applied;
};

// The angles come from the caller's table, or else from frequencies, which take no memory however
// long the context is.
struct Rotation {
  FloatVector cos_sin;  // Its stride is that between pairs.
  i64 position_stride, sin_offset;
  const u64* frequencies;  // In units of 2^-64 of a full turn, for each position.
  float magnitude;
  int pairs;
  int interleaved;  // Whether a pair is two neighbouring columns, or else i and i + pairs.
};

enum Role { kQuery, kKey, kValue };

// A launch serves `tokens` of the call's tokens, from `first_token` on.
struct Attention {
  HeadArray inputs[3];  // By role. Without K and V, the cache is only read.
  HeadArray gate;
  HeadNorm norms[3];  // By role.
  Rotation rotation;
  FloatVector sinks;
  PageTable pages;
  const u8* starts;
  i64 start_stride;
  const int*
      seats;  // [sequence][its slot, its rows of padding]. Without it, sequence b has slot b.
  u8* y;      // It is contiguous.
  int start_bytes;
  int call_tokens, first_token, tokens;
  int kv_heads, head;
  Divisor group;
  int context;
  int window;  // A query sees this many positions, its own included.
  float scale;

  DEVICE bool appends() const { return inputs[kKey].data; }
  DEVICE int first_seen(int position) const { return math::max(position - window + 1, 0); }
};
