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
#include "pipeline/cards.cuh"
#include "product/epilogues.cuh"
#include "pipeline/reduction.cuh"
#include "matvec/tile.cuh"
#include "product/entry.cuh"
#include "pipeline/turns.cuh"

struct MatvecArguments {
  Turnstile* turnstiles;  // Null, unless the next kernel's block fits beside this one.
  Problem problem;
  RingLayout weights, x, inbox;
  RingLayout scattered;               // No data: consumers meet at its barrier.
  int zeros_at, sums_at, sums_end;    // A slot of zeros for masking x, and then the sums.
  int cleared_at;                     // From here to the end, memory starts as zeros.
  int blocks, clusters;               // In all, and for each batch.
  int share, clusters_with_one_more;  // In units of the epilogue's strips.
  int split_bits;                     // 1 for clusters of two blocks, or else 0.
};

// A position in a block's walk, which moves on by one round at a time.
struct TileCursor {
  u32 strip, column;
  u32 strips, strip_step, column_step;

  DEVICE TileCursor(u32 first, u32 consumers, u32 strips)
      : strip(first % strips),
        column(first / strips),
        strips(strips),
        strip_step(consumers % strips),
        column_step(consumers / strips) {}

  // Warp, if all lanes share the cursor. Keeps the compiler from putting off the divisions.
  DEVICE void settle() {
    strip = ptx::keep_uniform(strip), strip_step = ptx::keep_uniform(strip_step);
    column = ptx::keep_uniform(column), column_step = ptx::keep_uniform(column_step);
  }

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
    const bool is_spare = Epilogue::kRouted && batch_index >= problem.tokens;
    if (strips == 0 || is_spare) return hold_room<Card>();
    set_up();
    __syncthreads();
    if (warp == consumers) fetch_weights();
    else if (warp < consumers) consume();
    else if (scatters()) open_x();
    else fetch_x();
    Card::wait_for_previous_kernel();
    finish();
  }

  DEVICE void set_up() const {
    Ring(arguments.weights).init(Card::kFetchArrivals, consumers);
    Ring(arguments.x).init(kLanes, strips);
    if (scatters()) Ring(arguments.scattered).init(1, consumers);
    Card::publish_barriers();
    if constexpr (Card::kClusters)
      if (split_bits)
        Inbox(arguments.inbox).open(own_pieces() * kJoined * 2 * kLanes * sizeof(SumFragment)),
            Inbox::allow_sending();
#pragma unroll 1
    for (int at = arguments.cleared_at + 16 * threadIdx.x; at < arguments.sums_end;
         at += 16 * blockDim.x)
      *ptx::pointer<Words<16>>(ptx::shared_start() + at) = {};
  }

  DEVICE void fetch_weights() const {
    Ring ring(arguments.weights);
    TileCursor tile(lane, consumers, strips);
    if (Epilogue::kRouted) Card::wait_for_previous_kernel();
    const Batch batch = find_batch();
    const Ring first_slot = ring;
    const Turn turn(Card::kClusters && lane == 0 ? arguments.turnstiles : nullptr);
#pragma unroll 1
    for (int left = strips * columns, round = 0; left > 0; left -= consumers, ++round) {
      // The first round goes out of turn, while the turn's number is on its way.
      if (round == 1) turn.wait(first_slot), __syncwarp();
      // The ring first fills two rounds at a time, so that x does not queue behind all of it.
      if (round >= 2 && round < ring.slots()) first_slot.ahead(round - 2).wait_until_full();
      const Strip strip = Epilogue::find_strip(problem, batch, first_strip + tile.strip);
      const TileSource source =
          Format::find_tile(strip, first_column + tile.column, problem.columns());
      ring.wait_until_free();
      Card::template fetch_tiles<Format>(ring, lane, lesser(left, consumers), source, true);
      ring.advance();
      tile.advance();
    }
    turn.pass();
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

  // ---- For a weight in another order, the consumers bring in x themselves. The planner gives it a
  // cleared slot for every column.

  DEVICE bool scatters() const {
    return Number::kTerms == 1 && !Epilogue::kRouted && problem.scatter.places;
  }

  DEVICE void open_x() const {
    const Ring ring(arguments.x);
#pragma unroll 1
    for (int column = 0; column < columns; ++column) ptx::arrive(ring.ahead(column).full());
  }

  DEVICE void scatter_x() const {
    const Shared slots = Ring(arguments.x).data();
    const auto address = [=](int row, u32 k) { return slots + Tile::place_in_slot(row, k); };
    problem.scatter.run<kRows, Card>(problem.x, problem.x_stride, tokens, first_column * kTileK,
                                     columns * kTileK, threadIdx.x, consumers * kLanes, address);
    // Not bar.sync: with it, racecheck reports the sums as raced across the barrier in finish().
    const Ring scattered(arguments.scattered);
    scattered.release(), scattered.wait_until_released();
  }

  // ---- The consumers' rounds.

  // The planner gives x at least as many slots as a round has columns, and columns land in order.
  // So the slot that a warp waits for has been filled on the lap before, and its parity is safe.
  DEVICE void consume() const {
    Ring weights(arguments.weights), round_before = weights.lap_before(), x(arguments.x);
    const Tile multiplier(lane, ptx::shared_start() + arguments.zeros_at);
    TileCursor tile(warp, consumers, strips);
    tile.settle();
    x.advance(tile.column);

    const u32 sums_size = ptx::keep_uniform(sum_slots() * kSumBytes);
    const Shared lane_sums = ptx::keep(sums + lane * sizeof(SumFragment));
    u32 sums_at = warp * kSumBytes;
    if (scatters()) scatter_x();  // Last, so that all the above is done before x exists.

#pragma unroll 1
    for (int left = strips * columns - warp; left > 0; left -= consumers) {
      SumFragment product[Tile::kOctets];
      weights.wait_until_full();
      x.wait_until_full();
      multiplier.multiply(product, ptx::pointer(weights.data() + warp * Format::kTileBytes),
                          x.data());
      x.release();

      round_before.wait_until_released();
#pragma unroll
      for (int octet = 0; octet < Tile::kOctets; ++octet) {
        SumFragment& stored = ptx::pointer<SumFragment>(lane_sums + sums_at)[octet * kLanes];
        add_to(product[octet], stored);
        stored = product[octet];
      }
      weights.release();

      round_before = weights;
      weights.advance();
      x.advance(tile.advance());
      sums_at += consumers * kSumBytes;
      if (sums_at >= sums_size) sums_at -= sums_size;
    }
  }

  // ---- A piece of the results is one octet of kJoined strips. The blocks of a cluster finish
  // alternate pieces, and an inbox holds fragments as [piece][member][source][lane].

  using Piece = Patch<kJoined, 1, Number::kTerms>;

  DEVICE u32 pieces() const { return strips / kJoined * Tile::kOctets; }
  DEVICE u32 own_pieces() const { return pieces() + split_bits - rank >> split_bits; }

  // The first pieces go to the producers, which have time to fetch what is added to them.
  DEVICE void finish() const {
    const u32 warps = blockDim.x / kLanes;
    const Inbox inbox(arguments.inbox);
    u32 own = warps - 1 - warp;
    Piece piece = start_piece(own);
    __syncthreads();
    if constexpr (Card::kClusters)
      if (split_bits) send(inbox, own, warps), inbox.wait();
#pragma unroll 1
    for (; own < own_pieces(); piece = start_piece(own += warps)) {
#pragma unroll
      for (int member = 0; member < kJoined; ++member) {
        const SumFragment* received = inbox.data() + inbox_at(own, member, 0);
        SumFragment sum = split_bits ? received[0] : add_copies(own, member);
        if (split_bits) add_to(sum, received[kLanes]);
        piece.add(member, 0, Tile::add_folds(sum), 1 / Tile::kUnit);
      }
      Epilogue::store(problem, find_batch(), piece);
    }
  }

  DEVICE Piece start_piece(u32 own) const {
    const u32 index = (own << split_bits) + rank;
    const int token = (index % Tile::kOctets * 8 + lane % 4 * 2) / Number::kTerms;
    Piece piece;
    piece.strip = first_strip + index / Tile::kOctets * kJoined, piece.row = lane / 4 * 2;
    piece.first = batch_index + token, piece.left = tokens - token;
    if (index < pieces()) Epilogue::start(problem, piece);
    return piece;
  }

  DEVICE SumFragment add_copies(u32 piece, int member) const {
    const u32 strip = piece / Tile::kOctets * kJoined + member;
    const auto* first =
        ptx::pointer<SumFragment>(sums + strip * kSumBytes) + piece % Tile::kOctets * kLanes + lane;
    SumFragment sum = *first;
#pragma unroll 3
    for (int copy = strips; copy < consumers; copy += strips)
      add_to(sum, first[copy * Tile::kSumFragments]);
    return sum;
  }

  DEVICE u32 inbox_at(u32 own, u32 member, u32 source) const {
    return ((own * kJoined + member) * 2 + source) * kLanes + lane;
  }

  DEVICE void send(const Inbox& inbox, u32 first, u32 step) const {
    Inbox::wait_until_allowed();
#pragma unroll 1
    for (u32 piece = first; piece < pieces(); piece += step)
#pragma unroll
      for (int member = 0; member < kJoined; ++member)
        inbox.send(piece % 2, inbox_at(piece / 2, member, rank), add_copies(piece, member));
  }
};
