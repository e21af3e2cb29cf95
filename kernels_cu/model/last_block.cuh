// Lets the last of several blocks go on with what all of them have written.
#pragma once
#include "common/ptx.cuh"

// Block. `finished` is 0 before a launch, and after it. `flag` is a word of shared memory.
DEVICE bool is_last_block(u32* finished, u32 blocks, u32* flag) {
  __syncthreads();  // Thread 0 speaks for every thread's writes.
  if (threadIdx.x == 0) {
    __threadfence();  // They must be visible before the block is counted.
    *flag = atomicAdd(finished, 1u) == blocks - 1;
    if (*flag) *finished = 0;
    __threadfence();  // And those of the other blocks may be read only after that.
  }
  __syncthreads();  // The flag is set.
  return *flag;
}
