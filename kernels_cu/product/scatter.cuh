// Puts x into the order of a weight whose columns are stored in another: see cuqmv/_formats/act_order.py.
//
// Scattered accesses are about eight times faster in shared memory than through L1. So a block
// reads all of x in its own order, and keeps what lands in its window.
#pragma once
#include "pipeline/cards.cuh"

struct Scatter {
  const u16* places;  // Null for the ordinary order. It and x's rows are padded to 16 bytes.
  int k;

  // By `threads` threads. Stores up to kRows rows, each value at address(row, place in window).
  template <int kRows, class Card, class Address>
  DEVICE void run(const u8* x, i64 x_stride, int rows, u32 window_start, u32 window, int thread,
                  int threads, Address address) const {
    constexpr int kPieces = greater(12 / (kRows + 1), 1);  // In flight, as far as registers allow.
#pragma unroll 1
    for (int first = 8 * thread; first < k; first += 8 * threads * kPieces) {
      Words<16> to[kPieces], values[kPieces][kRows];
      const auto start = [&](int piece) { return first + 8 * threads * piece; };
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        if (start(i) < k) to[i].read((const u8*)(places + start(i)));
      Card::wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < kPieces * kRows; ++i)
        if (start(i / kRows) < k)
          values[i / kRows][i % kRows].read(x + lesser(i % kRows, rows - 1) * x_stride +
                                            2 * start(i / kRows));
#pragma unroll
      for (int i = 0; i < 8 * kPieces; ++i) {
        if (start(i / 8) >= k) break;
        const u32 place = half(to[i / 8], i % 8) - window_start;
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          ptx::store_if(place < window, address(row, place), half(values[i / 8][row], i % 8));
      }
    }
  }

  static DEVICE u16 half(const Words<16>& words, int i) {
    return words.word[i / 2] >> 16 * (i % 2);
  }
};

struct ReorderArguments {
  Scatter scatter;
  const u8* x;
  u8* reordered;
  i64 x_stride, reordered_stride;
  int windows, window;  // Of a row, and the columns of each: a multiple of 8.
};

// For an x that is too large for the matvec's shared memory. One block for each window of each row.
template <class Card>
__global__ void reorder(const __grid_constant__ ReorderArguments a) {
  Card::let_next_kernel_start();
  const i64 row = blockIdx.x / a.windows;
  const int start = blockIdx.x % a.windows * a.window;
  const int pieces = lesser<i64>(a.window, a.reordered_stride / 2 - start) / 8;
  Words<16>* window = ptx::pointer<Words<16>>(ptx::shared_start());
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) window[i] = {};
  __syncthreads();
  a.scatter.run<1, Card>(a.x + row * a.x_stride, 0, 1, start, 8 * pieces, threadIdx.x, blockDim.x,
                         [](int, u32 place) { return ptx::shared_start() + 2 * place; });
  Card::wait_for_previous_kernel();
  __syncthreads();
  auto* to = (Words<16>*)(a.reordered + row * a.reordered_stride + 2 * start);
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) to[i] = window[i];
}
