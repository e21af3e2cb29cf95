// Attention for a few new tokens, with RoPE and the cache write, at the speed of reading the cache.
//
// A unit is up to 16 queries of one KV head, and a block takes one or more splits of its context.
// Tiles go to splits and to teams of warps by their position alone. So a token's bits depend
// neither on how many come with it, nor on the number of blocks that share its splits.
//
// The teams' results meet in shared memory. Those of several splits then meet in global memory,
// where the last block to finish adds them up.
//
// A short context leaves most of a unit's blocks without a split. They then share out its queries
// in parts, since reading a query and adding up its results take longer than a few tiles do.
#pragma once
#include "attention/mma_loop.cuh"
#include "attention/partial.cuh"
#include "attention/splits.cuh"
#include "common/last_block.cuh"
#include "pipeline/cards.cuh"
#include "pipeline/turns.cuh"

constexpr int kMostParts = 8;

struct DecodeArguments {
  Attention attention;
  Turnstile* turnstiles;  // Null, unless the block fetches while the product before it runs.
  // A slot holds `slot_queries` partials. The splits' slots come first, and then the meetings'.
  u8* partials;            // [unit][slot][query]
  u64* finished;           // [unit][slot][part]: a ScratchCounter for each meeting.
  PipelineLayout tiles;    // Each team has stages of its own, which its first warp fills.
  PipelineLayout meeting;  // No data: a barrier for each team.
  int queries_at, new_heads_at, flag_at;
  int sequence_units, units;
  Divisor unit_blocks;
  Splits splits;
  int slots, slot_queries;
  int is_one_wave;  // Only then must an idle block hold its room.
  // Whether all but Q, K, V and the gate was written before the last launch without PDL. Only then
  // may a block read the starts and the older keys before the previous kernel has ended.
  int is_settled;
};

template <class V, int kWarps, class Card>
struct Decode {
  using Tile = typename V::Tile;
  using Part = Partial<V::kHead>;
  using Softmax = OnlineSoftmax<V::kSliceColumns>;
  using NewHeads = u16[2][V::kHead];  // A token's key and value.
  static constexpr int kTeamWarps = V::kTeamWarps, kTeams = kWarps / kTeamWarps;
  static_assert(kWarps % kTeamWarps == 0, "a block must have whole teams");

  const DecodeArguments& arguments;
  const Attention& a = arguments.attention;
  const int lane = threadIdx.x % kLanes, warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int team = warp / kTeamWarps, slice = warp % kTeamWarps;
  const int unit = blockIdx.x % arguments.units, own_block = blockIdx.x / arguments.units;
  const int own_unit = unit % arguments.sequence_units;
  const Sequence<V> sequence{a, unit / arguments.sequence_units, own_unit % a.kv_heads};
  const int end_tile = ceil_div(sequence.end(), kTileKeys);
  const int splits = arguments.splits.count(ceil_div(end_tile, kTeams));
  const int part_bits = count_part_bits(), part = own_block & (1 << part_bits) - 1;
  // A block's splits are neighbours, so that no meeting is complete before its last turn.
  const int turns = arguments.unit_blocks.divide(splits + arguments.unit_blocks.value - 1);
  const int first_split = (own_block >> part_bits) * turns;
  const int part_queries = (arguments.slot_queries - 1 >> part_bits) + 1;
  const int unit_query = own_unit / a.kv_heads * kWarpQueries;
  const int first_query = unit_query + part * part_queries;
  const int count = math::min(
      math::min(sequence.queries(), unit_query + kWarpQueries) - first_query, part_queries);
  u8* const shared = ptx::pointer(ptx::shared_start());

  DEVICE int count_part_bits() const {
    constexpr int kFewestQueries = V::kHead > 256 ? 2 : 4;  // With so few, all heads fit one pass.
    static_assert(kFewestQueries * kMostParts >= kWarpQueries, "a part needs a counter");
    int bits = 0;
    while (2 * splits << bits <= arguments.unit_blocks.value &&
           kFewestQueries << bits < arguments.slot_queries)
      ++bits;
    return bits;
  }

  DEVICE int tile(int split, int round) const {
    return arguments.splits.place(split, round) * kTeams + team;
  }

  // With a window, the rounds before this one have only tiles that no query sees.
  DEVICE int first_round(int split) const {
    const int first_tile = a.first_seen(sequence.start) / kTileKeys;
    int round = arguments.splits.rounds_before(first_tile / kTeams);
    while (tile(split, round) < first_tile) ++round;
    return round;
  }

