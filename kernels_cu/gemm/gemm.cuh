// y = x @ w.T for many rows of x, on the tiles that the matvec reads.
//
// A block multiplies a few strips by kRows rows of x, a "place". Each consumer warp owns one or two
// strips: it dequantizes them into registers, and uses each weight for all the rows.
//
//     weight ring    one tile of every strip to a slot
//     x ring         64 k of every row to a slot
//
// A warp that has whole sums stores them from its registers, while the producers already fill the
// rings for the block's next place.
//
// With few places, K is split: among the blocks of a cluster, and among the warps of a block. A
// block then has one place. The sums meet in an inbox, over the drained rings, and are added in a
// fixed order. Gate and up meet there too. The warps that share a strip are its "ways".
#pragma once
#include "pipeline/cards.cuh"
#include "product/epilogues.cuh"
#include "gemm/loops.cuh"
#include "pipeline/reduction.cuh"
#include "product/entry.cuh"

struct GemmArguments {
  XArguments x_source;
  Problem problem;
  RingLayout weights, x, inbox;
  int blocks, clusters, strips, strip_tiles, token_tiles;
  int whole_places, places;
  int parts, part_strips;  // The places of a last, short wave are cut up, between warpgroups.
  int tile_tokens;  // Tokens are shared out evenly, so this may be less than the kernel holds.
  int splits;       // The blocks of a cluster.
  int way_bits;     // A strip has 2^way_bits warps.
  int share;        // The pieces that each block of a cluster finishes, or 0 with no inbox.
  int consumers;
};

constexpr int kProducers = 4;  // A whole warpgroup, which can then give its registers away.

template <class Loop, class Card, class Epilogue>
struct Gemm {
  using Format = typename Loop::Format;
  using Number = typename Loop::Number;
  using Sums = typename Loop::Sums;
  static constexpr int kOctets = Loop::kRows / 8, kWarpStrips = Loop::kStrips;
  static constexpr int kJoined = Epilogue::kStrips;
  using X = typename Either<Card::kBoxes && !Epilogue::kRouted, XByBoxes<Number>,
                            XByThreads<Number, Epilogue, kOctets>>::Type;

  // Results are finished in pieces of one strip by 32 rows.
  static constexpr int kPieceOctets = 4, kStripPieces = kOctets / kPieceOctets;
  using Piece = SumFragment[kPieceOctets];
  using Results = Patch<kJoined, kPieceOctets, Number::kTerms>;

  using Arguments = GemmArguments;

  const Arguments& arguments;
  const u32 block;
  const Problem& problem = arguments.problem;
  const int lane = ptx::keep(threadIdx.x % kLanes);
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  // The two are equal. Each kind of kernel takes the one with which it does not spill.
  const int consumers = kJoined > 1 ? arguments.consumers : blockDim.x / kLanes - kProducers;

  const u32 splits = Card::kClusters ? arguments.splits : 1;
  const u32 cluster = block / splits, rank = block % splits;
  const int first_column = rank * problem.columns() / splits;
  const int columns = (rank + 1) * problem.columns() / splits - first_column;
  const int way_bits = arguments.way_bits, way_warps = consumers >> way_bits;
  const int strips = way_warps * kWarpStrips;
  // Neighbouring warps take the same way, since a warpgroup shares its x.
  const int way = ptx::keep_uniform(warp / way_warps);
  const int warp_strip = (warp - way * way_warps) * kWarpStrips;

  struct Place {
    int first_strip, strips;
    Batch batch;
  };

  // Places run along the strips in bands of 8 token tiles, so that blocks which run together share
  // both their weights and their x in L2.
  DEVICE Place find_place(u32 index) const {
    constexpr u32 kBand = 8;
    int count = strips, skipped = 0;
    if (index >= arguments.whole_places) {
      const u32 part = index - arguments.whole_places;
      index = arguments.whole_places + part / arguments.parts;
      skipped = part % arguments.parts * arguments.part_strips;
      count = lesser(arguments.part_strips, strips - skipped);
    }
    const u32 band = index / (kBand * arguments.strip_tiles);
    const u32 height = lesser(kBand, arguments.token_tiles - band * kBand);
    const u32 within = index - band * kBand * arguments.strip_tiles;
    const int first_strip = within / height * strips + skipped;
    return {first_strip, lesser(count, greater(arguments.strips - first_strip, 0)),
            Epilogue::batch(problem, band * kBand + within % height, arguments.tile_tokens)};
  }

