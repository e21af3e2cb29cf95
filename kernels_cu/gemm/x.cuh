// The GEMM's sources of x. A stage holds a unit of each row, in wgmma's 128-byte
// swizzle, which also suits ldmatrix. Past the end of a row it holds zeros.
//
// fetch() is called by kThreads threads, and brings a batch's rows for some k tiles.
#pragma once
#include "pipeline/pipeline.cuh"
#include "product/problem.cuh"

constexpr int kXRowBytes = 2 * kUnitK;

DEVICE u32 offset_in_x_stage(u32 row, u32 k) {
  return row * kXRowBytes + ((2 * k) ^ (row % 8 * 16));
}

struct XArguments {
  TensorMap map;  // Its box is a unit of a whole token tile.
  int box_bytes;
};

// By TMA, which leaves the consumers more instructions. sm_90.
struct XByTma {
  static constexpr int kThreads = 1;

  static DEVICE void prepare(const XArguments& x) { ptx::prefetch_map(x.map); }

  // Consumers work on `together` k tiles at once, so those are fetched side by side.
  template <class Number, class Routing, int kN8s>
  static DEVICE void fetch(Pipeline& pipeline, const XArguments& x, const Problem&, Batch batch,
                           int first_k_tile, int k_tiles, int together) {
    static_assert(!Routing::kRouted,
                  "a box holds neighbouring rows, and routed ones are scattered");
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; k_tile += together) {
#pragma unroll 1
      for (int unit = 0; unit < kTileUnits; ++unit, pipeline.advance())
#pragma unroll 1
        for (int i = 0; i < math::min(together, k_tiles - k_tile); ++i) {
          const Pipeline stage = pipeline.ahead(i * kTileUnits);
          stage.wait_until_free();  // Its consumers are done with what it held.
          ptx::arrive_expecting(stage.full(), x.box_bytes);
          ptx::tma_load_2d(stage.data(), x.map,
                           (first_k_tile + k_tile + i) * kTileK + unit * kUnitK,
                           batch.first * Number::kTerms, stage.full());
        }
      pipeline.advance((together - 1) * kTileUnits);
    }
  }
};

// By two warps, 8 rows at a time: for earlier cards, and for rows that are scattered.
struct XByThreads {
  static constexpr int kThreads = 2 * kLanes;

  static DEVICE void prepare(const XArguments&) {}

  template <class Number, class Routing, int kN8s>
  static DEVICE void fetch(Pipeline& pipeline, const XArguments&, const Problem& problem,
                           Batch batch, int first_k_tile, int k_tiles, int) {
    const int first_row = threadIdx.x % kThreads / 8, piece = threadIdx.x % 8;
    const int rows = batch.tokens * Number::kTerms - first_row;
    const u32 at = ptx::keep(offset_in_x_stage(first_row, 8 * piece));
    const u8* x = problem.x + 2 * ((i64)first_k_tile * kTileK + 8 * piece);
    int left = problem.k - first_k_tile * kTileK;

    // Rows in order are 8 apart. Routed ones are looked up once, and kept in registers.
    const i64 first_at = row_at<Number, Routing>(problem, batch, first_row);
    i64 routed_at[Routing::kRouted ? kN8s : 1];
    if constexpr (Routing::kRouted)
#pragma unroll
      for (int i = 0; i < kN8s; ++i)
        routed_at[i] = row_at<Number, Routing>(problem, batch, first_row + 8 * i);

#pragma unroll 1
    for (int unit = 0; unit < k_tiles * kTileUnits; ++unit, left -= kUnitK, x += kXRowBytes) {
      pipeline.wait_until_free();  // Its consumers are done with what it held.
      if (left >= kUnitK) {
        const u8* from = x + first_at;
#pragma unroll(Routing::kRouted ? kN8s : 4)
        for (int i = 0; i < kN8s; ++i, from += 8 * problem.x_stride) {
          if constexpr (Routing::kRouted) from = x + routed_at[i];
          if (8 * i < rows) ptx::copy_async(pipeline.data() + at + 8 * i * kXRowBytes, from);
        }
      } else {
        const int bytes = 2 * math::min(math::max(left - 8 * piece, 0), 8);
#pragma unroll 1
        for (int row = 0; row < rows; row += 8)
          ptx::copy_async(
              pipeline.data() + at + row * kXRowBytes,
              bytes ? x + row_at<Number, Routing>(problem, batch, first_row + row) : problem.x,
              bytes);
      }
      ptx::arrive_after_copies(pipeline.full());  // It is full once every thread's have landed.
      pipeline.advance();
    }
  }

  template <class Number, class Routing>
  static DEVICE i64 row_at(const Problem& problem, Batch batch, int row) {
    const int position = batch.first + math::min(row / Number::kTerms, batch.tokens - 1);
    const i64 token = Routing::x_token(problem, position);
    return (token * Number::kTerms + row % Number::kTerms) * problem.x_stride;
  }
};
