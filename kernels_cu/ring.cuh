// Rings of buffers in shared memory, filled by one producer warp and drained by consumer warps.
#pragma once
#include "ptx.cuh"

// The planner lays out shared memory. The 16 bytes before each slot hold its two barriers.
struct RingLayout {
  u32 start, slot_stride, size;
};

// A thread's position in a ring. Each slot has a `full` and an `empty` barrier, whose phases
// count the laps. A phase is known only by its parity, so nobody may wait two laps ahead.
class Ring {
 public:
  // Warp.
  DEVICE explicit Ring(const RingLayout& layout)
      : slot(ptx::keep_uniform(ptx::shared_start() + layout.start)),
        end(slot + layout.size),
        layout(layout) {}

  // Block, which must then synchronize. Setting up a barrier is slow, so the warps share the work.
  DEVICE void init(int arrivals_to_fill, int arrivals_to_empty) const {
    if (threadIdx.x % kLanes) return;
#pragma unroll 1
    for (u32 at = slot + threadIdx.x / kLanes * layout.slot_stride; at < end;
         at += blockDim.x / kLanes * layout.slot_stride) {
      ptx::init_barrier(at - kFullBefore, arrivals_to_fill);
      ptx::init_barrier(at - kEmptyBefore, arrivals_to_empty);
    }
  }

  DEVICE Shared data() const { return slot; }
  DEVICE Shared full() const { return slot - kFullBefore; }

  // The producer's wait, for the consumers of the lap before.
  DEVICE void wait_until_free() const { wait(slot - kEmptyBefore, parity ^ 1); }
  DEVICE void wait_until_full() const { wait(full(), parity); }
  // A consumer's wait for the other consumers of this lap.
  DEVICE void wait_until_released() const { wait(slot - kEmptyBefore, parity); }

  // Warp. Counts as one arrival.
  DEVICE void release(int lane) const {
    __syncwarp();
    if (lane == 0) ptx::arrive(slot - kEmptyBefore);
  }

  // By one lap at most.
  DEVICE void advance(int count = 1) {
    slot += count * layout.slot_stride;
    if (slot >= end) slot -= layout.size, parity ^= 1;
  }

  DEVICE Ring lap_before() const {
    Ring before = *this;
    before.parity ^= 1;
    return before;
  }

 private:
  static constexpr u32 kFullBefore = 16, kEmptyBefore = 8;

  Shared slot, end;
  u32 parity = 0;
  RingLayout layout;

  static DEVICE void wait(Shared barrier, u32 parity) {
    while (!ptx::phase_is_over(barrier, parity)) {
    }
  }
};
