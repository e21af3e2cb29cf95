// The kernel of every product. A launch is one or more segments of blocks, each with a job of its
// own (a Matvec or a Gemm), so that parts of different formats share one launch.
#pragma once
#include "common/types.cuh"

template <class Job, class... Others>
struct Segments {
  typename Job::Arguments first;
  Segments<Others...> rest;

  DEVICE void run(u32 block) const {
    if (block < first.schedule.blocks) Job{first, block}.run();
    else rest.run(block - first.schedule.blocks);
  }
};

template <class Job>
struct Segments<Job> {
  typename Job::Arguments last;

  DEVICE void run(u32 block) const { Job{last, block}.run(); }
};

// kMostWarps is the most warps that an SM will hold, which limits the registers of a thread.
template <int kMostWarps, class... Jobs>
__global__ void __launch_bounds__(kLanes* kMostWarps, 1)
    product(const __grid_constant__ Segments<Jobs...> segments) {
  segments.run(blockIdx.x);
}
