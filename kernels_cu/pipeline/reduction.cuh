// Where the blocks of a cluster, which split K among them, send each other their partial sums.
// Sending needs sm_90.
#pragma once
#include "pipeline/pipeline.cuh"

class Inbox {
 public:
  // Warp. The layout is that of a ring with one slot.
  DEVICE explicit Inbox(const RingLayout& layout) : ring(layout) {}

  // Block, at its start.
  DEVICE void open(int bytes) const {
    ring.init(1, 1);
    if (threadIdx.x == 0) ptx::arrive_expecting(ring.full(), bytes);
    ptx::fence_barrier_init();
  }

  // Block. No block sends before every block has said that it may.
  static DEVICE void allow_sending() { ptx::arrive_in_cluster(); }
  static DEVICE void wait_until_allowed() { ptx::wait_for_cluster(); }

  DEVICE void send(u32 rank, u32 index, SumFragment sums) const {
    ptx::store_async(ptx::in_block(rank, ring.data() + index * sizeof(sums)), sums,
                     ptx::in_block(rank, ring.full()));
  }

  // The block may end after this, since nobody has anything left to send it.
  DEVICE void wait() const { ring.wait_until_full(); }

  DEVICE SumFragment* data() const { return ptx::pointer<SumFragment>(ring.data()); }

 private:
  Ring ring;
};
