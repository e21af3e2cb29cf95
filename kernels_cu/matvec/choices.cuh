// The down product of a layer of experts for few tokens, with the weighted sum inside it.
//
// A block multiplies its strips of every expert that one token has chosen, as if those experts lay
// side by side along K. Each tile's product is scaled by its expert's weight, so the block's sums
// are the layer's results, and no kernel has to add them up. With 3 choices of 2 k tiles each:
//
//   k tile of the walk     0  1  |  2  3
//   choice                 0     |  2          Choice 1 has an id of -1, and gets no tiles.
//   k tile of the expert   0  1  |  0  1
//
// The first product of the layer has settled the ids and the weights: see ByExpert::begin.
#pragma once
#include "matvec/x.cuh"
#include "product/stores.cuh"

// One k tile of the walk. The block keeps a table of them in shared memory.
struct alignas(16) ChosenTile {
  int matrix, k_tile, choice;
  float weight;
};

// A whole warp makes this. Lane j holds choice j of a token, which has at most 32. Any id out of
// range but -1 reads the first expert, and adds NaN.
class TokenChoices {
 public:
  // The loads are volatile, so that no stale line of the SM's cache serves them: see Hopper in
  // pipeline/cards.cuh. A fence would do the same, but takes a microsecond while weights stream.
  DEVICE TokenChoices(const Problem& problem, int batch_index) {
    const Routes& routes = problem.routes;
    const Addend& weights = problem.expert_weights;
    const int token = math::min(batch_index, problem.tokens - 1), lane = threadIdx.x % kLanes;
    const int choice = math::min(lane, routes.choices - 1);
    const u8* id_at = routes.id_at(token, choice);
    const u8* weight_at =
        weights.data + token * weights.token_stride + choice * weights.channel_stride;
    const i64 id = routes.id_bytes == 8 ? *(const volatile i64*)id_at : *(const volatile int*)id_at;
    const u32 bits =
        weights.type == kF32 ? *(const volatile u32*)weight_at : *(const volatile u16*)weight_at;
    const bool is_valid = u64(id) < routes.experts;
    matrix = is_valid ? id : 0, weight = is_valid ? widen(weights.type, bits) : not_a_number();
    live = __ballot_sync(~0u, choice == lane && id != -1);
  }

  DEVICE int count() const { return __popc(live); }
  DEVICE int k_tiles(const Problem& problem) const { return count() * problem.k_tiles(); }

  // A whole warp calls this. It gives the choice at a place among those whose id is not -1.
  DEVICE ChosenTile find(int place) const {
    u32 left = live;
#pragma unroll 1
    for (int before = 0; before < place; ++before) left &= left - 1;
    const int choice = (__ffs(left) - 1) & (kLanes - 1);
    const u32 bits = __shfl_sync(~0u, __float_as_uint(weight), choice);
    return {__shfl_sync(~0u, matrix, choice), 0, choice, __uint_as_float(bits)};
  }

 private:
  u32 live;
  int matrix;
  float weight;
};

// A batch is one token, and its row of y.
struct OverChoices : InOrder {
  static constexpr bool kRouted = true;
  using Walk = TokenChoices;

  static DEVICE Batch batch(const Problem&, int tile, int) { return {tile, 1, 0}; }
};

// x has a row for each choice of each token.
struct XOfChoices : XComplete {
  template <class Job>
  static DEVICE ChosenTile* table(const Job& job) {
    return ptx::pointer<ChosenTile>(ptx::shared_start() + job.schedule.source_at);
  }

  template <class Job>
  static DEVICE void set_up(const Job& job) {
    const u32 each = job.problem.k_tiles();
#pragma unroll 1
    for (int first = job.warp * kLanes; first < job.k_tiles; first += blockDim.x) {
      const u32 own = math::min(first + job.lane, job.k_tiles - 1), k_tile = job.first_k_tile + own;
      ChosenTile tile = job.walk.find(k_tile / each);
      tile.k_tile = k_tile % each;
      if (own == first + job.lane) table(job)[own] = tile;
    }
  }

  template <class Job>
  static DEVICE void prepare(const Job&) {}

  template <class Job>
  static DEVICE void locate(const Job& job, u32 own_k_tile, Strip& strip, u32& k_tile) {
    const ChosenTile& tile = table(job)[math::min<u32>(own_k_tile, job.k_tiles - 1)];
    strip.matrix = tile.matrix, k_tile = tile.k_tile;
  }

  template <class Job>
  static DEVICE void weigh(const Job& job, u32 own_k_tile, SumFragment& product) {
    scale(product, table(job)[own_k_tile].weight);
  }

  // Each lane copies 8 k of a tile. Past the end of a row it reads nothing and writes zeros.
  template <class Job>
  static DEVICE void produce(const Job& job) {
    using Rows = typename Job::Rows;
    const Problem& problem = job.problem;
    const i64 choice_stride = Job::kTerms * problem.x_stride;
    const u8* x = problem.x + (i64)job.batch_index * problem.routes.choices * choice_stride;
    Pipeline pipeline(job.schedule.x);
    job.wait_for_x();
#pragma unroll 2
    for (int i = 0; i < job.k_tiles; ++i, pipeline.advance()) {
      const ChosenTile tile = table(job)[i];
      const int k = tile.k_tile * kTileK + 8 * job.lane;
      const int bytes = 2 * math::min(math::max(problem.k - k, 0), 8);
      const u8* from = x + tile.choice * choice_stride + (bytes ? 2 * k : 0);
      if (i >= pipeline.stages()) pipeline.wait_until_free();  // Every strip is done with it.
#pragma unroll
      for (int row = 0; row < Job::kTerms; ++row)
        ptx::copy_async(pipeline.data() + Rows::offset_in_stage(row, 8 * job.lane),
                        from + row * problem.x_stride, bytes);
      ptx::arrive_after_copies(pipeline.full());  // It is full once every lane's have landed.
    }
  }
};

// y = sum + residual, plus each chosen expert's bias times its weight.
template <class Result>
struct Mixed : Bare<Result> {
  template <class Routing, class Results>
  static DEVICE void start(const Problem& problem, Batch batch, Results& results) {
    const Part& part = problem.parts[0];
    const int channel = first_channel<Mixed>(part, results), token = batch.first;
    problem.residual.fill(results, channel, part.channels, [=](int) { return token; });
    if (part.bias.type == kAbsent) return;
    const TokenChoices choices(problem, token);
#pragma unroll 1
    for (int place = 0; place < choices.count(); ++place) {
      const ChosenTile chosen = choices.find(place);
      float bias[1][2];
      part.bias.read(bias, channel, part.channels, [=](int) { return chosen.matrix; });
#pragma unroll
      for (int i = 0; i < 2; ++i)
        results.sums[0][0][i] = ptx::fma(chosen.weight, bias[0][i], results.sums[0][0][i]);
    }
  }
};
