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
//
// With few strips to a block, x would cost more to read than the weights. The blocks of a cluster
// then pool their strips and split the columns.
#pragma once
#include "cards.cuh"
#include "epilogues.cuh"
#include "inbox.cuh"
#include "matvec_tile.cuh"
#include "segments.cuh"

struct MatvecArguments {
  Problem problem;
  RingLayout weights, x, inbox;
  int zeros_at, sums_at, sums_end;    // A slot of zeros for masking x, and then the sums.
  int blocks, clusters;               // In all, and for each batch.
  int share, clusters_with_one_more;  // In units of the epilogue's strips.
  int split_bits;                     // A cluster has 2^split_bits blocks.
};

// A position in a block's walk, which moves on by one round at a time.
struct TileCursor {
  u32 strip, column;
  const u32 strips, strip_step, column_step;

  DEVICE TileCursor(u32 first, u32 consumers, u32 strips)
      : strip(first % strips),
        column(first / strips),
        strips(strips),
        strip_step(consumers % strips),
        column_step(consumers / strips) {}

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
  static constexpr int kJoined = Epilogue::kStrips;
  static constexpr int kRows = kTokens * Number::kTerms;
  using Tile = MatvecTile<Format, typename Number::Operand, kRows, kFolds>;

  using Arguments = MatvecArguments;

  const Arguments& arguments;
  const u32 block;
  const Problem& problem = arguments.problem;
  const int lane = ptx::keep(threadIdx.x % kLanes);
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int consumers = blockDim.x / kLanes - 2;
  // Up to four tokens have a kernel each; larger counts are upper bounds.
  const int tokens = kTokens <= 4 ? kTokens : problem.tokens;

  const int split_bits = Card::kClusters ? arguments.split_bits : 0;
  const int rank = block & (1 << split_bits) - 1;
  const int batch_index = Epilogue::kRouted ? (block >> split_bits) / arguments.clusters : 0;
  const int cluster = (block >> split_bits) - batch_index * arguments.clusters;
  const int first_strip =
      kJoined * (cluster * arguments.share + lesser(cluster, arguments.clusters_with_one_more));
  const int strips = kJoined * (arguments.share + (cluster < arguments.clusters_with_one_more));
  const int first_column = rank * problem.columns() >> split_bits;
  const int columns = ((rank + 1) * problem.columns() >> split_bits) - first_column;
  const Shared sums = ptx::shared_start() + arguments.sums_at;

  static constexpr int kSumBytes = Tile::kSumFragments * sizeof(SumFragment);
  DEVICE u32 sum_slots() const { return (consumers + strips - 1u) / strips * strips; }

  // Routed tokens come one to a batch, and ungrouped: a batch's number is its position.
  DEVICE Batch find_batch() const { return Epilogue::batch(problem, batch_index, tokens); }

