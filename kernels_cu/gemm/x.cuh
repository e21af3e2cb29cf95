// The two ways to fill the GEMM's ring of x. A slot holds a unit of each row, in wgmma's 128-byte
// swizzle, which also suits ldmatrix. Past the end of a row it holds zeros.
//
// fetch() is called by kThreads threads, and brings a batch's rows for some columns.
#pragma once
#include "product/problem.cuh"
#include "pipeline/pipeline.cuh"

constexpr int kXRowBytes = 2 * kUnitK;

DEVICE u32 place_in_x_slot(u32 row, u32 k) { return row * kXRowBytes + (2 * k ^ row % 8 * 16); }

struct XArguments {
  TensorMap map;  // Its box is a unit of a whole token tile.
  int box_bytes;
};

// By the copy engine, which spares the consumers' instruction slots. sm_90.
template <class Number>
struct XByBoxes {
  static constexpr int kThreads = 1;

  static DEVICE void prepare(const XArguments& x) { ptx::prefetch_map(x.map); }

  // Consumers work on `together` columns at once, so those are fetched side by side.
  static DEVICE void fetch(Ring& ring, const XArguments& x, const Problem&, Batch batch,
                           int first_column, int columns, int together) {
#pragma unroll 1
    for (int column = 0; column < columns; column += together) {
#pragma unroll 1
      for (int unit = 0; unit < kTileUnits; ++unit, ring.advance())
#pragma unroll 1
        for (int i = 0; i < lesser(together, columns - column); ++i) {
          const Ring slot = ring.ahead(i * kTileUnits);
          slot.wait_until_free();
          ptx::arrive_expecting(slot.full(), x.box_bytes);
          ptx::copy_box(slot.data(), x.map, (first_column + column + i) * kTileK + unit * kUnitK,
                        batch.first * Number::kTerms, slot.full());
        }
      ring.advance((together - 1) * kTileUnits);
    }
  }
};

// By two warps, 8 rows at a time: for earlier cards, and for rows that are scattered.
template <class Number, class Epilogue, int kOctets>
struct XByThreads {
  static constexpr int kThreads = 2 * kLanes;

  static DEVICE void prepare(const XArguments&) {}

  static DEVICE void fetch(Ring& ring, const XArguments&, const Problem& problem, Batch batch,
                           int first_column, int columns, int) {
    const int first_row = threadIdx.x % kThreads / 8, piece = threadIdx.x % 8;
    const int rows = batch.tokens * Number::kTerms - first_row;
    const u32 at = ptx::keep(place_in_x_slot(first_row, 8 * piece));
    const u8* x = problem.x + 2 * ((i64)first_column * kTileK + 8 * piece);
    int left = problem.k - first_column * kTileK;

    // Rows in order are 8 apart. Routed ones are looked up once, and kept in registers.
    const i64 first_at = row_at(problem, batch, first_row);
    i64 routed_at[Epilogue::kRouted ? kOctets : 1];
    if constexpr (Epilogue::kRouted)
#pragma unroll
      for (int i = 0; i < kOctets; ++i) routed_at[i] = row_at(problem, batch, first_row + 8 * i);

#pragma unroll 1
    for (int unit = 0; unit < columns * kTileUnits; ++unit, left -= kUnitK, x += kXRowBytes) {
      ring.wait_until_free();
      if (left >= kUnitK) {
        const u8* from = x + first_at;
#pragma unroll(Epilogue::kRouted ? kOctets : 4)
        for (int i = 0; i < kOctets; ++i, from += 8 * problem.x_stride) {
          if constexpr (Epilogue::kRouted) from = x + routed_at[i];
          if (8 * i < rows) ptx::copy_async(ring.data() + at + 8 * i * kXRowBytes, from);
        }
      } else {
        const int bytes = 2 * lesser(greater(left - 8 * piece, 0), 8);
#pragma unroll 1
        for (int row = 0; row < rows; row += 8)
          ptx::copy_async(ring.data() + at + row * kXRowBytes,
                          bytes ? x + row_at(problem, batch, first_row + row) : problem.x, bytes);
      }
      ptx::arrive_after_copies(ring.full());
      ring.advance();
    }
  }

  static DEVICE i64 row_at(const Problem& problem, Batch batch, int row) {
    const int position = batch.first + lesser(row / Number::kTerms, batch.tokens - 1);
    const i64 token = Epilogue::x_token(problem, position);
    return (token * Number::kTerms + row % Number::kTerms) * problem.x_stride;
  }
};
