// What a block of prefill does around its main loop: it finds its keys, reads its queries, and
// stores their results.
//
// A block takes 16 queries of one KV head for each team of consumer warps. A warp has registers for
// the sums of kColumns columns. So a wider head takes a team of several warps, which all work out
// the same scores, and then each weigh their own slice of the values.
#pragma once
#include "attention/heads.cuh"
#include "attention/softmax.cuh"
#include "pipeline/cards.cuh"

constexpr int kPrefillConsumers = 8;

struct PrefillArguments {
  Attention attention;
  PipelineLayout tiles;
  PipelineLayout values;  // If it has stages, those of `tiles` hold only keys.
  int queries_at;
  int sequences;
};

template <class V, int kColumns>
struct PrefillBlock {
  using Tile = typename V::Tile;
  static constexpr int kTeamWarps = V::kHead / kColumns, kTeams = kPrefillConsumers / kTeamWarps;
  static constexpr int kQueries = kTeams * kWarpQueries;

  const PrefillArguments& arguments;
  const Attention& a = arguments.attention;
  const int lane = threadIdx.x % kLanes, warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int team = u32(warp) % kTeams, slice = kTeamWarps > 1 ? u32(warp) / kTeams : 0;
  // The last queries see the most keys, so they go first.
  const u32 block = ptx::keep_uniform(gridDim.x - 1 - blockIdx.x);
  const int first_query = block / a.kv_heads / arguments.sequences * kQueries;
  const int team_query = first_query + team * kWarpQueries;
  const Sequence<V> sequence{a, int(block / a.kv_heads % arguments.sequences),
                             int(block % a.kv_heads)};
  const int first_position = sequence.position(first_query);
  const int last_position =
      sequence.position(math::min(first_query + kQueries, sequence.queries()) - 1);
  const int first_key = a.first_seen(first_position) / kTileKeys * kTileKeys;

  DEVICE Shared queries(int of_team) const {
    return ptx::shared_start() + arguments.queries_at + of_team * Tile::kHalfBytes;
  }

  DEVICE bool needs_mask(int key, int count) const {
    return key + count - 1 > first_position || last_position - key >= a.window;
  }

  // A few lanes take several queries in a row, since those of one token share their angles.
  DEVICE void read_queries() const {
    constexpr int kRows = kWarpQueries / (kTeamWarps * Head<V>::kWarpHeads);
    const int first = (slice * Head<V>::kWarpHeads + lane / Head<V>::kHeadLanes) * kRows;
    const auto query = [&](int i) {
      return math::min(team_query + first + i, sequence.queries() - 1);
    };
#pragma unroll 1
    for (int i = 0; i < kRows;) {
      const int position = sequence.position(query(i));
      Head<V> head(a, kQuery, position);
      do {
        const u8* const source = sequence.find(a.inputs[kQuery], true, query(i));
        head.template aim<false>(source, [&](int column) { return Tile::at(first + i, column); });
        head.read();
        head.write(ptx::pointer(queries(team)));
      } while (++i < kRows && __all_sync(~0u, sequence.position(query(i)) == position));
    }
  }

  // Half of a row goes at a time, since the loads of a whole row's gate would spill.
  DEVICE void store(const OnlineSoftmax<kColumns>& softmax) const {
    constexpr int kN8s = kColumns / 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2, first = i % 2 * kN8s, query = team_query + lane / 4 + 8 * row;
      if (query >= sequence.queries()) return;
      float pairs[kN8s][2];
#pragma unroll
      for (int j = 0; j < 2 * kN8s; ++j)
        pairs[j / 2][j % 2] = softmax.sums[first + j / 2].value[2 * row + j % 2];
      sequence.template store<8>(query, slice * kColumns + 8 * first + lane % 4 * 2, pairs,
                                 softmax.totals[row], softmax.peaks[row]);
    }
  }
};
