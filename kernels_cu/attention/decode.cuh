// Attention for a few new tokens, with RoPE and the cache write, at the speed of reading the cache.
//
// A block takes one unit, which is up to 16 queries of one KV head, and one split of the context.
// Tiles are dealt out to its teams of warps by their position alone, so a token's bits do not
// depend on how many come with it. With 3 teams and 2 splits:
//
//   tile    0 1 2 3 4 5 | 6 7 8 9 10 11 | 12 13 14 | 15 16 17 | 18 ...
//   team    0 1 2 0 1 2 | 0 1 2 0  1  2 |  0  1  2 |  0  1  2 |  0 ...
//   split   0           | 1             |  0       |  1       |  0
//
// Each split starts with several rounds in a row, so that a short context needs only one split.
// After that they take a round each, which keeps them even.
//
// The teams' results meet in shared memory. Those of several splits then meet in global memory,
// where the last block to finish adds them up.
#pragma once
#include "attention/heads.cuh"
#include "attention/partial.cuh"
#include "common/last_block.cuh"
#include "pipeline/cards.cuh"
#include "pipeline/turns.cuh"

constexpr int kFirstRounds = 2;

struct DecodeArguments {
  Attention attention;
  Turnstile* turnstiles;   // Null, unless the block fetches while the product before it runs.
  u8* partials;            // [unit][split][query]
  u64* finished;           // A ScratchCounter for each unit.
  PipelineLayout tiles;    // Each team has stages of its own, which its first warp fills.
  PipelineLayout meeting;  // No data: a barrier for each team.
  int queries_at, new_heads_at, flag_at;
  int sequence_units, units, splits;
  // Whether all but Q, K, V and the gate was written before the last launch without PDL. Only then
  // may a block read the starts and the older keys before the previous kernel has ended.
  int is_settled;
};

template <class V, int kWarps, class Card>
struct Decode {
  using Tile = typename V::Tile;
  using Part = Partial<V::kHead>;
  using NewHeads = u16[2][V::kHead];  // A token's key and value.
  static constexpr int kTeamWarps = V::kTeamWarps, kTeams = kWarps / kTeamWarps;
  static_assert(kWarps % kTeamWarps == 0, "a block must have whole teams");

  const DecodeArguments& arguments;
  const Attention& a = arguments.attention;
  const int lane = threadIdx.x % kLanes, warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int team = warp / kTeamWarps, slice = warp % kTeamWarps;
  const int unit = blockIdx.x % arguments.units, split = blockIdx.x / arguments.units;
  const int own_unit = unit % arguments.sequence_units;
  const int first_query = own_unit / a.kv_heads * kWarpQueries;
  const Sequence<V> sequence{a, unit / arguments.sequence_units, own_unit % a.kv_heads};
  const int count = math::min(sequence.queries() - first_query, kWarpQueries);
  const int end_tile = ceil_div(sequence.start + sequence.tokens, kTileKeys);
  const int splits = math::min(ceil_div(end_tile, kFirstRounds* kTeams), arguments.splits);
  u8* const shared = ptx::pointer(ptx::shared_start());

  DEVICE int tile(int round) const {
    const bool is_early = round < kFirstRounds;
    return (is_early ? split * kFirstRounds + round : round * arguments.splits + split) * kTeams +
           team;
  }

  // With a window, the rounds before this one have only tiles that no query sees.
  DEVICE int first_round() const {
    const int first_tile = a.first_seen(sequence.start) / kTileKeys;
    int round = math::max(first_tile / (kTeams * arguments.splits) - kFirstRounds, 0);
    while (tile(round) < first_tile) ++round;
    return round;
  }

