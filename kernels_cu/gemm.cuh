// y = x @ w.T for many rows of x, on the tiles that the matvec reads.
//
// A block multiplies a few strips by kRows rows of x. Each consumer warp owns one or two strips: it
// dequantizes them into registers, and uses each weight for all the rows.
//
//     weight ring    one tile of every strip to a slot      filled by one warp
//     x ring         64 k of every row to a slot            filled by two warps
//
// K can be split among the blocks of a cluster, by columns, or among the warps of a block, by
// units. Either way the sums meet in shared memory, over the drained rings, and are added in a
// fixed order. From there they also leave in rows, as y wants them.
#pragma once
#include "cards.cuh"
#include "epilogues.cuh"
#include "gemm_loops.cuh"
#include "inbox.cuh"
#include "segments.cuh"

struct GemmArguments {
  Problem problem;
  RingLayout weights, x, inbox;
  int blocks, strips, strip_tiles, token_tiles;
  int tile_tokens;  // Tokens are shared out evenly, so this may be less than the kernel holds.
  int split_bits;   // A cluster has 2^split_bits blocks.
  int way_bits;     // A strip has 2^way_bits warps.
};

constexpr int kProducers = 4;  // A whole warpgroup, which can then give its registers away.

template <class Loop, class Card, class Epilogue>
struct Gemm {
  using Format = typename Loop::Format;
  using Number = typename Loop::Number;
  static constexpr int kOctets = Loop::kRows / 8, kWarpStrips = Loop::kStrips;
  static constexpr int kJoined = Epilogue::kStrips;

  using Arguments = GemmArguments;

  const Arguments& arguments;
  const u32 block;
  const Problem& problem = arguments.problem;
  const int lane = ptx::keep(threadIdx.x % kLanes);
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int consumers = blockDim.x / kLanes - kProducers;

  const int split_bits = Card::kClusters ? arguments.split_bits : 0;
  const int way_bits = Loop::kWays ? arguments.way_bits : 0;
  const int rank = block & (1 << split_bits) - 1;
  const int first_column = rank * problem.columns() >> split_bits;
  const int columns = ((rank + 1) * problem.columns() >> split_bits) - first_column;
  const int strips = (consumers >> way_bits) * kWarpStrips;

  struct Place {
    int first_strip;
    Batch batch;
  };

  // Blocks walk along the strips in bands of 8 token tiles, so that those which run together share
  // both their weights and their x in L2.
  DEVICE Place place() const {
    constexpr u32 kBand = 8;
    const u32 tile = block >> split_bits, band = tile / (kBand * arguments.strip_tiles);
    const u32 height = lesser(kBand, arguments.token_tiles - band * kBand);
    const u32 within = tile - band * kBand * arguments.strip_tiles;
    return {int(within / height) * strips,
            Epilogue::batch(problem, band * kBand + within % height, arguments.tile_tokens)};
  }

  DEVICE void run() const {
    Card::let_next_kernel_start();
    if constexpr (Epilogue::kRouted) {
      // The grid has room for the worst routing, so many tiles are empty.
      Card::wait_for_previous_kernel();
      if (place().batch.tokens == 0) return;
    }
    set_up();
    __syncthreads();
    if (warp >= consumers) {
      Loop::give_registers();
      if (warp == consumers) fetch_weights();
      else if (warp >= consumers + 2) fetch_x();
      ptx::wait_for_copies();
      if constexpr (Card::kClusters)
        if (split_bits) Inbox::allow_sending(), Inbox::wait_until_allowed();
    } else {
      Loop::take_registers();
      typename Loop::Sums sums = {};
      consume(sums);
      Card::wait_for_previous_kernel();
      gather(sums);
      store();
    }
  }

  DEVICE void set_up() const {
    Ring(arguments.weights).init(Card::kFetchArrivals, consumers);
    Ring(arguments.x).init(2 * kLanes, consumers >> way_bits);
    Card::publish_barriers();
    if constexpr (Card::kClusters)
      if (split_bits) Inbox(arguments.inbox).open(consumers * sizeof(typename Loop::Sums) * kLanes);
  }

  // Past the last strip nothing is fetched. Those warps multiply whatever is there, for nobody.
  DEVICE void fetch_weights() const {
    Ring ring(arguments.weights);
    const auto [first_strip, batch] = place();
    const int count = lesser(strips, arguments.strips - first_strip);
    const u8* strip = Epilogue::find_strip(problem, batch, first_strip + lane,
                                           Format::strip_bytes(problem.columns()));
#pragma unroll 1
    for (int column = first_column; column < first_column + columns; ++column, ring.advance()) {
      ring.wait_until_free();
      Card::template fetch_tiles<Format>(ring, lane, count, strip, column,
                                         arguments.token_tiles == 1);
    }
  }

