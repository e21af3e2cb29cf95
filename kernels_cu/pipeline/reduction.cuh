// A reduction is a buffer in each block's shared memory that collects the partial sums of split-K.
// The blocks of a cluster write into each other's buffers, which needs sm_90.
#pragma once
#include "pipeline/pipeline.cuh"

class Reduction {
 public:
  // A whole warp calls this. The layout is that of a pipeline with one stage.
  DEVICE explicit Reduction(const PipelineLayout& layout) : pipeline(layout) {}

  // The whole block calls this at its start. `bytes` is how much other blocks will send it, and
  // `writers` is the number of its own threads that will call written().
  DEVICE void open(int bytes, int writers = 0) const {
    pipeline.init(1 + writers, 1);
    if (threadIdx.x == 0) ptx::arrive_expecting(pipeline.full(), bytes);
    ptx::fence_barrier_init();  // Other blocks' stores will signal this barrier.
  }

  // The whole block calls this. No block sends before every block has said that it may.
  static DEVICE void allow_sending() { ptx::arrive_in_cluster(); }
  static DEVICE void wait_until_allowed() { ptx::wait_for_cluster(); }

  DEVICE void send(u32 rank, u32 index, SumFragment sums) const {
    ptx::store_async(ptx::in_block(rank, pipeline.data() + index * sizeof(sums)), sums,
                     ptx::in_block(rank, pipeline.full()));
  }

  DEVICE void written() const { ptx::arrive(pipeline.full()); }

  // The block may end after this, since nobody has anything left to send it.
  DEVICE void wait() const { pipeline.wait_until_full(); }

  DEVICE SumFragment* data() const { return ptx::pointer<SumFragment>(pipeline.data()); }

 private:
  Pipeline pipeline;
};