  DEVICE void run() const {
    if (own_block == 0 && (sequence.tokens < a.tokens || a.pages.oldest)) keep_books();
    if (own_block >= arguments.unit_blocks.value || first_split >= splits || count <= 0)
      return hold_room<Card>(arguments.is_one_wave ? kPlacingCycles : 0);
    const Turn turn(Card::kClusters && threadIdx.x == 0 ? arguments.turnstiles : nullptr);
    Pipeline stage(arguments.tiles);
    stage.init(Card::kFetchArrivals, kTeamWarps);
    if constexpr (kTeamWarps > 1) Pipeline(arguments.meeting).init(1, kTeamWarps);
    Card::publish_barriers();
    stage.advance(team);
    Pipeline meeting = Pipeline(arguments.meeting).ahead(team);
    int split = first_split, round = first_round(split);
    read_heads([&] {
      // The product before needs its weights sooner than this needs keys.
      fill(stage, split, round, [&] { turn.wait_briefly(); });
      turn.pass();
    });
    __syncthreads();  // Each warp reads all the queries.
    while (true) {
      const ScratchCounter counter(counter_of(splits + split / kFanIn));
      Softmax softmax(a, sequence, first_query);
      attend(softmax, stage, meeting, split, round);
      merge(softmax, counter, split);
      if (++split == math::min(first_split + turns, splits)) return;
      Card::publish_barriers();  // This also orders the use of the partials before the next copies.
      fill(stage, split, round = first_round(split), [] {});
    }
  }

  // The whole block calls this. It fills each team's stages, once `wait` has returned.
  template <class Wait>
  DEVICE void fill(Pipeline stage, int split, int round, Wait wait) const {
    // Lane i finds the tile of the team's stage i.
    const u8* const own = sequence.tile(math::min(tile(split, round + lane % 4), end_tile - 1));
    wait();
    __syncthreads();  // Every barrier is ready, and no warp reads the stages' memory.
#pragma unroll 1
    for (int i = 0; i < stage.stages() / kTeams && slice == 0 && tile(split, round + i) < end_tile;
         ++i, stage.advance(kTeams))
      fetch(stage, (const u8*)__shfl_sync(~0u, (u64)own, i));
  }

  DEVICE void attend(Softmax& softmax, Pipeline& stage, Pipeline& meeting, int split,
                     int round) const {
    const MmaTiles<V> tiles(ptx::shared_start() + arguments.queries_at, count, slice,
                            sequence.end());
#pragma unroll 1
    for (int own; (own = tile(split, round)) < end_tile; ++round, stage.advance(kTeams)) {
      const int later = tile(split, round + stage.stages() / kTeams);
      const bool refills = slice == 0 && later < end_tile;
      const u8* const next = refills ? sequence.tile(later) : nullptr;
      stage.wait_until_full();
      if (a.appends() && (own + 1) * kTileKeys > sequence.start) {
        put_new_heads(ptx::pointer(stage.data()), own);  // The tile was fetched without them.
        __syncwarp();                                    // Lanes read what other lanes have put.
      }
      SumFragment scores[2] = {};
      tiles.template score<false>(scores, stage.data());
      if constexpr (kTeamWarps > 1) add_slices(scores, stage.data(), meeting);
      tiles.template add<true>(softmax, scores, stage.data(), own * kTileKeys);
      if constexpr (kTeamWarps > 1) Card::publish_barriers();  // The next copy follows our writes.
      stage.release();
      if (slice == 0) stage.wait_until_released();  // Every lane of the team has read the tile.
      if (refills) fetch(stage, next);
    }
    softmax.finish();
  }

  DEVICE void keep_books() const {
    Card::pdl_wait();  // The previous kernel may still read y.
    sequence.fill_idle_rows(unit_query, kWarpQueries);
    if (own_unit == 0 && threadIdx.x == 0) sequence.note_oldest();
  }

  DEVICE void fetch(const Pipeline& stage, const u8* from) const {
    Card::template fetch_tiles<Tile>(stage, lane, 1, {from}, true);
  }

  // The new keys and values come first, and then the queries. `start_fetching` runs once the first
  // heads are prepared, so that nothing is left to do between the block's turn and its PDL wait.
  template <class StartFetching>
  DEVICE void read_heads(StartFetching start_fetching) const {
    constexpr int kWarpHeads = Head<V>::kWarpHeads;
    const int others = a.appends() ? 2 * sequence.tokens : 0, heads = others + count;
#pragma unroll 1
    for (int first = 0; first < heads; first += kWarpHeads * kWarps) {
      const int wanted = first + kWarpHeads * warp + lane / Head<V>::kHeadLanes,
                own = math::min(wanted, heads - 1);
      const Role role = own >= others ? kQuery : own % 2 ? kValue : kKey;
      const int number = role == kQuery ? first_query + own - others : own / 2;
      Head<V> head(a, role, role == kQuery ? sequence.position(number) : sequence.start + number);
      const u8* const source = sequence.find(a.inputs[role], role == kQuery, number);
      head.template aim<!V::kGated>(source, [&](int column) {
        return role == kQuery ? arguments.queries_at + Tile::at(own - others, column)
                              : arguments.new_heads_at + 2 * (own * V::kHead + column);
      });
      if (first == 0) start_fetching();
      Card::pdl_wait();  // The previous kernel may still be writing Q, K and V.
      if (first + kWarpHeads * warp >= heads) break;
      head.read();
      if (wanted < heads) head.write(shared);
    }
  }

