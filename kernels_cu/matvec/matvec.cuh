// y = x @ w.T for up to 16 rows of x, at the speed of reading w.
//
// A block owns whole strips. It walks their tiles one k tile after another, so that it reads x only
// once, and deals them out to its consumer warps in rounds. With 3 strips and 4 consumers:
//
//              k tile 0   1    2    3
//     strip 0     a0     a3   b2   c1        a, b, c: rounds, one stage of the weights' pipeline
//     strip 1     a1     b0   b3   c2        0 to 3:  consumers
//     strip 2     a2     b1   c0   c3
//
// One producer warp fetches weights, and another x. Weights do not depend on the previous kernel,
// so under PDL their pipeline fills while that kernel still runs.
//
// Consumers add their products to sums in shared memory, in the order of the rounds, which makes
// the result the same in every run. There are enough copies of each strip's sums that no two tiles
// of a round share one.
//
// If a block had few strips, reading x would cost it more than reading its weights. In that case
// the two blocks of a cluster work on the same strips, and each sums half of K (split-K).
#pragma once
#include "matvec/float_tile.cuh"
#include "matvec/tile.cuh"
#include "matvec/x.cuh"
#include "pipeline/cards.cuh"
#include "pipeline/reduction.cuh"
#include "pipeline/turns.cuh"
#include "product/entry.cuh"
#include "product/stores.cuh"

// What the planner has decided. Offsets are into shared memory.
struct MatvecSchedule {
  PipelineLayout weights, x, reduction;
  PipelineLayout meeting;           // This has only a barrier, for XResident::meet().
  int source_at;                    // The source of x has memory of its own here.
  int zeros_at, sums_at, sums_end;  // A stage of zeros, to mask x, precedes the sums.
  int cleared_at;                   // Shared memory is zeroed from here to sums_end.
  int blocks, clusters;             // The segment's blocks, and each batch's clusters.
  // A cluster takes share * Store::kStrips strips, and the first few take kStrips more.
  int share, clusters_with_one_more;
  int split_bits;  // 1 for clusters of two blocks, or else 0.
};

struct MatvecArguments {
  Turnstile* turnstiles;  // It is null unless the next kernel's block fits on the same SM.
  Problem problem;
  MatvecSchedule schedule;
};

// A position in a block's walk, which moves on by one round at a time.
struct TileCursor {
  u32 strip, k_tile;
  u32 strips, strip_step, k_tile_step;

  DEVICE TileCursor(u32 first, u32 consumers, u32 strips)
      : strip(first % strips),
        k_tile(first / strips),
        strips(strips),
        strip_step(consumers % strips),
        k_tile_step(consumers / strips) {}

  // A whole warp calls this. It makes the compiler do the constructor's divisions here, and not
  // later. kUniform says that every lane has the same cursor.
  template <bool kUniform>
  DEVICE void settle() {
    const auto keep = [](u32 value) {
      return kUniform ? ptx::keep_uniform(value) : ptx::keep(value);
    };
    strip = keep(strip), strip_step = ptx::keep_uniform(strip_step);
    k_tile = keep(k_tile), k_tile_step = ptx::keep_uniform(k_tile_step);
  }

  // Returns the number of k tiles moved.
  DEVICE u32 advance() {
    u32 moved = k_tile_step;
    strip += strip_step;
    if (strip >= strips) strip -= strips, ++moved;
    k_tile += moved;
    return moved;
  }
};

template <class WarpTile, class XSource, class TokenRouting, class Store, class TargetCard>
struct Matvec {
  using Arguments = MatvecArguments;
  using Tile = WarpTile;
  using Rows = typename Tile::Rows;
  using Routing = TokenRouting;
  using Card = TargetCard;
  using Format = typename Tile::Format;
  static constexpr int kJoined = Store::kStrips, kTerms = Rows::Number::kTerms;
  // A product of experts lets the next kernel start only while it is saturating the memory, and
  // gate and up together do so for twice as long.
  static constexpr u32 kPlacing = Routing::kRouted ? kJoined * kSlowPlacingCycles : kPlacingCycles;

