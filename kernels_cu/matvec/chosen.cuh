// What the two products of a layer of experts share when x has at most 8 rows. They need no sort,
// and yet read each expert once, however many tokens have chosen it.
//
// Every block lists the distinct experts for itself, and gives each a slot. An mma has room for all
// tokens anyway, so a slot's expert is multiplied by all of them, and what no token chose is
// unused.
//
//     ids    token 0:  7  2          slot                0  1  2
//            token 1:  5  7          expert              7  2  5
//                                    choice of token 0   0  1  -
//                                    choice of token 1   1  -  0
//
// A task is one piece of a strip's K: with P pieces, piece p is the k tiles p, p + P and so on. One
// consumer warp sums a task's tiles in their order, and the pieces are then added in theirs. So a
// token's bits do not depend on the other tokens. In a round, each consumer multiplies one tile.
#pragma once
#include "matvec/float_tile.cuh"
#include "matvec/tile.cuh"
#include "matvec/x.cuh"
#include "pipeline/cards.cuh"
#include "pipeline/turns.cuh"
#include "product/entry.cuh"
#include "product/stores.cuh"

constexpr int kMostChoices = kLanes;         // Of one token,
constexpr int kMostChosenRows = 4 * kLanes;  // and of all together.

// What the planner has decided. Offsets are into shared memory.
struct ChosenSchedule {
  PipelineLayout weights, x, sums;
  PipelineLayout meeting;  // For the source of x, or for split-K.
  PipelineLayout listing;  // This has only a barrier.
  int source_at, slots_at, tasks_at, choosers_at, zeros_at;
  int cleared_at, end;  // Shared memory is zeroed from the one to the other.
  int blocks, strips;
  Divisor pieces, choices;
  int rounds_in_flight;  // See Fetcher. It is at most the number of stages.
  int split_bits;        // 1 for clusters of two blocks, or else 0.
};

struct ChosenArguments {
  Turnstile* turnstiles;  // It is null unless the next kernel's block fits on the same SM.
  Problem problem;
  Addend expert_weights;  // (tokens, choices)
  ChosenSchedule schedule;
};

// Byte t is 1 + the choice of token t that a slot serves, or 0 if there is none.
struct Choosers {
  u64 bytes;

  DEVICE int choice(int token) const { return int(u8(bytes >> 8 * token)) - 1; }
  DEVICE bool has_any_before(int token) const { return bytes & (1ull << 8 * token) - 1; }
};

struct alignas(16) Slot {
  Choosers choosers;
  int expert;
};

template <class WarpTile, class TargetCard>
struct ChosenMatvec {
  using Arguments = ChosenArguments;
  using Tile = WarpTile;
  using Rows = typename Tile::Rows;
  using Format = typename Tile::Format;
  using Routing = ByExpert<false, false>;
  using Card = TargetCard;
  static constexpr int kTokens = Rows::kTokens, kTerms = Rows::Number::kTerms;
  static constexpr int kLaneChoices = math::min(kTokens * kMostChoices, kMostChosenRows) / kLanes;
  static_assert(Rows::kN8s == 1, "all tokens share one mma");

  const Arguments& arguments;
  const u32 block;
  const Problem& problem = arguments.problem;
  const ChosenSchedule& schedule = arguments.schedule;
  const int lane = ptx::keep(threadIdx.x % kLanes);
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int consumers = blockDim.x / kLanes - kMatvecProducers;
  const int tokens = Rows::kFewestTokens == kTokens ? kTokens : problem.tokens;

  template <class T>
  static DEVICE T* at(int offset) {
    return ptx::pointer<T>(ptx::shared_start() + offset);
  }
  // The number of slots lies before the first.
  DEVICE u32& slot_count() const { return *at<u32>(schedule.slots_at); }
  DEVICE Slot* slots() const { return at<Slot>(schedule.slots_at) + 1; }
  DEVICE Choosers* choosers() const { return at<Choosers>(schedule.choosers_at); }  // By expert.

  // The whole block calls this, once it has initialized its other barriers.
  DEVICE void set_up() const {
    Pipeline(schedule.weights).init(Card::kFetchArrivals, consumers);
    Pipeline(schedule.listing).init(kLanes, 1);
    Card::publish_barriers();  // TMA signals these barriers too, so it must see them.
#pragma unroll 1
    for (int offset = schedule.cleared_at + 16 * threadIdx.x; offset < schedule.end;
         offset += 16 * blockDim.x)
      *at<Words<16>>(offset) = {};
    __syncthreads();  // Every barrier is ready, and no expert has a chooser.
  }

  // The warp that lists the experts takes the choices of all tokens 32 at a time. This is one
  // lane's.
  struct Choice {
    int token, choice;  // Past the last choice, the token is `tokens` or more.
    int id;  // An id of -1 stays, as does that of no choice. Any other out of range becomes -2.
  };