  template <class Body>
  DEVICE void for_each_place(Body body) const {
#pragma unroll 1
    for (u32 index = cluster; index < arguments.places; index += arguments.clusters) {
      const Place place = find_place(index);
      // There is room for the worst routing, so many batches are empty.
      if (!Epilogue::kRouted || place.batch.tokens) body(place);
      if (kJoined > 1) break;  // It has an inbox, and so one place.
    }
  }

  DEVICE void run() const {
    Card::let_next_kernel_start();
    if (threadIdx.x == 0) X::prepare(arguments.x_source);
    if constexpr (Epilogue::kRouted) Card::wait_for_previous_kernel();
    set_up();
    __syncthreads();
    // Each role works out its own numbers. Any that both kept would have to fit into the few
    // registers that the producers are left with.
    if (warp >= consumers) {
      Loop::give_registers();
      Gemm{arguments, ptx::keep_uniform(block)}.produce();
    } else {
      Loop::take_registers();
      Gemm{arguments, ptx::keep_uniform(block)}.consume();
    }
  }

  DEVICE void produce() const {
    if (warp == consumers) fetch_weights();
    else if (warp >= consumers + 2) fetch_x();
    ptx::wait_for_copies();
    __syncwarp();
    if constexpr (Card::kClusters)
      if (splits > 1)
        for_each_place([](Place) { Inbox::allow_sending(), Inbox::wait_until_allowed(); });
  }

  DEVICE void set_up() const {
    Ring(arguments.weights)
        .init(Card::kFetchArrivals, Loop::kWaysShareTiles ? consumers : way_warps);
    Ring(arguments.x).init(X::kThreads, way_warps);
    Card::publish_barriers();
    if constexpr (Card::kClusters)
      if (splits > 1)
        Inbox(arguments.inbox)
            .open((splits - 1 << way_bits) * kJoined * own_pieces() * sizeof(Piece) * kLanes);
  }

  DEVICE void fetch_weights() const {
    Ring ring(arguments.weights);
    bool is_first = true;
    for_each_place([&](Place place) {
      const Strip strip = Epilogue::find_strip(problem, place.batch, place.first_strip + lane);
#pragma unroll 1
      for (int column = first_column; column < first_column + columns; ++column, ring.advance()) {
        ring.wait_until_free();
        Card::template fetch_tiles<Format>(ring, lane, place.strips,
                                           Format::find_tile(strip, column, problem.columns()),
                                           arguments.token_tiles == 1);
        // The first x must not queue behind a whole ring of weights.
        if (is_first) ring.wait_until_full(), is_first = false;
      }
    });
  }

  DEVICE void fetch_x() const {
    Ring ring(arguments.x);
    if (threadIdx.x % (2 * kLanes) >= X::kThreads) return;
    for_each_place([&](Place place) {
      Card::wait_for_previous_kernel();
      X::fetch(ring, arguments.x_source, problem, place.batch, first_column, columns,
               Loop::kWaysShareTiles ? 1 : 1 << way_bits);
    });
  }