  const Arguments& arguments;
  const u32 block;
  const Problem& problem = arguments.problem;
  const MatvecSchedule& schedule = arguments.schedule;
  const int lane = ptx::keep(threadIdx.x % kLanes);
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int consumers = blockDim.x / kLanes - kMatvecProducers;
  const int tokens = Rows::kFewestTokens == Rows::kTokens ? Rows::kTokens : problem.tokens;

  const int split_bits = Card::kClusters ? schedule.split_bits : 0;
  const int rank = block & ((1 << split_bits) - 1);
  const int batch_index = Routing::kRouted ? (block >> split_bits) / schedule.clusters : 0;
  const int cluster = (block >> split_bits) - batch_index * schedule.clusters;
  const int first_strip =
      kJoined * (cluster * schedule.share + math::min(cluster, schedule.clusters_with_one_more));
  const int strips = kJoined * (schedule.share + (cluster < schedule.clusters_with_one_more));
  const int all_k_tiles = problem.k_tiles();
  const int first_k_tile = (rank * all_k_tiles) >> split_bits;
  const int k_tiles = (((rank + 1) * all_k_tiles) >> split_bits) - first_k_tile;
  const Shared sums = ptx::shared_start() + schedule.sums_at;

  // A strip's sums are stored as they lie in registers: [n8][lane].
  static constexpr int kSumFragments = Rows::kN8s * kLanes;
  static constexpr int kSumBytes = kSumFragments * sizeof(SumFragment);
  DEVICE u32 sum_copies() const { return (consumers + strips - 1u) / strips * strips; }

  // With experts, this kernel takes unsorted rows, one to a batch, so a batch's index is its row.
  // Its id may come from the previous kernel, so each warp first does all that needs no id. In
  // particular, x must not queue behind the expert's weights.
  DEVICE Batch wait_for_batch() const {
    if constexpr (Routing::kRouted) Routing::template begin<Card>(problem);
    return Routing::batch(problem, batch_index, tokens);
  }

  // A source calls this before it reads x. The next kernel starts only once every warp of this one
  // has let it, so no warp may put that off until its loads have landed.
  DEVICE void wait_for_x() const {
    if constexpr (Routing::kRouted) Routing::template begin<Card>(problem);
    Card::pdl_wait();
  }

  DEVICE void run() const {
    const bool is_idle = strips == 0 || (Routing::kRouted && batch_index >= problem.tokens);
    if (!Routing::kRouted || is_idle) Routing::template begin<Card>(problem);
    if (is_idle) return hold_room<Card>(kPlacing);
    set_up();
    __syncthreads();  // Every barrier is ready, and the sums are zeros.
    const Batch batch = warp == consumers  ? fetch_weights()
                        : warp < consumers ? consume()
                                           : fetch_x();
    if (Routing::kRouted && !batch.tokens) return drop_row();
    Card::pdl_wait();  // The previous kernel may still write the residual, or read y.
    finish(batch);
  }

  DEVICE void drop_row() const {
    // set_up() arrived at the cluster's barrier, and every thread that arrives must also wait.
    if constexpr (Card::kClusters)
      if (split_bits) Reduction::wait_until_allowed();
    hold_room<Card>(kPlacing);
  }

  DEVICE Batch fetch_x() const {
    XSource::produce(*this);
    if constexpr (Routing::kRouted) ptx::wait_for_copies();  // A dropped row's block ends early.
    return wait_for_batch();
  }

  DEVICE void set_up() const {
    Pipeline(schedule.weights).init(Card::kFetchArrivals, consumers);
    Pipeline(schedule.x).init(kLanes, strips);
    XSource::set_up(*this);
    Card::publish_barriers();  // TMA signals these barriers too, so it must see them.
    if constexpr (Card::kClusters)
      if (split_bits) {
        Reduction(schedule.reduction)
            .open(own_pieces() * kJoined * 2 * kLanes * sizeof(SumFragment));
        Reduction::allow_sending();  // Doing this early spares the other block a wait.
      }
#pragma unroll 1
    for (int at = schedule.cleared_at + 16 * threadIdx.x; at < schedule.sums_end;
         at += 16 * blockDim.x)
      *ptx::pointer<Words<16>>(ptx::shared_start() + at) = {};
  }

