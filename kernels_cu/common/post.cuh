// Hands floats from block to block through scratch memory, with no fence and no counter.
//
// The receiver polls, so its block must come after the senders' in the grid. Blocks start in the
// order of their numbers, so the senders are then running or done.
#pragma once
#include "common/ptx.cuh"

// Scratch memory holds anything at first, and clearing it would take a launch. So each half of the
// float travels in a word of 8 bytes, which is written as a whole, under a mark that no finished
// launch leaves behind: the receiver takes the mark away again.
struct alignas(16) Post {
  // These are NaNs with odd payloads in any float type, and no likely id or size.
  static constexpr u64 kMark = 0xffb5ffd17fcb0000;

  u64 low, high;

  DEVICE void send(float value) {
    const u32 bits = __float_as_uint(value);
    ptx::store_volatile(&low, kMark | bits & 0xffff, kMark | bits >> 16);
  }

  // Waits for those of some posts, kStride apart, that `is_sent` names. The others give any value.
  // A lone warp runs this on the critical path, so nothing here branches but the loop.
  template <int kStride, int kCount, class IsSent>
  static DEVICE void collect(float (&values)[kCount], Post* posts, IsSent is_sent) {
    Post seen[kCount];
    for (bool is_missing = true; is_missing;) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        ptx::load_volatile(seen[i].low, seen[i].high, &posts[i * kStride].low);
      is_missing = false;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        is_missing |= is_sent(i) & (((seen[i].low ^ kMark) | (seen[i].high ^ kMark)) >> 16 != 0);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = __uint_as_float(u16(seen[i].low) | u32(seen[i].high) << 16);
      posts[i * kStride] = {};
    }
  }
};
