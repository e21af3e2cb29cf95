// The matvec's sources of x. A stage of their pipeline holds one k tile of every row, as
// MatvecRows lays it out.
//
//   set_up()          is called by the whole block, before its first barrier
//   produce()         is called by the warp that fetches x
//   prepare()         is called by the consumers, before their first round
//   apply_deferred()  scales the finished sums of two rows, from a given one on
#pragma once
#include "pipeline/pipeline.cuh"
#include "product/problem.cuh"

constexpr int kMatvecProducers = 2;  // One warp fetches weights, and another x.

// The base of sources whose operands need no factor afterwards.
struct XComplete {
  template <class Job>
  static DEVICE void apply_deferred(const Job&, SumFragment&, int) {}
};

// This source copies x from global memory as it is.
struct XCopied : XComplete {
  template <class Job>
  static DEVICE void set_up(const Job&) {}
  template <class Job>
  static DEVICE void prepare(const Job&) {}

  // Each lane copies 8 k of every row. Past the end of a row it reads nothing and writes zeros.
  template <class Job>
  static DEVICE void produce(const Job& job) {
    using Rows = typename Job::Rows;
    constexpr int kRows = Rows::kRows, kTerms = Rows::Number::kTerms;
    const Problem& problem = job.problem;
    Pipeline pipeline(job.schedule.x);
    const int rows = job.tokens * kTerms, lane = job.lane;
    u32 offsets[math::min(kRows, 8)];
#pragma unroll
    for (int row = 0; row < math::min(kRows, 8); ++row)
      offsets[row] = ptx::keep(Rows::offset_in_stage(row, 8 * lane));
    const i64 first_row = (i64)Job::Routing::x_token(problem, job.batch_index) * kTerms;
    const u8* x = problem.x + first_row * problem.x_stride +
                  (i64)job.first_k_tile * Rows::kRowBytes + 16 * lane;
    const int k = math::min(job.k_tiles * kTileK, problem.k - job.first_k_tile * kTileK);
    job.wait_for_x();

#pragma unroll 1
    for (int left = k; left > 0; left -= kTileK, x += Rows::kRowBytes, pipeline.advance()) {
      // Nobody would release the stages of a dropped row.
      if (Job::Routing::kRouted && k - left == pipeline.stages() * kTileK &&
          !job.wait_for_batch().tokens)
        return;
      pipeline.wait_until_free();  // Every strip is done with what the stage held.
      const Shared stage = pipeline.data();
      if (left >= kTileK) {
        const u8* from = x;
#pragma unroll
        for (int row = 0; row < kRows; ++row, from += problem.x_stride)
          if (row < Rows::kFewestTokens * kTerms || row < rows)
            ptx::copy_async(stage + offsets[row % 8] + row / 8 * 8 * Rows::kRowBytes, from);
      } else {
        const int bytes = 2 * math::min(math::max(left - 8 * lane, 0), 8);
#pragma unroll 1
        for (int row = 0; row < rows; ++row)
          ptx::copy_async(stage + Rows::offset_in_stage(row, 8 * lane),
                          bytes ? x + row * problem.x_stride : problem.x, bytes);
      }
      // The stage is full once every lane's copies have landed.
      ptx::arrive_after_copies(pipeline.full());
    }
  }
};

// This source copies x times the norm's gain, which the kernel before has written along with each
// token's factor: see product/norm.cuh.
struct XDeferred : XCopied {
  template <class Job>
  static DEVICE float* factors(const Job& job) {
    return ptx::pointer<float>(ptx::shared_start() + job.schedule.source_at);
  }

  template <class Job>
  static DEVICE void produce(const Job& job) {
    XCopied::produce(job);
    if (job.lane < Job::Rows::kTokens)
      factors(job)[job.lane] = job.problem.norm.factors[math::min(job.lane, job.tokens - 1)];
  }

  // The block has synchronized since the factors were written.
  template <class Job>
  static DEVICE void apply_deferred(const Job& job, SumFragment& sum, int first_row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = math::min((first_row + i % 2) / Job::kTerms, Job::Rows::kTokens - 1);
      sum.value[i] = ptx::mul(sum.value[i], factors(job)[token]);
    }
  }
};

// The base of the sources whose consumers load all of x into shared memory before the first round.
// The planner gives x a zeroed stage for every k tile.
struct XResident : XComplete {
  template <class Job>
  static DEVICE void set_up(const Job& job) {
    Pipeline(job.schedule.meeting).init(1, job.consumers);
  }