  DEVICE Batch fetch_weights() const {
    Pipeline pipeline(schedule.weights);
    TileCursor tile(lane, consumers, strips);
    if constexpr (Routing::kRouted) tile.settle<false>();
    const Batch batch = wait_for_batch();
    if (Routing::kRouted && !batch.tokens) return batch;
    const Pipeline first_stage = pipeline,
                   first_x = Routing::kRouted ? Pipeline(schedule.x) : pipeline;
    Pipeline last_stage = pipeline;
    // This block waited for the previous kernel's ids, so it fetches no weights early.
    const bool is_late = Routing::kRouted && !problem.routes.are_settled;
    const Turn turn(Card::kClusters && lane == 0 ? arguments.turnstiles : nullptr);
#pragma unroll 1
    for (int left = strips * k_tiles, round = 0; left > 0; left -= consumers, ++round) {
      // The first round is fetched before the block's turn (turns.cuh), while the atomic that draws
      // its number is in flight. An MoE layer's second product waits at once instead, since the
      // first product had to wait for the ids and has only just begun.
      const bool is_second = Routing::kRouted && problem.routes.are_settled;
      if (round == !is_second) {
        turn.wait([&] { return is_second ? first_x.is_full() : first_stage.is_released(); });
        __syncwarp();  // Only one lane has waited.
      }
      // While the pipeline first fills, only two rounds are in flight at a time, so that the loads
      // of x do not queue behind a whole pipeline of weights.
      if (round >= 2 && round < pipeline.stages()) first_stage.ahead(round - 2).wait_until_full();
      const Strip strip = find_strip<Routing, Store>(problem, batch, first_strip + tile.strip);
      const TileSource source = find_source<Format>(strip, first_k_tile + tile.k_tile, all_k_tiles);
      pipeline.wait_until_free();  // The consumers are done with what the stage held.
      Card::template fetch_tiles<Format>(pipeline, lane, math::min(left, consumers), source, true);
      last_stage = pipeline;
      pipeline.advance();
      tile.advance();
    }
    if (is_late) last_stage.wait_until_full();  // The next kernel's weights must not slow these.
    turn.pass();
    return batch;
  }

  // The planner gives x at least as many stages as a round has k tiles, and copies land in order.
  // So a warp never waits more than one phase ahead, and a barrier's parity identifies its phase.
  DEVICE Batch consume() const {
    Pipeline weights(schedule.weights), round_before = weights.phase_before(), x(schedule.x);
    const Tile multiplier(lane, ptx::shared_start() + schedule.zeros_at);
    TileCursor tile(warp, consumers, strips);
    tile.settle<true>();
    x.advance(tile.k_tile);

    const u32 sums_size = ptx::keep_uniform(sum_copies() * kSumBytes);
    const Shared lane_sums = ptx::keep(sums + lane * sizeof(SumFragment));
    u32 sums_at = warp * kSumBytes;
    // This may wait for the previous kernel, so all other set-up precedes it.
    XSource::prepare(*this);
    const Batch batch = wait_for_batch();
    if (Routing::kRouted && !batch.tokens) return batch;

#pragma unroll 1
    for (int left = strips * k_tiles - warp; left > 0; left -= consumers) {
      SumFragment product[Rows::kN8s];
      weights.wait_until_full();  // The round's tiles have landed,
      x.wait_until_full();        // and so has this tile's x.
      multiplier.multiply(product, ptx::pointer(weights.data() + warp * Format::kTileBytes),
                          x.data());
      x.release();  // The stage is free once every strip has used it.

      // Another warp may have added to these sums in that round.
      round_before.wait_until_released();
#pragma unroll
      for (int n8 = 0; n8 < Rows::kN8s; ++n8) {
        SumFragment& stored = ptx::pointer<SumFragment>(lane_sums + sums_at)[n8 * kLanes];
        add_to(product[n8], stored);
        stored = product[n8];
      }
      weights.release();  // This frees the stage, and hands the sums on to the next round.

      round_before = weights;
      weights.advance();
      x.advance(tile.advance());
      sums_at += consumers * kSumBytes;
      if (sums_at >= sums_size) sums_at -= sums_size;
    }
    return batch;
  }