  DEVICE void run() const {
    if (split == 0 && (sequence.tokens < a.tokens || a.pages.oldest)) keep_books();
    if (split >= splits || count <= 0) return hold_room<Card>();
    const Turn turn(Card::kClusters && threadIdx.x == 0 ? arguments.turnstiles : nullptr);
    Pipeline stage(arguments.tiles);
    stage.init(Card::kFetchArrivals, kTeamWarps);
    if constexpr (kTeamWarps > 1) Pipeline(arguments.meeting).init(1, kTeamWarps);
    Card::publish_barriers();
    const int ahead = stage.stages() / kTeams;
    int round = first_round();
    read_heads([&] {
      // Lane i finds the tile of the team's stage i.
      const u8* const own = sequence.tile(math::min(tile(round + lane % 4), end_tile - 1));
      turn.wait_briefly();  // The product before needs its weights sooner than this needs keys.
      __syncthreads();      // Every barrier is ready.
#pragma unroll 1
      for (int i = 0; i < ahead && slice == 0 && tile(round + i) < end_tile; ++i)
        fetch(stage.ahead(i * kTeams + team), (const u8*)__shfl_sync(~0u, (u64)own, i));
      turn.pass();
    });
    const ScratchCounter counter(arguments.finished + unit);
    OnlineSoftmax<V> softmax(a, sequence, first_query, shared + arguments.queries_at, slice);
    Pipeline meeting = Pipeline(arguments.meeting).ahead(team);
    __syncthreads();  // Each warp reads all the queries.
#pragma unroll 1
    for (stage.advance(team); tile(round) < end_tile; ++round, stage.advance(kTeams)) {
      const bool refills = slice == 0 && tile(round + ahead) < end_tile;
      const u8* const next = refills ? sequence.tile(tile(round + ahead)) : nullptr;
      stage.wait_until_full();
      if (a.appends() && (tile(round) + 1) * kTileKeys > sequence.start)
        complete_tile(ptx::pointer(stage.data()), tile(round), meeting);
      softmax.template add<1, true>(ptx::pointer(stage.data()), tile(round) * kTileKeys);
      if (tile(round + ahead) < end_tile) stage.release();
      if (!refills) continue;
      stage.wait_until_released();  // Every lane of the team has read the tile.
      fetch(stage, next);
    }
    softmax.finish();
    merge(softmax, counter);
  }

  DEVICE void keep_books() const {
    Card::pdl_wait();  // The previous kernel may still read y.
    sequence.fill_idle_rows(first_query, kWarpQueries);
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
      Head<V> head(a, sequence, role, own >= others ? first_query + own - others : own / 2);
      head.template aim<!V::kGated>([&](int column) {
        return role == kQuery ? arguments.queries_at + Tile::query_at(own - others, column)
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
      for (int i = 0; i < V::kSliceColumns; i += 2 * kLanes) {
        const int column = slice * V::kSliceColumns + i + 2 * lane;
        const u32 key = *(const u32*)(new_heads()[token][0] + column);
        const u32 value = *(const u32*)(new_heads()[token][1] + column);
        *(u32*)(tile + Tile::key_at(token - first, column)) = key;
        *(u16*)(tile + Tile::value_at(token - first, column)) = value;
        *(u16*)(tile + Tile::value_at(token - first, column + 1)) = value >> 16;
      }
  }

  // One team of one block calls this, while the other teams merge their results.
  DEVICE void append_to_cache() const {
#pragma unroll 1
    for (int number = sequence.start / kTileKeys; number < end_tile; ++number)
      put_new_heads(sequence.tile(number), number);
  }

  // The tile was fetched without the new tokens.
  DEVICE void complete_tile(u8* tile, int number, Pipeline& meeting) const {
    put_new_heads(tile, number);
    __syncwarp();  // Lanes read what other lanes have put,
    if constexpr (kTeamWarps > 1) {
      meeting.release();
      meeting.wait_until_released();  // and warps what the other warps of their team have.
      meeting.advance(kTeams);
    }
  }

  DEVICE void merge(const OnlineSoftmax<V>& softmax, const ScratchCounter& counter) const {
    Part* const of_teams = (Part*)(shared + arguments.tiles.start);
    Part* const of_splits = (Part*)arguments.partials + (i64)unit * arguments.splits * kWarpQueries;
    __syncthreads();  // The partials take the place of the tiles.
    Part::store(softmax, slice, of_teams + team * kWarpQueries, count);
    __syncthreads();  // One team reads all the partials of a query.
    if (team == kTeams - 1 && split == 0 && first_query == 0 && a.appends()) append_to_cache();
#pragma unroll 1
    for (int query = team; query < count; query += kTeams) {
      const Merged<V, kTeams> merged(of_teams + query, kTeams, slice);
      if (splits == 1) merged.store_result(sequence, first_query + query, a.head);
      else merged.store(of_splits[split * kWarpQueries + query]);
    }
    if (splits == 1 || !counter.is_last_block(splits, (u32*)(shared + arguments.flag_at))) return;
#pragma unroll 1
    for (int query = team; query < count; query += kTeams)
      Merged<V, 8>(of_splits + query, splits, slice)
          .store_result(sequence, first_query + query, a.head);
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
