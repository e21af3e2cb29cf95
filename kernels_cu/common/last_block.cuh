// Lets the last of several blocks go on with what all of them have written.
#pragma once
#include "common/ptx.cuh"

// Block. `finished` is `start` before a launch, and 0 after it. `flag` is a word of shared memory.
template <class Count>
DEVICE bool is_last_block(Count* finished, u32 blocks, u32* flag, Count start = 0) {
  __syncthreads();  // Thread 0 speaks for every thread's writes.
  if (threadIdx.x == 0) {
    __threadfence();  // They must be visible before the block is counted.
    *flag = atomicAdd(finished, Count(1)) == start + blocks - 1;
    if (*flag) *finished = 0;
    __threadfence();  // And those of the other blocks may be read only after that.
  }
  __syncthreads();  // The flag is set.
  return *flag;
}

// The same for a counter in scratch memory, which holds anything at first. Clearing it would take a
// launch. So a count in progress has a mark in its top 48 bits, which no finished launch leaves
// behind, and a block that finds none starts the count.
class ScratchCounter {
 public:
  // Block, well before is_last_block, so that the load is hidden.
  DEVICE explicit ScratchCounter(u64* word)
      : word(word), found(threadIdx.x == 0 ? *(volatile u64*)word : 0) {}

  // Block. For fewer than 2^16 blocks.
  DEVICE bool is_last_block(u32 blocks, u32* flag) const {
    // It fails, and does no harm, if another block has started the count since.
    if (threadIdx.x == 0 && found >> 16 != kMark >> 16) atomicCAS(word, found, kMark);
    return ::is_last_block(word, blocks, flag, kMark);
  }

 private:
  // NaNs with odd payloads in any float type, and no likely id or size: no kernel computes this.
  static constexpr u64 kMark = 0xffb7ffd37fc90000;

  u64* word;
  u64 found;
};