  // The stages count as full from the start, so that the rounds need not know where x came from.
  template <class Job>
  static DEVICE void produce(const Job& job) {
    const Pipeline pipeline(job.schedule.x);
#pragma unroll 1
    for (int k_tile = 0; k_tile < job.k_tiles; ++k_tile) ptx::arrive(pipeline.ahead(k_tile).full());
  }

  // Synchronizes the consumer warps. It uses an mbarrier, because with bar.sync racecheck reports a
  // race on the sums across the barrier in finish().
  static DEVICE void meet(Pipeline& meeting) {
    meeting.release();
    meeting.wait_until_released();
    meeting.advance();
  }
};

// This source permutes the columns of x into the order of an act-order weight.
struct XScattered : XResident {
  template <class Job>
  static DEVICE void prepare(const Job& job) {
    using Rows = typename Job::Rows;
    static_assert(Rows::Number::kTerms == 1 && !Job::Routing::kRouted,
                  "only 16-bit tokens in order can be scattered");
    const Problem& problem = job.problem;
    const Shared stages = Pipeline(job.schedule.x).data();
    const auto address = [=](int row, u32 k) { return stages + Rows::offset_in_stage(row, k); };
    problem.scatter.run<Rows::kRows, typename Job::Card>(
        problem.x, problem.x_stride, job.tokens, job.first_k_tile * kTileK, job.k_tiles * kTileK,
        threadIdx.x, job.consumers * kLanes, address);
    Pipeline meeting(job.schedule.meeting);
    meet(meeting);  // Each consumer reads what all of them have written.
  }
};

// This source applies the RMS norm to x, which it reads in its own type. With kScatters, it also
// permutes the columns as XScattered does. Every block needs whole rows for the norm, but keeps
// only its own k tiles.
template <bool kScatters>
struct XNormed : XResident {
  template <class Job>
  static DEVICE void apply_deferred(const Job& job, SumFragment& sum, int first_row) {
    if constexpr (Normalizer<typename Job::Rows::Number, 1>::kCanDefer)
      XDeferred::apply_deferred(job, sum, first_row);
  }

  template <class Job>
  static DEVICE void prepare(const Job& job) {
    using Rows = typename Job::Rows;
    using Number = typename Rows::Number;
    const Problem& problem = job.problem;
    const u8* x = problem.x + Job::Routing::x_token(problem, job.batch_index) * problem.x_stride;
    const Shared stages = Pipeline(job.schedule.x).data();
    const u32 window_start = job.first_k_tile * kTileK, window = job.k_tiles * kTileK;
    Pipeline meeting(job.schedule.meeting);
    float* const factors = XDeferred::factors(job);

    // As many tokens are normed at a time as registers allow.
    constexpr int kTokens = Rows::kRows <= 4 ? Rows::kTokens : Rows::kTokens / 2;
    constexpr int kRows = kTokens * Number::kTerms;
#pragma unroll 1
    for (int first = 0; first < math::min(job.tokens, Rows::kTokens); first += kTokens) {
      const auto at = [=](int row, u32 k) {
        return stages + Rows::offset_in_stage(first * Number::kTerms + row, k);
      };
      const auto emit = [&](int start, const Words<16>(&rows)[kRows]) {
        if constexpr (kScatters) {
          Words<16> positions;
          positions.read((const u8*)(problem.scatter.positions + start));
          Scatter::store(rows, positions, window_start, window, at);
        } else if (start - window_start < window) {
#pragma unroll
          for (int row = 0; row < kRows; ++row)
            *ptx::pointer<Words<16>>(at(row, start - window_start)) = rows[row];
        }
      };
      Normalizer<Number, kTokens, kScatters> normalizer(
          problem.norm, x + first * problem.x_stride, problem.x_stride, job.tokens - first,
          job.consumers * kLanes, factors + Rows::kTokens + first * job.consumers);
      job.wait_for_x();  // The previous kernel may also be writing the gain.
      constexpr bool kDefers = decltype(normalizer)::kCanDefer;
      const float factor = normalizer.template run<kDefers>([&] { meet(meeting); }, emit);
      if (!kDefers) meet(meeting);  // Each consumer reads what all of them have written.
      else if (threadIdx.x < kTokens) factors[first + threadIdx.x] = factor;
    }
  }
};
