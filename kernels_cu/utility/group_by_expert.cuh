// Groups the rows of the result by expert, and cuts each expert's rows into token tiles.
#pragma once
#include "common/ptx.cuh"
#include "product/routes.cuh"

struct GroupArguments {
  Routes routes;
  int rows, tile_tokens, tiles;
};

// Warp. The sum over this lane and those before it.
DEVICE int running_sum(int value, int lane) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int before = __shfl_sync(~0u, value, (lane - distance) & (kLanes - 1));
    if (lane >= distance) value += before;
  }
  return value;
}

// A counting sort, by one block with an int of shared memory for each expert and one more. The
// order within an expert is left to chance: a row's result does not depend on where in a tile it
// is.
__global__ void group_by_expert(const GroupArguments arguments) {
  const auto [routes, rows, tile_tokens, tiles] = arguments;
  int* counts = ptx::pointer<int>(ptx::shared_start());
  for (int i = threadIdx.x; i <= routes.experts; i += blockDim.x) counts[i] = 0;
  for (int i = threadIdx.x; i < tiles; i += blockDim.x) routes.batches[i] = {};
  __syncthreads();  // Counting starts from zeros.
  for (int row = threadIdx.x; row < rows; row += blockDim.x)
    atomicAdd(counts + routes.expert(row), 1);
  __syncthreads();  // The counts are complete.

  // One warp turns each count into the expert's first position, and cuts its rows into tiles.
  if (const int lane = threadIdx.x; lane < kLanes)
    for (int start = 0, rows_before = 0, tiles_before = 0; start <= routes.experts;
         start += kLanes) {
      const int expert = start + lane, count = expert <= routes.experts ? counts[expert] : 0;
      const int own_tiles = ceil_div(count, tile_tokens);
      const int rows_end = rows_before + running_sum(count, lane);
      const int tiles_end = tiles_before + running_sum(own_tiles, lane);
      if (count) counts[expert] = rows_end - count;
      for (int i = 0; i < own_tiles; ++i) {
        const int left = count - i * tile_tokens;
        routes.batches[tiles_end - own_tiles + i] = {rows_end - left, math::min(left, tile_tokens),
                                                     expert};
      }
      rows_before = __shfl_sync(~0u, rows_end, kLanes - 1);
      tiles_before = __shfl_sync(~0u, tiles_end, kLanes - 1);
    }
  __syncthreads();  // The counts have become positions.
  for (int row = threadIdx.x; row < rows; row += blockDim.x)
    routes.order[atomicAdd(counts + routes.expert(row), 1)] = row;
}
