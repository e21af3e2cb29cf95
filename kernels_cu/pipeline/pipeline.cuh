// Rings of buffers in shared memory, filled by one producer warp and drained by consumer warps.
#pragma once
#include "common/ptx.cuh"

// The planner lays out shared memory. Barriers lie apart from the slots, whose memory may be used
// again: the hardware caches a barrier, and can write it back over whatever took its place.
struct RingLayout {
  u32 start, slot_stride, size;
  u32 barriers, barriers_size;
};

// A thread's position in a ring. Each slot has a `full` and an `empty` barrier, whose phases
// count the laps. A phase is known only by its parity, so nobody may wait two laps ahead.
class Ring {
 public:
  // Warp.
  DEVICE explicit Ring(const RingLayout& layout)
      : slot(ptx::keep_uniform(ptx::shared_start() + layout.start)),
        end(slot + layout.size),
        barriers(slot - layout.start + layout.barriers),
        layout(layout) {}

  // Block, which must then synchronize. Setting up a barrier is slow, so the warps share the work.
  DEVICE void init(int arrivals_to_fill, int consumer_warps) const {
    if (threadIdx.x % kLanes) return;
#pragma unroll 1
    for (u32 at = threadIdx.x / kLanes * kPairBytes; at < layout.barriers_size;
         at += blockDim.x / kLanes * kPairBytes) {
      ptx::init_barrier(full() + at, arrivals_to_fill);
      ptx::init_barrier(empty() + at, consumer_warps * kLanes);
    }
  }

  DEVICE Shared data() const { return slot; }
  DEVICE Shared full() const { return barriers; }

  // The producer's wait, for the consumers of the lap before.
  DEVICE void wait_until_free() const { wait(empty(), parity ^ 1); }
  DEVICE void wait_until_full() const { wait(full(), parity); }
  // A consumer's wait for the other consumers of this lap.
  DEVICE void wait_until_released() const { wait(empty(), parity); }
  DEVICE bool is_released() const { return ptx::phase_is_over_now(empty(), parity); }

  // Warp. Each lane arrives for itself: racecheck cannot follow one lane that speaks for all.
  DEVICE void release() const { ptx::arrive(empty()); }

  // By one lap at most.
  DEVICE void advance(int count = 1) {
    slot += count * layout.slot_stride, barriers += count * kPairBytes;
    if (slot >= end) slot -= layout.size, barriers -= layout.barriers_size, parity ^= 1;
  }

  DEVICE int slots() const { return layout.barriers_size / kPairBytes; }

  // A later slot of the same lap.
  DEVICE Ring ahead(int count) const {
    Ring later = *this;
    later.slot += count * layout.slot_stride, later.barriers += count * kPairBytes;
    return later;
  }

  DEVICE Ring lap_before() const {
    Ring before = *this;
    before.parity ^= 1;
    return before;
  }

 private:
  static constexpr u32 kPairBytes = 16;

  Shared slot, end, barriers;
  u32 parity = 0;
  RingLayout layout;

  DEVICE Shared empty() const { return barriers + 8; }

  static DEVICE void wait(Shared barrier, u32 parity) {
    while (!ptx::phase_is_over(barrier, parity)) {
    }
  }
};
