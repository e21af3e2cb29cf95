// Lets the last of several blocks go on with what all of them have written.
#pragma once
#include "common/ptx.cuh"

// The whole block calls this. `finished` is `start` before a launch, and 0 after it. `flag` is a
// word of shared memory.
template <class Count>
DEVICE bool is_last_block(Count* finished, u32 blocks, u32* flag, Count start = 0) {
  __syncthreads();  // Thread 0 signals for the whole block, so all writes must be done.
  if (threadIdx.x == 0) {
    __threadfence();  // The writes must be visible before the block is counted.
    *flag = atomicAdd(finished, Count(1)) == start + blocks - 1;
    if (*flag) *finished = 0;
    __threadfence();  // The other blocks' writes may be read only after the count.
  }
  __syncthreads();  // The flag is set.
  return *flag;
}

// This is is_last_block for a counter in scratch memory, whose first value is arbitrary. Clearing
// it would take a launch. So a count in progress has a mark in its top 48 bits, which no finished
// launch leaves behind, and a block that finds none starts the count.
class ScratchCounter {
 public:
  // The whole block calls this well before is_last_block, to hide the load's latency.
  DEVICE explicit ScratchCounter(u64* word)
      : word(word), found(threadIdx.x == 0 ? *(volatile u64*)word : 0) {}

  // The whole block calls this. There must be fewer than 2^16 blocks.
  DEVICE bool is_last_block(u32 blocks, u32* flag) const {
    // The compare-and-swap fails, and does no harm, if another block has started the count since.
    if (threadIdx.x == 0 && found >> 16 != kMark >> 16) atomicCAS(word, found, kMark);
    return ::is_last_block(word, blocks, flag, kMark);
  }

 private:
  // No kernel computes the mark: in any float type it reads as NaNs with unusual payloads, and it
  // is no likely id or size.
  static constexpr u64 kMark = 0xffb7ffd37fc90000;

  u64* word;
  u64 found;
};
