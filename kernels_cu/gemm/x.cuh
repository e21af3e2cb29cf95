// The GEMM's sources of x. A stage holds a unit of each row, in wgmma's 128-byte
// swizzle, which also suits ldmatrix. Past the end of a row it holds zeros.
//
// fetch() is called by kThreads threads, and brings a batch's rows for some k tiles. kArrivals of
// those threads arrive at each stage's barrier.
#pragma once
#include "pipeline/pipeline.cuh"
#include "product/routing.cuh"

constexpr int kXRowBytes = 2 * kUnitK;

DEVICE u32 offset_in_x_stage(u32 row, u32 k) {
  return row * kXRowBytes + ((2 * k) ^ (row % 8 * 16));
}

struct XArguments {
  TensorMap map;  // The TMA box is 64 k of every row of a token tile.
  int box_bytes;
};

// This source copies by TMA (sm_90), which leaves more issue slots to the consumers. They soon
// drain a stage of few rows, so the loop of the one thread that issues the copies must be short.
struct XByTma {
  static constexpr int kThreads = kLanes, kArrivals = 1;

  static DEVICE void prepare(const XArguments& x) { ptx::prefetch_map(x.map); }

  // A whole warp calls this. Consumers work on `together` k tiles at once, so those are fetched
  // side by side.
  template <class Number, class Routing, int kN8s, bool kForWgmma>
  static DEVICE void fetch(Pipeline& pipeline, const XArguments& x, const Problem&, Batch batch,
                           int first_k_tile, int k_tiles, int together) {
    static_assert(!Routing::kGathers, "a box holds neighbouring rows");
    if (!ptx::is_elected()) return;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; k_tile += together) {
#pragma unroll 1
      for (int unit = 0; unit < kTileUnits; ++unit, pipeline.advance())
#pragma unroll 1
        for (int i = 0; i < math::min(together, k_tiles - k_tile); ++i) {
          const Pipeline stage = pipeline.ahead(i * kTileUnits);
          stage.wait_until_free();  // Its consumers are done with what it held.
          if constexpr (!kForWgmma) ptx::fence_async();  // See Hopper::fetch_tiles.
          ptx::arrive_expecting(stage.full(), x.box_bytes);
          ptx::tma_load_2d(stage.data(), x.map,
                           (first_k_tile + k_tile + i) * kTileK + unit * kUnitK,
                           batch.first * Number::kTerms, stage.full());
        }
      pipeline.advance((together - 1) * kTileUnits);
    }
  }
};

// This source is for cards without TMA. Two warps copy with cp.async, each 4 rows at a time. A
// stage's barriers take longer than its copies, so the warps fill alternate stages. The planner
// gives x an even number of stages.
struct XByThreads {
  static constexpr int kThreads = 2 * kLanes, kArrivals = kLanes;

  static DEVICE void prepare(const XArguments&) {}

  template <class Number, class Routing, int kN8s, bool kForWgmma>
  static DEVICE void fetch(Pipeline& pipeline, const XArguments&, const Problem& problem,
                           Batch batch, int first_k_tile, int k_tiles, int) {
    static_assert(!Routing::kGathers, "its rows are 4 apart");
    const int first_row = threadIdx.x % kLanes / 8, piece = threadIdx.x % 8;
    const int own = threadIdx.x / kLanes % 2, rows = batch.tokens * Number::kTerms - first_row;
    const u32 at = ptx::keep(offset_in_x_stage(first_row, 8 * piece));
    const u8* x = problem.x + 16 * piece +
                  find_x_row<Routing, Number::kTerms>(problem, batch, first_row) * problem.x_stride;

#pragma unroll 1
    for (int k = first_k_tile * kTileK + own * kUnitK; k < (first_k_tile + k_tiles) * kTileK;
         k += 2 * kUnitK, pipeline.advance(2)) {
      const Pipeline stage = pipeline.ahead(own);
      stage.wait_until_free();  // Its consumers are done with what it held.
      if (k + kUnitK <= problem.k) {
        const u8* from = x + 2ll * k;
#pragma unroll
        for (int i = 0; i < 2 * kN8s; ++i, from += 4 * problem.x_stride) {
          // Every other step moves the swizzle on by four rows.
          const Shared to = stage.data() + (at ^ i % 2 * 64) + 4 * i * kXRowBytes;
          ptx::copy_async_if(4 * i < rows, to, from);
        }
      } else {
        const int bytes = 2 * math::min(math::max(problem.k - k - 8 * piece, 0), 8);
#pragma unroll 1
        for (int i = 0; 4 * i < rows; ++i)
          ptx::copy_async(stage.data() + (at ^ i % 2 * 64) + 4 * i * kXRowBytes,
                          bytes ? x + 2ll * k + 4 * i * problem.x_stride : problem.x, bytes);
      }
      // The stage is full once every lane's copies have landed.
      ptx::arrive_after_copies(stage.full());
    }
  }
};

// This source gathers rows by index. Three warps copy 12 rows at a time. The indices are looked up
// once, spread over the four lanes of a quad, and read by shuffles. The host keeps x's stride
// within 32 bits, so that an address takes one instruction.
struct XGathered {
  static constexpr int kThreads = 3 * kLanes, kArrivals = kThreads, kStep = kThreads / 8;

  static DEVICE void prepare(const XArguments&) {}

  template <class Number, class Routing, int kN8s, bool kForWgmma>
  static DEVICE void fetch(Pipeline& pipeline, const XArguments&, const Problem& problem,
                           Batch batch, int first_k_tile, int k_tiles, int) {
    constexpr int kCount = (8 * kN8s + kStep - 1) / kStep;
    // keep() makes the compiler recompute what derives from this for each output tile, since a
    // producer has no registers to keep it in.
    const u32 thread = ptx::keep(threadIdx.x) % kThreads;
    const int first_row = thread / 8, piece = thread % 8;
    const int rows = batch.tokens * Number::kTerms - first_row;
    const u32 at = ptx::keep(offset_in_x_stage(first_row, 8 * piece));
    u32 sources[(kCount + 3) / 4];
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      sources[i / 4] =
          find_x_row<Routing, Number::kTerms>(problem, batch, first_row + kStep * (i + piece % 4));

#pragma unroll 1
    for (int k = first_k_tile * kTileK; k < (first_k_tile + k_tiles) * kTileK;
         k += kUnitK, pipeline.advance()) {
      pipeline.wait_until_free();  // Its consumers are done with what it held.
      const int bytes = 2 * math::min(math::max(problem.k - k - 8 * piece, 0), 8);
      const auto copy_rows = [&](bool is_whole) {
        const u8* x = ptx::keep(problem.x + (is_whole || bytes ? 2 * (k + 8 * piece) : 0));
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const u8* from = x + (u64)ptx::from_quad(sources[i / 4], i % 4) * u32(problem.x_stride);
          // Every other step moves the swizzle on by four rows.
          const Shared to = pipeline.data() + (at ^ i % 2 * 64) + kStep * i * kXRowBytes;
          if (kStep * i >= rows) continue;
          if (is_whole) ptx::copy_async(to, from);
          else ptx::copy_async(to, from, bytes);
        }
      };
      if (k + kUnitK <= problem.k) copy_rows(true);
      else copy_rows(false);
      // The stage is full once every thread's copies have landed.
      ptx::arrive_after_copies(pipeline.full());
    }
  }
};