  DEVICE void run() const {
    Card::let_next_kernel_start();
    set_up();
    __syncthreads();
    if (warp == consumers) fetch_weights();
    else if (warp > consumers) fetch_x();
    else consume();
    Card::wait_for_previous_kernel();
    __syncthreads();
    if constexpr (Card::kClusters)
      if (split_bits) return store_together();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < outputs(); i += blockDim.x) {
      float results[kJoined][1];
#pragma unroll
      for (int j = 0; j < kJoined; ++j) results[j][0] = own_sum(i, j);
      store(i, results);
    }
  }

  DEVICE void set_up() const {
    Ring(arguments.weights).init(Card::kFetchArrivals, consumers);
    Ring(arguments.x).init(kLanes, strips);
    Card::publish_barriers();
    if constexpr (Card::kClusters)
      if (split_bits)
        Inbox(arguments.inbox).open(kJoined * outputs() * sizeof(float)), Inbox::allow_sending();
#pragma unroll 1
    for (int at = arguments.zeros_at + 16 * threadIdx.x; at < arguments.sums_end;
         at += 16 * blockDim.x)
      *ptx::pointer<Words<16>>(ptx::shared_start() + at) = {};
  }

  DEVICE void fetch_weights() const {
    Ring ring(arguments.weights);
    TileCursor tile(lane, consumers, strips);
    if (Epilogue::kRouted) Card::wait_for_previous_kernel();
    const Batch batch = find_batch();
#pragma unroll 1
    for (int left = strips * columns; left > 0; left -= consumers) {
      const u8* strip = Epilogue::find_strip(problem, batch, first_strip + tile.strip,
                                             Format::strip_bytes(problem.columns()));
      ring.wait_until_free();
      Card::template fetch_tiles<Format>(ring, lane, lesser(left, consumers), strip,
                                         first_column + tile.column, true);
      ring.advance();
      tile.advance();
    }
  }

  // Each lane copies 8 k of every row. Past the end of a row it reads nothing and writes zeros.
  DEVICE void fetch_x() const {
    Ring ring(arguments.x);
    const int rows = tokens * Number::kTerms;
    u32 places[lesser(kRows, 8)];
#pragma unroll
    for (int row = 0; row < lesser(kRows, 8); ++row)
      places[row] = ptx::keep(Tile::place_in_slot(row, 8 * lane));
    const i64 first_row = (i64)Epilogue::x_token(problem, batch_index) * Number::kTerms;
    const u8* x =
        problem.x + first_row * problem.x_stride + (i64)first_column * Tile::kRowBytes + 16 * lane;
    const int k = lesser(columns * kTileK, problem.k - first_column * kTileK);
    Card::wait_for_previous_kernel();

#pragma unroll 1
    for (int left = k; left > 0; left -= kTileK, x += Tile::kRowBytes, ring.advance()) {
      ring.wait_until_free();
      if (left >= kTileK) {
        const u8* from = x;
#pragma unroll
        for (int row = 0; row < kRows; ++row, from += problem.x_stride)
          if (row <= kRows / 2 || row < rows)
            ptx::copy_async(ring.data() + places[row % 8] + row / 8 * 8 * Tile::kRowBytes, from);
      } else {
        const int bytes = 2 * lesser(greater(left - 8 * lane, 0), 8);
#pragma unroll 1
        for (int row = 0; row < rows; ++row)
          ptx::copy_async(ring.data() + Tile::place_in_slot(row, 8 * lane),
                          bytes ? x + row * problem.x_stride : problem.x, bytes);
      }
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
      multiplier.multiply(product, ptx::pointer(weights.data() + warp * Format::kTileBytes),
                          x.data());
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

  // Outputs are numbered [strip][token][channel]. Each takes a sum from kJoined strips.
  DEVICE u32 outputs() const { return strips / kJoined * kTokens * kStripChannels; }

  DEVICE float own_sum(u32 output, int member) const {
    const u32 channel = output % kStripChannels, token = output / kStripChannels % kTokens;
    const Shared first = sums + (output / kStripChannels / kTokens * kJoined + member) * kSumBytes;
    float sum = 0;
#pragma unroll 1
    for (int start = 0; start < consumers; start += 4 * strips)
    // Four copies at a time, without a branch, so that their loads overlap.
#pragma unroll
      for (int i = 0; i < 4 * Number::kTerms; ++i) {
        const int copy = start + i / Number::kTerms * strips;
        const auto* stored =
            ptx::pointer<SumFragment>(first + (copy < consumers) * copy * kSumBytes);
        const float part =
            Tile::read_sum(stored, token * Number::kTerms + i % Number::kTerms, channel);
        if (copy < consumers) sum = ptx::add(sum, part);
      }
    return sum;
  }

  DEVICE void store(u32 output, float (&results)[kJoined][1]) const {
    const u32 channel = output % kStripChannels, token = output / kStripChannels % kTokens;
    const u32 strip = first_strip + output / kStripChannels / kTokens * kJoined;
    const Batch batch = find_batch();
    if (token < tokens)
      Epilogue::store(problem, batch, batch.first + token, strip, channel, results);
  }

  // Each block finishes a share of the outputs. Its inbox gets that share from every block.
  DEVICE void store_together() const {
    const Inbox inbox(arguments.inbox);
    const u32 share = outputs() >> split_bits;
    Inbox::wait_until_allowed();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < outputs(); i += blockDim.x)
#pragma unroll
      for (int j = 0; j < kJoined; ++j)
        inbox.send(i / share, (rank * share + i % share) * kJoined + j, own_sum(i, j));
    inbox.wait();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < share; i += blockDim.x) {
      float results[kJoined][1] = {};
#pragma unroll 1
      for (u32 at = i; at < outputs(); at += share)
#pragma unroll
        for (int j = 0; j < kJoined; ++j)
          results[j][0] = ptx::add(results[j][0], inbox.data<float>()[at * kJoined + j]);
      store(rank * share + i, results);
    }
  }
};
