// y = x @ w.T for up to 16 rows of x, at the speed of reading w.
//
// A block owns whole strips. It walks their tiles column by column, so that it reads x only once,
// and deals them out to its consumer warps in rounds. With 3 strips and 4 consumers:
//
//              column 0   1    2    3
//     strip 0     a0     a3   b2   c1        a, b, c: rounds, one slot of the weight ring each
//     strip 1     a1     b0   b3   c2        0 to 3:  consumers
//     strip 2     a2     b1   c0   c3
//
// One more warp fetches weights, and another x. Weights do not depend on the previous kernel, so
// their ring fills while that kernel still runs.
//
// Consumers add their products to sums in shared memory, in the order of the rounds, which makes
// the result the same in every run. There are enough copies of each strip's sums that no two tiles
// of a round share one.
#pragma once
#include "cards.cuh"
#include "matvec_tile.cuh"
#include "problem.cuh"

struct MatvecArguments {
  Problem problem;
  RingLayout weights, x;
  int zeros_at, sums_at, sums_end;  // A slot of zeros for masking x, and then the sums.
  int strips_per_block, blocks_with_one_more;
  int rounds_of_overlap;  // The next kernel starts when this many rounds are left to fetch.
};

// A position in a block's walk, which moves on by one round at a time.
struct TileCursor {
  u32 strip, column;
  const u32 strips, strip_step, column_step;

  DEVICE TileCursor(u32 first, u32 consumers, u32 strips)
      : strip(first % strips), column(first / strips), strips(strips),
        strip_step(consumers % strips), column_step(consumers / strips) {}

  // Returns the number of columns moved.
  DEVICE u32 advance() {
    u32 moved = column_step;
    strip += strip_step;
    if (strip >= strips) strip -= strips, ++moved;
    column += moved;
    return moved;
  }
};

template <class Format, class Number, int kTokens, int kFolds, class Card, class Epilogue>
struct Matvec {
  static constexpr int kRows = kTokens * Number::kTerms;
  using Tile = MatvecTile<Format, typename Number::Operand, kRows, kFolds>;

  const MatvecArguments& arguments;
  const Problem& problem = arguments.problem;
  const int lane = ptx::keep(threadIdx.x % kLanes);
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int consumers = blockDim.x / kLanes - 2;
  // Up to four tokens have a kernel each; larger counts are upper bounds.
  const int tokens = kTokens <= 4 ? kTokens : problem.tokens;

  const int block = blockIdx.x;
  const int first_strip =
      block * arguments.strips_per_block + lesser(block, arguments.blocks_with_one_more);
  const int strips = arguments.strips_per_block + (block < arguments.blocks_with_one_more);
  const int columns = problem.columns();
  const Shared sums = ptx::shared_start() + arguments.sums_at;

  static constexpr int kSumBytes = Tile::kSumFragments * sizeof(SumFragment);
  DEVICE u32 sum_slots() const { return (consumers + strips - 1u) / strips * strips; }

  DEVICE void run() const {
    set_up();
    __syncthreads();
    if (warp == consumers) fetch_weights();
    else if (warp > consumers) fetch_x();
    else consume();
    Card::wait_for_previous_kernel();
    __syncthreads();
    store();
  }

  DEVICE void set_up() const {
    Ring(arguments.weights).init(Card::kFetchArrivals, consumers);
    Ring(arguments.x).init(kLanes, strips);
    Card::publish_barriers();
#pragma unroll 1
    for (int at = arguments.zeros_at + 16 * threadIdx.x; at < arguments.sums_end; at += 16 * blockDim.x)
      *ptx::pointer<Words<16>>(ptx::shared_start() + at) = {};
  }

  DEVICE void fetch_weights() const {
    Ring ring(arguments.weights);
    TileCursor tile(lane, consumers, strips);
#pragma unroll 1
    for (int left = strips * columns; left > 0; left -= consumers) {
      if (left <= arguments.rounds_of_overlap * consumers) Card::let_next_kernel_start();
      const u8* strip = Epilogue::template find_strip<Format>(problem, first_strip + tile.strip);
      ring.wait_until_free();
      Card::template fetch_tiles<Format>(ring, lane, lesser(left, consumers), strip, tile.column);
      ring.advance();
      tile.advance();
    }
  }

