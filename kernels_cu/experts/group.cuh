// Groups the rows of the result by expert, and cuts each expert's rows into batches of equal size.
//
// It is a counting sort, in which each block takes a slice of the rows. If there are few rows,
// every block counts them all. If there are many, count_by_expert first counts each slice. The
// order within an expert is left to chance: a row's result does not depend on where in a batch it
// is.
#pragma once
#include "pipeline/cards.cuh"
#include "product/routes.cuh"

struct GroupArguments {
  Routes routes;
  int* positions;     // If not null, it gets the inverse of the order.
  int* slice_counts;  // If not null: [block][expert], and one more for ids out of range.
  int rows, slice_rows, batch_tokens;

  DEVICE int slice_start() const { return blockIdx.x * slice_rows; }
  DEVICE int slice_end() const { return math::min(slice_start() + slice_rows, rows); }

  // The whole block calls this. `visit` gets each row that is not dropped, and its expert.
  template <class Visit>
  DEVICE void for_each_row(int start, int end, Visit visit) const {
    constexpr int kAtOnce = 4;  // A thread loads this many ids at a time.
    for (int first = start + threadIdx.x; first < end; first += kAtOnce * blockDim.x) {
      int experts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        experts[i] = routes.expert(math::min<int>(first + i * blockDim.x, end - 1));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (const int row = first + i * blockDim.x; row < end && !routes.is_dropped(experts[i]))
          visit(row, experts[i]);
    }
  }

  // The whole block calls this. A prefetch gives no value, so it may precede the PDL wait.
  DEVICE void prefetch_ids() const {
    const int token = slice_start() / routes.choices + threadIdx.x;
    if (token < rows / routes.choices) ptx::prefetch(routes.ids + token * routes.token_stride);
  }
};

// The whole block calls this. It zeroes `count` ints of shared memory, and returns them once the
// previous kernel has ended.
template <class Card>
DEVICE int* start_counting(int count) {
  Card::pdl_launch_dependents();  // The next kernel can then set itself up early.
  int* counts = ptx::pointer<int>(ptx::shared_start());
  for (int i = threadIdx.x; i < count; i += blockDim.x) counts[i] = 0;
  __syncthreads();   // Counting starts from zeros.
  Card::pdl_wait();  // The previous kernel may still write the ids, or read this scratch memory.
  return counts;
}

// A whole warp calls this. It gives the sum over this lane and those before it.
DEVICE u64 running_sum(u64 value, int lane) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const u64 before = __shfl_sync(~0u, value, (lane - distance) & (kLanes - 1));
    if (lane >= distance) value += before;
  }
  return value;
}

// The whole block calls this. It gives the sum over the threads before this one. `totals` has room
// for a sum from each warp.
DEVICE u64 sum_before(u64 value, u64* totals) {
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  u64 sum = running_sum(value, lane);
  if (lane == kLanes - 1) totals[warp] = sum;
  __syncthreads();  // Every warp's total is written.
  const u64 earlier = running_sum(lane < warp ? totals[lane] : 0, lane);
  return sum - value + __shfl_sync(~0u, earlier, kLanes - 1);
}

// This kernel needs an int of shared memory for each expert, and one for ids out of range.
template <class Card>
__global__ void __launch_bounds__(1024) count_by_expert(const __grid_constant__ GroupArguments a) {
  const int bins = a.routes.experts + 1;
  a.prefetch_ids();
  int* counts = start_counting<Card>(bins);
  a.for_each_row(a.slice_start(), a.slice_end(),
                 [=](int, int expert) { atomicAdd(counts + expert, 1); });
  __syncthreads();  // The counts are complete.
  for (int i = threadIdx.x; i < bins; i += blockDim.x)
    a.slice_counts[blockIdx.x * bins + i] = counts[i];
}

// This kernel needs twice the shared memory of count_by_expert, and 8 bytes more for each warp.
template <class Card>
__global__ void __launch_bounds__(1024) group_by_expert(const __grid_constant__ GroupArguments a) {
  const int bins = a.routes.experts + 1;
  a.prefetch_ids();
  int *counts = start_counting<Card>(2 * bins), *cursors = counts + bins;
  if (!a.slice_counts)
    a.for_each_row(0, a.rows, [&](int row, int expert) {
      atomicAdd((row < a.slice_start() ? cursors : counts) + expert, 1);
    });
  __syncthreads();  // `cursors` now counts the rows of earlier slices, and `counts` the rest.

  // Each thread takes a range of experts. One 64-bit prefix sum counts their rows in its low half,
  // and their batches in its high half.
  const int run = ceil_div(bins, blockDim.x);
  const int start = threadIdx.x * run, end = math::min(start + run, bins);
  u64 own = 0;
  for (int expert = start; expert < end; ++expert) {
    if (a.slice_counts) {
      int earlier = 0, others = 0;
#pragma unroll 8
      for (int slice = 0; slice < gridDim.x; ++slice) {
        const int count = a.slice_counts[slice * bins + expert];
        earlier += slice < blockIdx.x ? count : 0, others += slice < blockIdx.x ? 0 : count;
      }
      counts[expert] = others, cursors[expert] = earlier;
    }
    counts[expert] += cursors[expert];
    own += counts[expert] + (u64(ceil_div(counts[expert], a.batch_tokens)) << 32);
  }
  const u64 before = sum_before(own, (u64*)(cursors + bins));

  int position = before, batch = before >> 32;
  for (int expert = start; expert < end; ++expert) {
    const int count = counts[expert], batches = ceil_div(count, a.batch_tokens);
    for (int i = blockIdx.x; i < batches; i += gridDim.x) {
      const int size = count / batches, longer = count % batches;
      a.routes.batches[batch + i] = {position + i * size + math::min(i, longer),
                                     size + (i < longer), expert};
    }
    cursors[expert] += position;
    position += count, batch += batches;
  }
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) *a.routes.batch_count = batch;
  __syncthreads();  // The cursors are set.

  a.for_each_row(a.slice_start(), a.slice_end(), [&](int row, int expert) {
    const int at = atomicAdd(cursors + expert, 1);
    a.routes.order[at] = row;
    if (a.positions) a.positions[row] = at;
  });
}
