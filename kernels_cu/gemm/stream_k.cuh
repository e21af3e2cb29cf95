// Stream-K, for a GEMM whose output tiles would leave many SMs idle in their last wave. The k tiles
// of all output tiles are lined up, and each block takes an equally long run of them:
//
//     output tile   |     0     |     1     |     2     |     3     |
//     block         |       2       |       1       |       0       |
//
// A run is longer than an output tile's K, so at most two blocks share a tile. The one that has its
// last k begins with it, and hands its sums over in scratch memory. The other ends with it, and
// stores the results. So a block waits only for the block before it, which has started earlier.
//
// One spare producer warp, the messenger, raises and polls the flags that go with the sums, so that
// no consumer has to sit out a fence.
#pragma once
#include "gemm/schedule.cuh"

struct HandedSums {
  u64* flags;         // Each block has one.
  SumFragment* data;  // Fragments lie as [block][warp][n8][lane].
};

// Job is a Gemm.
template <class Job>
struct StreamK {
  // Scratch memory holds anything at first, so a raised flag is a mark that no kernel computes: in
  // any float type it reads as NaNs with odd payloads. Its reader takes it away again.
  static constexpr u64 kRaised = 0xffb3ffd57fcd7fb1;

  const Job& job;
  const HandedSums& handed = job.arguments.handed;
  // The messenger fills this when the other block's sums are there, and the consumers release it
  // when they have written their own.
  const Pipeline signals{job.schedule.reduction};

  DEVICE void set_up() const { signals.init(1, job.consumers, job.consumers); }

  // The messenger calls this for each output tile.
  DEVICE void relay(OutputTile tile) const {
    if (tile.k_tiles == job.problem.k_tiles() || job.lane) return;
    if (tile.first_k_tile) {
      signals.wait_until_released();
      __threadfence();  // The consumers' sums must be visible before the flag is.
      *(volatile u64*)&handed.flags[job.block] = kRaised;
      return;
    }
    while (*(volatile u64*)&handed.flags[job.block - 1] != kRaised) ptx::pause();
    handed.flags[job.block - 1] = 0;
    __threadfence();  // The sums may be read only after the flag.
    ptx::arrive(signals.full());
  }

  // The consumers call this. It returns whether the sums are now those of all of K.
  template <int kN8s>
  DEVICE bool hand_over(SumFragment (&sums)[kN8s], OutputTile tile) const {
    if (tile.k_tiles == job.problem.k_tiles()) return true;
    const auto fragments = [&](u32 block) {
      return handed.data + ((block * job.consumers + job.warp) * kN8s * kLanes + job.lane);
    };
    if (tile.first_k_tile) {
#pragma unroll
      for (int n8 = 0; n8 < kN8s; ++n8) fragments(job.block)[n8 * kLanes] = sums[n8];
      signals.release();
      return false;
    }
    signals.wait_until_full();
#pragma unroll
    for (int n8 = 0; n8 < kN8s; ++n8) add_to(sums[n8], fragments(job.block - 1)[n8 * kLanes]);
    return true;
  }
};
