// Permutes the columns of x into the order in which an act-order weight stores its own: see
// cuqmv/_formats/act_order.py.
//
// Scattered accesses are about eight times faster in shared memory than through L1. So a block
// reads all of x in its own order, and keeps the values that land in its window, which is its range
// of the stored columns.
#pragma once
#include "pipeline/cards.cuh"

struct Scatter {
  // This array is null without act-order. It and x's rows are padded to 16 bytes.
  const u16* positions;
  int k;

  // `threads` threads call this together. It stores up to kRows rows, each value at address(row,
  // position in window).
  template <int kRows, class Card, class Address>
  DEVICE void run(const u8* x, i64 x_stride, int rows, u32 window_start, u32 window, int thread,
                  int threads, Address address) const {
    constexpr int kPieces =
        math::max(12 / (kRows + 1), 1);  // As many loads are in flight as registers allow.
#pragma unroll 1
    for (int first = 8 * thread; first < k; first += 8 * threads * kPieces) {
      Words<16> to[kPieces], values[kPieces][kRows];
      const auto start = [&](int piece) { return first + 8 * threads * piece; };
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        if (start(i) < k) to[i].read((const u8*)(positions + start(i)));
      Card::pdl_wait();  // The previous kernel may still be writing x, though not the positions.
#pragma unroll
      for (int i = 0; i < kPieces * kRows; ++i)
        if (start(i / kRows) < k)
          values[i / kRows][i % kRows].read(x + math::min(i % kRows, rows - 1) * x_stride +
                                            2 * start(i / kRows));
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (start(i) >= k) break;
        store(values[i], to[i], window_start, window, address);
      }
    }
  }

  // Scatters the same 8 columns of each row.
  template <int kRows, class Address>
  static DEVICE void store(const Words<16> (&rows)[kRows], const Words<16>& to, u32 window_start,
                           u32 window, Address address) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 position = half(to, i) - window_start;
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        ptx::store_if(position < window, address(row, position), half(rows[row], i));
    }
  }

 private:
  static DEVICE u16 half(const Words<16>& words, int i) {
    return words.word[i / 2] >> 16 * (i % 2);
  }
};
