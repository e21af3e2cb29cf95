// Which expert each row of the result takes, and the grouping of rows by expert.
#pragma once
#include "common/ptx.cuh"

// Tokens that share their weights: `tokens` positions from `first` on.
struct Batch {
  int first, tokens, expert;
};

DEVICE i64 read_id(const u8* at, int bytes) {
  return bytes == 8 ? *(const i64*)at : *(const int*)at;
}

struct Routes {
  const u8* ids;  // (tokens, slots), with strides in bytes.
  i64 token_stride, slot_stride;
  int* order;      // After grouping: the row at each position.
  Batch* batches;  // After grouping: one for each token tile.
  int slots, id_bytes, experts;
  int rows_per_token;  // Of x.

  // An id out of range becomes `experts`.
  DEVICE int expert(int row) const {
    const i64 id = read_id(ids + row / slots * token_stride + row % slots * slot_stride, id_bytes);
    return id >= 0 && id < experts ? id : experts;
  }
  DEVICE int row(int position) const { return order ? order[position] : position; }
};

struct GroupArguments {
  Routes routes;
  int rows, tile_tokens, tiles;
};

// Warp. The sum over this lane and those before it.
DEVICE int running_sum(int value, int lane) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int before = __shfl_sync(~0u, value, lane - distance & kLanes - 1);
    if (lane >= distance) value += before;
  }
  return value;
}

// A counting sort, by one block with an int of shared memory for each expert and one more. The
// order within an expert is left to chance: a row's result does not depend on its place in a tile.
__global__ void group_by_expert(const GroupArguments arguments) {
  const auto [routes, rows, tile_tokens, tiles] = arguments;
  int* counts = ptx::pointer<int>(ptx::shared_start());
  for (int i = threadIdx.x; i <= routes.experts; i += blockDim.x) counts[i] = 0;
  for (int i = threadIdx.x; i < tiles; i += blockDim.x) routes.batches[i] = {};
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += blockDim.x)
    atomicAdd(counts + routes.expert(row), 1);
  __syncthreads();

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
        routes.batches[tiles_end - own_tiles + i] = {rows_end - left, lesser(left, tile_tokens),
                                                     expert};
      }
      rows_before = __shfl_sync(~0u, rows_end, kLanes - 1);
      tiles_before = __shfl_sync(~0u, tiles_end, kLanes - 1);
    }
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += blockDim.x)
    routes.order[atomicAdd(counts + routes.expert(row), 1)] = row;
}