  // Each lane copies 8 k of every row. Past the end of a row it reads nothing and writes zeros.
  DEVICE void fetch_x() const {
    Ring ring(arguments.x);
    Card::wait_for_previous_kernel();
#pragma unroll 1
    for (int column = 0; column < columns; ++column, ring.advance()) {
      const int k = column * kTileK + 8 * lane;
      const int bytes = 2 * lesser(greater(problem.k - k, 0), 8);
      const u8* from = problem.x + (bytes ? 2 * (i64)k : 0);
      ring.wait_until_free();
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        if (row < tokens * Number::kTerms)
          ptx::copy_async(ring.data() + Tile::place_in_slot(row, 8 * lane),
                          from + row * problem.x_stride, bytes);
      ptx::arrive_after_copies(ring.full());
    }
  }

  // The planner gives x at least as many slots as a round has columns, and columns land in order.
  // So the slot that a warp waits for has been filled on the lap before, and its parity is safe.
  DEVICE void consume() const {
    Ring weights(arguments.weights), round_before = weights.lap_before(), x(arguments.x);
    const Tile multiplier(lane, ptx::shared_start() + arguments.zeros_at);
    TileCursor tile(warp, consumers, strips);
    x.advance(tile.column);

    const u32 sums_size = ptx::keep_uniform(sum_slots() * kSumBytes);
    const Shared lane_sums = ptx::keep(sums + lane * sizeof(SumFragment));
    u32 sums_at = warp * kSumBytes;

#pragma unroll 1
    for (int left = strips * columns - warp; left > 0; left -= consumers) {
      SumFragment product[Tile::kOctets];
      weights.wait_until_full();
      x.wait_until_full();
      multiplier.multiply(product, ptx::pointer(weights.data() + warp * Format::kTileBytes), x.data());
      x.release(lane);

      round_before.wait_until_released();
#pragma unroll
      for (int octet = 0; octet < Tile::kOctets; ++octet) {
        SumFragment& stored = ptx::pointer<SumFragment>(lane_sums + sums_at)[octet * kLanes];
        SumFragment sum = stored;
#pragma unroll
        for (int i = 0; i < 4; ++i) sum.value[i] = ptx::add(sum.value[i], product[octet].value[i]);
        stored = sum;
      }
      weights.release(lane);

      round_before = weights;
      weights.advance();
      x.advance(tile.advance());
      sums_at += consumers * kSumBytes;
      if (sums_at >= sums_size) sums_at -= sums_size;
    }
  }

  DEVICE void store() const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < strips * kTokens * kStripChannels; i += blockDim.x) {
      const int channel = i % kStripChannels, token = i / kStripChannels % kTokens;
      const int strip = i / kStripChannels / kTokens;
      if (token >= tokens) continue;
      float sum = 0;
#pragma unroll 2
      for (int copy = 0; copy < consumers; copy += strips)
#pragma unroll
        for (int term = 0; term < Number::kTerms; ++term)
          sum = ptx::add(sum, Tile::read_sum(ptx::pointer<SumFragment>(sums + (copy + strip) * kSumBytes),
                                             token * Number::kTerms + term, channel));
      Epilogue::template store<Number>(problem, token, first_strip + strip, channel, sum);
    }
  }
};

// The bound allows 96 registers: 20 warps then fit on an SM, as one block or as the blocks of two
// consecutive kernels.
template <class Format, class Number, int kTokens, int kFolds, class Card, class Epilogue>
__global__ void __launch_bounds__(20 * kLanes)
    matvec(const __grid_constant__ MatvecArguments arguments) {
  Matvec<Format, Number, kTokens, kFolds, Card, Epilogue>{arguments}.run();
}