  DEVICE void consume() const {
    GemmStream<kWarpStrips> stream{Ring(arguments.weights), Ring(arguments.x)};
    stream.tiles_at = warp_strip * Format::kTileBytes;
    stream.columns = columns, stream.way = way, stream.ways = 1 << way_bits;
    for_each_place([&](Place place) {
      // Past the last strip nothing is fetched. A warp that others count on multiplies whatever is
      // there, for nobody.
      if (!meet() && warp / 4 * 4 * kWarpStrips >= place.strips) return stream.skip();
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i)
        stream.gain[i] = Epilogue::part_of(problem, place.first_strip + warp_strip + i).gain;
      // In uniform registers, these cost the main loop nothing.
      place.first_strip = ptx::keep_uniform(place.first_strip);
      place.batch.first = ptx::keep_uniform(place.batch.first);
      place.batch.tokens = ptx::keep_uniform(place.batch.tokens);
      Sums sums = {};
      Loop::run(sums, stream, lane);
      Card::wait_for_previous_kernel();
      finish((Piece*)sums, place);
    });
  }

  DEVICE bool meet() const { return kJoined > 1 || arguments.share; }

  DEVICE void finish(Piece* pieces, Place place) const {
    if (meet()) gather(pieces);
    if constexpr (Epilogue::kHasShortcut)
      if (Epilogue::allows_shortcut(problem)) return finish_by_shortcut(pieces, place);
    const int first = meet() ? rank * arguments.share : warp_strip * kStripPieces;
    const int count = meet() ? own_pieces() : kWarpStrips * kStripPieces;
#pragma unroll 1
    for (int i = meet() ? warp : 0; i < count; i += meet() ? consumers : 1) {
      Results results{find_spot(place, first + i)};
      Epilogue::start(problem, results);
#pragma unroll
      for (int member = 0; member < kJoined; ++member) {
        if (meet()) add_up(pieces[0], i, member);
        else bring_to_front(pieces, i);
        const float gain = Epilogue::part_of(problem, results.strip + member).gain;
#pragma unroll
        for (int octet = 0; octet < kPieceOctets; ++octet)
          results.add(member, octet, pieces[0][octet], reciprocal_of_power(gain));
      }
      Epilogue::store(problem, place.batch, results);
    }
  }

  DEVICE void finish_by_shortcut(Piece* pieces, Place place) const {
    if (meet())
#pragma unroll 1
      for (int i = warp; i < own_pieces(); i += consumers) {
        add_up(pieces[0], i, 0);
        const Spot spot = find_spot(place, rank * arguments.share + i);
        Epilogue::template store_by_shortcut<kPieceOctets>(problem, spot, pieces[0]);
      }
    else
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i) {
        const Spot spot = find_spot(place, (warp_strip + i) * kStripPieces);
        Epilogue::template store_by_shortcut<kOctets>(problem, spot, pieces[i * kStripPieces]);
      }
  }

  DEVICE Spot find_spot(Place place, u32 piece) const {
    const int token = (piece % kStripPieces * 8 * kPieceOctets + lane % 4u * 2) / Number::kTerms;
    return {int(place.first_strip + piece / kStripPieces * kJoined), int(lane / 4u * 2),
            place.batch.first + token, place.batch.tokens - token};
  }

  // A loop cannot index registers.
  static DEVICE void bring_to_front(Piece* pieces, int index) {
#pragma unroll
    for (int later = 1; later < kWarpStrips * kStripPieces; ++later)
      if (later == index)
#pragma unroll
        for (int octet = 0; octet < kPieceOctets; ++octet) pieces[0][octet] = pieces[later][octet];
  }

  // ---- The inbox holds fragments as [piece][member][source][octet][lane].

  DEVICE int own_pieces() const {
    const int left = strips / kJoined * kStripPieces - rank * arguments.share;
    return lesser(greater(left, 0), arguments.share);
  }

  DEVICE u32 fragments_at(u32 piece, u32 member, u32 source) const {
    return ((piece * kJoined + member) * (splits << way_bits) + source) * kPieceOctets * kLanes +
           lane;
  }

  // Nothing may go into an inbox before its block has drained the rings.
  DEVICE void gather(const Piece* pieces) const {
    ptx::sync_warps(consumers);
    if constexpr (Card::kClusters)
      if (splits > 1) Inbox::allow_sending(), Inbox::wait_until_allowed();
    put(pieces);
    ptx::sync_warps(consumers);
    if (splits > 1) Inbox(arguments.inbox).wait();
  }

  DEVICE void put(const Piece* pieces) const {
    const Inbox inbox(arguments.inbox);
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      const u32 strip = warp_strip + i, first = strip / kJoined * kStripPieces;
      u32 owner = first / arguments.share, piece = first % arguments.share;
#pragma unroll
      for (int j = 0; j < kStripPieces; ++j) {
        const u32 at = fragments_at(piece, strip % kJoined, (rank << way_bits) + way);
        const Piece& sums = pieces[i * kStripPieces + j];
        if (owner == rank)
#pragma unroll
          for (int octet = 0; octet < kPieceOctets; ++octet)
            inbox.data()[at + octet * kLanes] = sums[octet];
        else if constexpr (Card::kClusters)
#pragma unroll
          for (int octet = 0; octet < kPieceOctets; ++octet)
            inbox.send(owner, at + octet * kLanes, sums[octet]);
        if (++piece == arguments.share) piece = 0, ++owner;
      }
    }
  }

  DEVICE void add_up(Piece& sums, u32 piece, u32 member) const {
    const SumFragment* from = Inbox(arguments.inbox).data() + fragments_at(piece, member, 0);
#pragma unroll
    for (int octet = 0; octet < kPieceOctets; ++octet) sums[octet] = from[octet * kLanes];
#pragma unroll 1
    for (u32 source = 1; source < splits << way_bits; ++source)
#pragma unroll
      for (int octet = 0; octet < kPieceOctets; ++octet)
        add_to(sums[octet], from[(source * kPieceOctets + octet) * kLanes]);
  }
};