  // ---- The epilogue works on pieces, each one n8 of kJoined strips. With split-K, the cluster's
  // two blocks finish alternate pieces, and the reduction buffer holds their fragments as
  // [piece][strip of the piece][source block][lane].

  using Piece = LaneResults<kJoined, 1, kTerms>;

  DEVICE u32 pieces() const { return strips / kJoined * Rows::kN8s; }
  DEVICE u32 own_pieces() const { return (pieces() + split_bits - rank) >> split_bits; }

  // The producer warps take the first pieces: they are idle early, and so have time to load the
  // bias and the residual.
  DEVICE void finish(Batch batch) const {
    const u32 warps = blockDim.x / kLanes;
    const Reduction reduction(schedule.reduction);
    u32 own = warps - 1 - warp;
    Piece piece = start_piece(batch, own);
    __syncthreads();  // The last round's sums are in shared memory.
    if constexpr (Card::kClusters)
      if (split_bits) {
        send(reduction, own, warps);
        reduction.wait();  // Both blocks' halves have arrived.
      }
#pragma unroll 1
    for (; own < own_pieces(); piece = start_piece(batch, own += warps)) {
#pragma unroll
      for (int member = 0; member < kJoined; ++member) {
        const SumFragment* received = reduction.data() + fragment_at(own, member, 0);
        SumFragment sum = split_bits ? received[0] : add_copies(own, member);
        if (split_bits) add_to(sum, received[kLanes]);
        sum = Rows::add_folds(sum);
        XSource::apply_deferred(*this, sum, (piece.first - batch_index) * kTerms);
        piece.add(member, 0, sum, 1 / Tile::kUnit);
      }
      Store::template finish<Routing>(problem, batch, piece);
    }
  }

  DEVICE Piece start_piece(Batch batch, u32 own) const {
    const u32 index = (own << split_bits) + rank;
    const int token = (index % Rows::kN8s * 8 + lane % 4 * 2) / kTerms;
    Piece piece;
    piece.strip = first_strip + index / Rows::kN8s * kJoined, piece.row = lane / 4 * 2;
    piece.first = batch_index + token, piece.left = tokens - token;
    if (index < pieces()) Store::template start<Routing>(problem, batch, piece);
    return piece;
  }

  DEVICE SumFragment add_copies(u32 piece, int member) const {
    const u32 strip = piece / Rows::kN8s * kJoined + member;
    const auto* first =
        ptx::pointer<SumFragment>(sums + strip * kSumBytes) + piece % Rows::kN8s * kLanes + lane;
    SumFragment sum = *first;
#pragma unroll 3
    for (int copy = strips; copy < consumers; copy += strips)
      add_to(sum, first[copy * kSumFragments]);
    return sum;
  }

  DEVICE u32 fragment_at(u32 own, u32 member, u32 source) const {
    return ((own * kJoined + member) * 2 + source) * kLanes + lane;
  }

  DEVICE void send(const Reduction& reduction, u32 first, u32 step) const {
    Reduction::wait_until_allowed();  // The other block has set up its barrier.
#pragma unroll 1
    for (u32 piece = first; piece < pieces(); piece += step)
#pragma unroll
      for (int member = 0; member < kJoined; ++member)
        reduction.send(piece % 2, fragment_at(piece / 2, member, rank), add_copies(piece, member));
  }
};
