// Writes x in the order of an act-order weight, for products that do not do so themselves.
#pragma once
#include "product/scatter.cuh"

struct ReorderArguments {
  Scatter scatter;
  const u8* x;
  u8* reordered;
  i64 x_stride, reordered_stride;
  int windows, window;  // A row has `windows` windows of `window` columns, a multiple of 8.
};

// This kernel serves the GEMM, and an x that is too large for the matvec's shared memory. Each
// block takes one window of one row.
template <class Card>
__global__ void reorder(const __grid_constant__ ReorderArguments a) {
  Card::pdl_launch_dependents();  // The product can then fetch its weights early.
  const i64 row = blockIdx.x / a.windows;
  const int start = blockIdx.x % a.windows * a.window;
  const int pieces = math::min<i64>(a.window, a.reordered_stride / 2 - start) / 8;
  Words<16>* window = ptx::pointer<Words<16>>(ptx::shared_start());
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) window[i] = {};
  __syncthreads();  // Any thread may scatter onto these zeros.
  a.scatter.run<1, Card>(a.x + row * a.x_stride, 0, 1, start, 8 * pieces, threadIdx.x, blockDim.x,
                         [](int, u32 position) { return ptx::shared_start() + 2 * position; });
  Card::pdl_wait();  // The previous kernel may still read this scratch memory.
  __syncthreads();   // The window is complete.
  auto* to = (Words<16>*)(a.reordered + row * a.reordered_stride + 2 * start);
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) to[i] = window[i];
}
