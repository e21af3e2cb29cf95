// The matvec's sources of x. A stage of their pipeline holds one k tile of every row, as
// MatvecTile lays it out.
//
//   set_up()   by the block, before its first barrier
//   produce()  by the warp that fetches x
//   prepare()  by the consumers, before their first round
#pragma once
#include "pipeline/pipeline.cuh"
#include "product/problem.cuh"

// x as it lies in memory.
struct XCopied {
  template <class Job>
  static DEVICE void set_up(const Job&) {}
  template <class Job>
  static DEVICE void prepare(const Job&) {}

  // Each lane copies 8 k of every row. Past the end of a row it reads nothing and writes zeros.
  template <class Job>
  static DEVICE void produce(const Job& job) {
    using Tile = typename Job::Tile;
    constexpr int kRows = Tile::kRows, kTerms = Tile::Number::kTerms;
    const Problem& problem = job.problem;
    Pipeline pipeline(job.schedule.x);
    const int rows = job.tokens * kTerms, lane = job.lane;
    u32 offsets[math::min(kRows, 8)];
#pragma unroll
    for (int row = 0; row < math::min(kRows, 8); ++row)
      offsets[row] = ptx::keep(Tile::offset_in_stage(row, 8 * lane));
    const i64 first_row = (i64)Job::Routing::x_token(problem, job.batch_index) * kTerms;
    const u8* x = problem.x + first_row * problem.x_stride +
                  (i64)job.first_k_tile * Tile::kRowBytes + 16 * lane;
    const int k = math::min(job.k_tiles * kTileK, problem.k - job.first_k_tile * kTileK);
    Job::Card::pdl_wait();  // The previous kernel may still be writing x.

#pragma unroll 1
    for (int left = k; left > 0; left -= kTileK, x += Tile::kRowBytes, pipeline.advance()) {
      pipeline.wait_until_free();  // Every strip is done with what the stage held.
      const Shared stage = pipeline.data();
      if (left >= kTileK) {
        const u8* from = x;
#pragma unroll
        for (int row = 0; row < kRows; ++row, from += problem.x_stride)
          if (row <= kRows / 2 || row < rows)
            ptx::copy_async(stage + offsets[row % 8] + row / 8 * 8 * Tile::kRowBytes, from);
      } else {
        const int bytes = 2 * math::min(math::max(left - 8 * lane, 0), 8);
#pragma unroll 1
        for (int row = 0; row < rows; ++row)
          ptx::copy_async(stage + Tile::offset_in_stage(row, 8 * lane),
                          bytes ? x + row * problem.x_stride : problem.x, bytes);
      }
      ptx::arrive_after_copies(pipeline.full());  // It is full once every lane's have landed.
    }
  }
};

// x in the order of an act-order weight. The consumers bring all of it in themselves, and the
// planner gives it a cleared stage for every k tile.
struct XScattered {
  template <class Job>
  static DEVICE void set_up(const Job& job) {
    Pipeline(job.schedule.scattered).init(1, job.consumers);
  }

  // The stages count as full from the start, so that the rounds need not know of the scatter.
  template <class Job>
  static DEVICE void produce(const Job& job) {
    const Pipeline pipeline(job.schedule.x);
#pragma unroll 1
    for (int k_tile = 0; k_tile < job.k_tiles; ++k_tile) ptx::arrive(pipeline.ahead(k_tile).full());
  }

  template <class Job>
  static DEVICE void prepare(const Job& job) {
    using Tile = typename Job::Tile;
    static_assert(Tile::Number::kTerms == 1 && !Job::Routing::kRouted,
                  "only 16-bit tokens in order can be scattered");
    const Problem& problem = job.problem;
    const Shared stages = Pipeline(job.schedule.x).data();
    const auto address = [=](int row, u32 k) { return stages + Tile::offset_in_stage(row, k); };
    problem.scatter.run<Tile::kRows, typename Job::Card>(
        problem.x, problem.x_stride, job.tokens, job.first_k_tile * kTileK, job.k_tiles * kTileK,
        threadIdx.x, job.consumers * kLanes, address);
    // Each consumer reads what all of them have written. This is no bar.sync, since with one
    // racecheck reports the sums as raced across the barrier in finish().
    const Pipeline scattered(job.schedule.scattered);
    scattered.release();
    scattered.wait_until_released();
  }
};
