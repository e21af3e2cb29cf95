// A pipeline is a ring of stages in shared memory, which a producer warp fills and consumer warps
// drain.
#pragma once
#include "common/ptx.cuh"

constexpr u32 kBarrierPairBytes = 16;

// This many lanes of a warp arrive at the barrier when the warp releases a stage. Before sm_90 each
// arrival is an atomic in shared memory, so one lane arrives for all. Racecheck cannot follow that,
// and would report the other lanes' reads as races, so it gets a build in which each lane arrives
// for itself.
#if CUQMV_ARCH >= 900 || defined(CUQMV_RACECHECK)
constexpr int kReleasingLanes = kLanes;
#else
constexpr int kReleasingLanes = 1;
#endif

// Before sm_90 a warp polls a barrier, and sleeps this many nanoseconds between polls. Each poll
// takes issue slots from the working warps, so a warp that is off the critical path polls seldom.
constexpr int kShortNap = 20, kLongNap = 256;

// The planner lays out shared memory. Barriers lie apart from the stages, whose memory may be
// reused: the hardware caches a barrier, and can write it back over whatever took its place.
struct PipelineLayout {
  u32 start, stage_stride, size;
  u32 barriers, barriers_size;
};

// A thread's position in a pipeline. Each stage has a `full` and an `empty` barrier, which go
// through one phase each time round the ring. A phase is known only by its parity, so nobody may
// wait two phases ahead. Before sm_90, all lanes of a warp must wait together.
class Pipeline {
 public:
  // A whole warp calls this.
  DEVICE explicit Pipeline(const PipelineLayout& layout)
      : stage(ptx::keep_shared(layout.start)),
        end(stage + layout.size),
        barriers(stage - layout.start + layout.barriers),
        layout(layout) {}

  // The block's first `warps` warps share the work, since initializing a barrier is slow. The block
  // must then synchronize.
  DEVICE void init(int arrivals_to_fill, int consumer_warps,
                   u32 warps = blockDim.x / kLanes) const {
    if (threadIdx.x % kLanes) return;
#pragma unroll 1
    for (u32 at = threadIdx.x / kLanes * kBarrierPairBytes; at < layout.barriers_size;
         at += warps * kBarrierPairBytes) {
      ptx::init_barrier(full() + at, arrivals_to_fill);
      ptx::init_barrier(empty() + at, consumer_warps * kReleasingLanes);
    }
  }

  DEVICE Shared data() const { return stage; }
  DEVICE Shared full() const { return barriers; }

  // The producer waits here until the consumers have released the stage's previous contents.
  DEVICE void wait_until_free() const { ptx::wait_for_phase<kLongNap>(empty(), parity ^ 1); }
  DEVICE void wait_until_full() const { ptx::wait_for_phase<kShortNap>(full(), parity); }
  // This is wait_until_full() with slower polling, for a warp that will not read the stage.
  DEVICE void idle_until_full() const { ptx::wait_for_phase<kLongNap>(full(), parity); }
  // A consumer waits here until all consumers have released the stage in this phase.
  DEVICE void wait_until_released() const { ptx::wait_for_phase<kShortNap>(empty(), parity); }
  DEVICE bool is_full() const { return ptx::phase_is_over_now(full(), parity); }
  DEVICE bool is_released() const { return ptx::phase_is_over_now(empty(), parity); }

  // A whole warp calls this.
  DEVICE void release() const {
    if constexpr (kReleasingLanes == 1) {
      __syncwarp();  // Every lane is done with the stage.
      if (threadIdx.x % kLanes) return;
    }
    ptx::arrive(empty());
  }

  // `count` must not exceed the number of stages.
  DEVICE void advance(int count = 1) {
    stage += count * layout.stage_stride, barriers += count * kBarrierPairBytes;
    if (stage >= end) stage -= layout.size, barriers -= layout.barriers_size, parity ^= 1;
  }

  DEVICE int stages() const { return layout.barriers_size / kBarrierPairBytes; }

  // Gives the position `count` stages on, which must not wrap round the ring.
  DEVICE Pipeline ahead(int count) const {
    Pipeline later = *this;
    later.stage += count * layout.stage_stride, later.barriers += count * kBarrierPairBytes;
    return later;
  }

  DEVICE Pipeline phase_before() const {
    Pipeline before = *this;
    before.parity ^= 1;
    return before;
  }

 private:
  Shared stage, end, barriers;
  u32 parity = 0;
  PipelineLayout layout;

  DEVICE Shared empty() const { return barriers + 8; }
};