  // Two warps copy 8 rows at a time. Past the last row they copy nothing, and past the end of a row
  // they write zeros.
  DEVICE void fetch_x() const {
    Ring ring(arguments.x);
    const Batch batch = place().batch;
    const int first_row = threadIdx.x % 64 / 8, piece = lane % 8;
    const int rows = batch.tokens * Number::kTerms - first_row;
    const u32 at = ptx::keep(place_in_x_slot(first_row, 8 * piece));
    const u8* x = problem.x + 2 * ((i64)first_column * kTileK + 8 * piece);
    int left = problem.k - first_column * kTileK;
    Card::wait_for_previous_kernel();

    // Rows in order are 8 apart. Routed ones are looked up once, and kept in registers.
    const i64 first_at = x_row_at(batch, first_row);
    i64 routed_at[Epilogue::kRouted ? kOctets : 1];
    if constexpr (Epilogue::kRouted)
#pragma unroll
      for (int i = 0; i < kOctets; ++i) routed_at[i] = x_row_at(batch, first_row + 8 * i);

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
                          bytes ? x + x_row_at(batch, first_row + row) : problem.x, bytes);
      }
      ptx::arrive_after_copies(ring.full());
      ring.advance();
    }
  }

  DEVICE i64 x_row_at(Batch batch, int row) const {
    const int position = batch.first + lesser(row / Number::kTerms, batch.tokens - 1);
    const i64 token = Epilogue::x_token(problem, position);
    return (token * Number::kTerms + row % Number::kTerms) * problem.x_stride;
  }

  DEVICE int warp_strip() const { return (warp >> way_bits) * kWarpStrips; }
  DEVICE int way() const { return warp & (1 << way_bits) - 1; }

  DEVICE void consume(typename Loop::Sums& sums) const {
    GemmStream<kWarpStrips> stream{Ring(arguments.weights), Ring(arguments.x)};
    stream.tiles_at = warp_strip() * Format::kTileBytes;
    stream.columns = columns, stream.way = way(), stream.ways = 1 << way_bits;
    const int first_strip = place().first_strip + warp_strip();
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i)
      stream.gain[i] = Epilogue::part_of(problem, first_strip + i).gain;
    Loop::run(sums, stream, lane);
  }

  // Where a warp's fragments lie in the inbox: [source][octet][strip][lane]. A block of a cluster
  // gets every 2^split_bits-th octet. The padding keeps store() free of bank conflicts.
  DEVICE u32 fragments_at(u32 source, u32 octet, u32 strip) const {
    return ((source * (kOctets >> split_bits) + octet) * strips + strip) * (kLanes + 4);
  }

  DEVICE void gather(const typename Loop::Sums& sums) const {
    if constexpr (Card::kClusters)
      if (split_bits) {
        Inbox::allow_sending(), Inbox::wait_until_allowed();
        put<true>(sums);
        return Inbox(arguments.inbox).wait();
      }
    ptx::sync_warps(consumers);
    put<false>(sums);
    ptx::sync_warps(consumers);
  }

  template <bool kSend>
  DEVICE void put(const typename Loop::Sums& sums) const {
    const Inbox inbox(arguments.inbox);
    const u32 source = (rank << way_bits) + way();
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet)
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i) {
        const u32 at = fragments_at(source, octet >> split_bits, warp_strip() + i) + lane;
        if constexpr (kSend) inbox.send(octet & (1 << split_bits) - 1, at, sums[i][octet]);
        else inbox.data<SumFragment>()[at] = sums[i][octet];
      }
  }

  struct alignas(8) TwoRows {
    float value[2];
  };

  // A thread takes 8 neighbouring channels of two rows, from each of the strips that make a result.
  DEVICE void store() const {
    const auto [first_strip, batch] = place();
    const TwoRows* inbox = Inbox(arguments.inbox).data<TwoRows>() + lane % 8;
    const u32 results = strips / kJoined, strip = threadIdx.x / 8 % results * kJoined;
#pragma unroll 1
    for (u32 octet = threadIdx.x / 8 / results; octet < kOctets >> split_bits;
         octet += consumers * kLanes / 8 / results) {
      float sums[kTokensOfTwoRows][kJoined][8] = {};
#pragma unroll
      for (int j = 0; j < kJoined; ++j) add_up(sums, inbox, j, octet, strip + j, first_strip);
      const int token = (((octet << split_bits) + rank) * 8 + lane / 2 % 4 * 2) / Number::kTerms;
#pragma unroll
      for (int i = 0; i < kTokensOfTwoRows; ++i)
        if (token + i < batch.tokens)
          Epilogue::store(problem, batch, batch.first + token + i, first_strip + strip,
                          lane % 2 * 8, sums[i]);
    }
  }

  static constexpr int kTokensOfTwoRows = 2 / Number::kTerms;

  DEVICE void add_up(float (&sums)[kTokensOfTwoRows][kJoined][8], const TwoRows* inbox, int member,
                     u32 octet, u32 strip, int first_strip) const {
    const float undo_gain = __frcp_rn(Epilogue::part_of(problem, first_strip + strip).gain);
#pragma unroll 1
    for (u32 source = 0; source < 1 << (split_bits + way_bits); ++source)
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const TwoRows part = inbox[2 * (fragments_at(source, octet, strip) + 4 * i)];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          float& sum = sums[row / Number::kTerms][member][i];
          sum = ptx::fma(part.value[row], undo_gain, sum);
        }
      }
  }
};