  DEVICE NewHeads* new_heads() const { return (NewHeads*)(shared + arguments.new_heads_at); }

  // A whole warp calls this. It puts its slice of the new tokens that belong to a tile into it.
  DEVICE void put_new_heads(u8* tile, int number) const {
    const int first = number * kTileKeys - sequence.start;
    const int end = math::min(first + kTileKeys, sequence.tokens);
#pragma unroll 1
    for (int token = math::max(first, 0); token < end; ++token)
#pragma unroll
      for (int i = 0; i < 2 * V::kSliceColumns; i += 2 * kLanes) {
        const int half = i / V::kSliceColumns, row = half * kTileKeys + token - first;
        const int column = slice * V::kSliceColumns + i % V::kSliceColumns + 2 * lane;
        *(u32*)(tile + Tile::at(row, column)) = *(const u32*)(new_heads()[token][half] + column);
      }
  }

  // One team of one block calls this.
  DEVICE void append_to_cache() const {
#pragma unroll 1
    for (int number = sequence.start / kTileKeys; number < end_tile; ++number)
      put_new_heads(sequence.tile(number), number);
  }

  // The whole team calls this. Each warp has the scores of its slice, and gets those of the head.
  // It passes them on in the place of its keys, which it is done with.
  DEVICE void add_slices(SumFragment (&scores)[2], Shared tile, Pipeline& meeting) const {
    const auto place = [&](int slice, int n8) -> SumFragment& {
      return ptx::pointer<SumFragment>(tile +
                                       slice * Tile::at(0, V::kSliceColumns))[n8 * kLanes + lane];
    };
    __syncwarp();  // Every lane has read the keys.
    place(slice, 0) = scores[0], place(slice, 1) = scores[1];
    // The team meets at an mbarrier, since racecheck loses track of the block's barriers after a
    // named one that only some teams have used.
    meeting.release();
    meeting.wait_until_released();
    meeting.advance(kTeams);
    scores[0] = place(0, 0), scores[1] = place(0, 1);
#pragma unroll
    for (int i = 2; i < 2 * kTeamWarps; ++i) add_to(scores[i % 2], place(i / 2, i % 2));
  }

  DEVICE u64* counter_of(int slot) const {
    return arguments.finished + (unit * arguments.slots + slot) * kMostParts + part;
  }
  DEVICE Part* partials_of(int slot) const {
    const i64 first = i64(unit * arguments.slots + slot) * arguments.slot_queries;
    return (Part*)arguments.partials + first + (first_query - unit_query);
  }

  DEVICE void merge(const Softmax& softmax, ScratchCounter counter, int split) const {
    Part* const of_teams = (Part*)(shared + arguments.tiles.start);
    __syncthreads();  // The partials take the place of the tiles.
    Part::store(softmax, slice, of_teams + team * kWarpQueries, count);
    __syncthreads();  // One warp reads all the partials of a query.
    if (team == kTeams - 1 && split == 0 && first_query == 0 && a.appends()) append_to_cache();
    add_up<kTeams>(of_teams, kWarpQueries, kTeams, splits > 1 ? partials_of(split) : nullptr);
    // The slots of a level of the tree are the `level` from `first` on, and this block's is `own`.
#pragma unroll 1
    for (int first = 0, level = splits, own = split; level > 1;) {
      const int members = math::min(level - own / kFanIn * kFanIn, kFanIn);
      const Part* const from = partials_of(first + own / kFanIn * kFanIn);
      first += level, level = ceil_div(level, kFanIn), own /= kFanIn;
      if (!counter.is_last_block(members, (u32*)(shared + arguments.flag_at))) return;
      if (level > 1) counter = ScratchCounter(counter_of(first + level + own / kFanIn));
      Part* const to = level > 1 ? partials_of(first + own) : nullptr;
      add_up<math::min(2048 / V::kHead, 8)>(from, arguments.slot_queries, members, to);
    }
  }

  // Adds `members` partials of each query. Without `to`, the sum is the query's result.
  template <int kBatch>
  DEVICE void add_up(const Part* from, int stride, int members, Part* to) const {
#pragma unroll 1
    for (int query = warp; query < count; query += kWarps) {
      Merged<V, kBatch> merged(from + query, stride, members);
      if (to) merged.store(to[query]);
      else merged.store_result(sequence, first_query + query);
    }
  }
};

// kMostWarps is for a whole SM, and sets the registers of a thread.
template <int kMostWarps, class V, int kWarps, class Card>
__global__ void __launch_bounds__(kLanes* kMostWarps, 1)
    decode(const __grid_constant__ DecodeArguments arguments) {
  Card::pdl_launch_dependents();  // At once, so that the next product can fetch its weights.
  if (!arguments.is_settled) Card::pdl_wait();
  Decode<V, kWarps, Card>{arguments}.run();
}