  // Calls `visit` for the index of each 32 choices that exist.
  template <class Visit>
  DEVICE void each_32(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kLaneChoices; ++i) {
      if (i > 0 && i * kLanes >= tokens * problem.routes.choices) break;
      visit(i);
    }
  }

  // A whole warp calls this. It calls `wait` before it loads the ids. The loads are volatile, so
  // that no stale line of the SM's cache serves them: see acquire_settled(), whose fence would take
  // a microsecond while weights stream.
  template <class Wait>
  DEVICE void read_ids(Choice (&own)[kLaneChoices], Wait wait) const {
    const Routes& routes = problem.routes;
    const u8* at[kLaneChoices];
    i64 ids[kLaneChoices];
#pragma unroll
    for (int i = 0; i < kLaneChoices; ++i) {
      const int row = i * kLanes + lane, token = schedule.choices.divide(row);
      own[i] = {token, row - token * routes.choices};
      at[i] = ptx::keep(routes.id_at(math::min(token, tokens - 1), own[i].choice));
    }
    wait();
    if (routes.id_bytes == 8) each_32([&](int i) { ids[i] = *(const volatile i64*)at[i]; });
    else each_32([&](int i) { ids[i] = *(const volatile int*)at[i]; });
    each_32([&](int i) {
      own[i].id = own[i].token >= tokens ? -1 : u64(ids[i] + 1) <= routes.experts ? ids[i] : -2;
    });
  }

  // A whole warp calls this. `is_sole` says whether a choice is its token's only one of that
  // expert. A token's byte first counts those choices, which is faster than __match_any_sync over
  // many ids.
  DEVICE void find_choosers(const Choice (&own)[kLaneChoices],
                            bool (&is_sole)[kLaneChoices]) const {
    const auto byte = [&](int i) -> u8& { return ((u8*)(choosers() + own[i].id))[own[i].token]; };
    bool writes[kLaneChoices];
    each_32([&](int i) {
      const u32 word = own[i].token / 4, shift = own[i].token % 4 * 8;
      writes[i] = own[i].id >= 0 &&
                  !u8(atomicAdd((u32*)(choosers() + own[i].id) + word, 1u << shift) >> shift);
    });
    __syncwarp();  // The counts are complete.
    each_32([&](int i) { is_sole[i] = own[i].id >= 0 && byte(i) == 1; });
    __syncwarp();  // Every lane has read them.
    each_32([&](int i) {
      if (writes[i]) byte(i) = is_sole[i] ? 1 + own[i].choice : 0;
    });
    __syncwarp();  // Every expert's choosers are complete.
  }

  // A whole warp calls this. It fills the slots in the order of the ids, and gives their number.
  // Every block must find the same slots, so no race may decide among choices of a token that
  // repeat an id: each of them gets a slot of its own.
  DEVICE u32 list(const Choice (&own)[kLaneChoices]) const {
    bool is_sole[kLaneChoices] = {};
    if constexpr (kTokens > 1) find_choosers(own, is_sole);
    const u32 lanes_before = (1u << lane) - 1;
    u32 count = 0;
    each_32([&](int i) {
      const int token = math::min(own[i].token, kTokens - 1), choice = own[i].choice,
                id = own[i].id;
      const Choosers all = choosers()[math::max(id, 0)];
      const Choosers served = is_sole[i] ? all : Choosers{(1ull + choice) << 8 * token};
      const bool is_new = id >= 0 && !served.has_any_before(token);
      const u32 new_ones = __ballot_sync(~0u, is_new);
      if (is_new) slots()[count + __popc(new_ones & lanes_before)] = {served, id};
      count += __popc(new_ones);
    });
    if (lane == 0) slot_count() = count;
    __syncwarp();  // The slots are complete.
    return count;
  }

  // That warp then calls this.
  DEVICE void publish_list() const { ptx::arrive(Pipeline(schedule.listing).full()); }

  // The other warps call this. It gives the number of slots.
  DEVICE u32 wait_for_list() const {
    Pipeline(schedule.listing).wait_until_full();
    return slot_count();
  }

  // The producer of weights. Every other load of its SM queues behind its own, even one that L2 can
  // serve, and a kernel's start needs many. So at first it keeps only enough in flight to saturate
  // the memory. A long run is faster with the whole pipeline in flight.
  struct Fetcher {
    static constexpr int kThrottledRounds = 12;

    const ChosenMatvec& job;
    Pipeline next{job.schedule.weights}, oldest = next;
    int round = 0;

    // A whole warp calls this. It fills the next stage with a tile for each of `count` consumers,
    // whose lanes name them. A piece that is a tile short fetches the last k tile in its place.
    DEVICE void fetch_round(int count, Strip strip, u32 k_tile) {
      const u32 k_tiles = job.problem.k_tiles();
      const TileSource source = find_source<Format>(strip, math::min(k_tile, k_tiles - 1), k_tiles);
      if (round >= job.schedule.rounds_in_flight && round < kThrottledRounds)
        oldest.wait_until_full(), oldest.advance();
      next.wait_until_free();  // The consumers are done with what the stage held.
      Card::template fetch_tiles<Format>(next, job.lane, count, source, true);
      next.advance(), ++round;
    }
  };

  // A whole warp calls this.
  DEVICE SumFragment multiply(const Tile& multiplier, const Pipeline& weights, Shared x) const {
    SumFragment product[1];
    multiplier.multiply(product, ptx::pointer(weights.data() + warp * Format::kTileBytes), x);
    return product[0];
  }

  // A whole warp calls this. It copies a k tile of each token's rows, the first of which is at
  // `rows`, into a stage. Past the end of a row it writes zeros.
  DEVICE void copy_x(Shared stage, const u8* rows, i64 token_stride, int k_tile) const {
    const int k = k_tile * kTileK + 8 * lane;
    const int bytes = 2 * math::min(math::max(problem.k - k, 0), 8);
    rows += bytes ? 2 * k : 0;
#pragma unroll
    for (int row = 0; row < Rows::kRows; ++row)
      if (row < tokens * kTerms)
        ptx::copy_async(stage + Rows::offset_in_stage(row, 8 * lane),
                        rows + row / kTerms * token_stride + row % kTerms * problem.x_stride,
                        bytes);
  }
};
