// The down product of the chosen experts, with the weighted sum inside it: see chosen.cuh.
//
// A block owns a few strips of y, and multiplies them for every slot. It goes through K once, so
// that it reads the hidden values once: a stage of x holds one k tile of each piece, for every
// choice of every token, and serves as many rounds as the block's tasks take. A task's sums lie in
// shared memory, under the choices that want them, and at the end a thread adds up a token's.
//
// If the strips do not share out evenly, the two blocks of a cluster own the same ones, and take
// the stages of K in turn (split-K).
//
// Gate and up have settled the ids and their weights (see ByExpert::begin), so the weights'
// pipeline fills while that kernel ends.
#pragma once
#include "matvec/chosen.cuh"
#include "pipeline/reduction.cuh"

struct alignas(8) DownTask {
  int expert;
  u16 strip, piece;  // The strip counts among the block's own.
};

// Where one token's hidden values for a task lie in a stage, and where its sums do, in units of 16
// bytes. The rounds are short of time, and so look these up.
struct TaskUse {
  static constexpr u16 kUnused = 0xffff;  // A token that did not choose the expert has no sums.
  u16 x_at, sums_at;
};

template <class Tile, class Result, class Card>
struct ChosenDown {
  using Arguments = ChosenArguments;
  using Job = ChosenMatvec<Tile, Card>;
  using Rows = typename Job::Rows;
  static constexpr int kTokens = Job::kTokens, kTerms = Job::kTerms;

  const Arguments& arguments;
  const u32 block;
  const Job job{arguments, block};
  const Problem& problem = arguments.problem;
  const ChosenSchedule& schedule = arguments.schedule;
  const int choices = problem.routes.choices, pieces = schedule.pieces.value;
  // The choices are padded with some of weight 0, so that the last sum takes four at a time.
  const int padded_choices = (choices + 3) & ~3;
  const int split_bits = Card::kClusters ? schedule.split_bits : 0, rank = block & split_bits;
  const u32 cluster = block >> split_bits, clusters = schedule.blocks >> split_bits;
  const u32 strips = (schedule.strips + clusters - 1 - cluster) / clusters;
  const int first_k_tile = rank * pieces, k_step = pieces << split_bits;

  DEVICE void run() const {
    Card::pdl_launch_dependents();  // The next kernel can then fetch its weights early.
    if (!strips) return hold_room<Card>(kSlowPlacingCycles);
    Pipeline(schedule.x).init(kLanes, job.consumers);
    if constexpr (Card::kClusters)
      if (split_bits) {
        Reduction(schedule.meeting).open(rank ? 0 : count_outputs() * sizeof(SumFragment));
        Reduction::allow_sending();  // Doing this early spares the other block a wait.
      }
    job.set_up();
    if (job.warp < job.consumers) consume();
    else if (job.warp == job.consumers) fetch_weights();
    else fetch_x();
    Card::pdl_wait();  // An earlier kernel may still read y.
    finish();
  }

  DEVICE u32 strip_of_y(u32 own) const { return cluster + own * clusters; }
  DEVICE u32 count_outputs() const { return strips * job.tokens * kStripChannels; }
  DEVICE DownTask* tasks() const { return Job::template at<DownTask>(schedule.tasks_at); }
  // They follow the most tasks that there can be, as [task][token].
  DEVICE TaskUse* uses() const {
    return (TaskUse*)(tasks() + job.tokens * choices * strips * pieces);
  }

  // A choice's weight, which is 0 for an id of -1 and NaN for any other out of range, and its
  // expert.
  DEVICE float* weights_of(int token) const {
    return Job::template at<float>(schedule.source_at) + 2 * token * padded_choices;
  }
  DEVICE int* experts_of(int token) const { return (int*)weights_of(token) + padded_choices; }

  // The sums are floats, which lie as [strip][token][piece][choice][channel].
  DEVICE u32 sums_at(u32 strip, int token, u32 piece, int choice) const {
    const u32 row = ((strip * job.tokens + token) * pieces + piece) * padded_choices + choice;
    return schedule.sums.start + row * kStripChannels * sizeof(float);
  }

  // A stage of x lies as [piece][choice], each with the rows of all tokens.
  DEVICE u32 x_at(u32 piece, int choice) const {
    return (piece * choices + choice) * job.tokens * kTerms * Rows::kRowBytes;
  }

  DEVICE void fetch_weights() const {
    typename Job::Fetcher fetcher{job};
    const Pipeline x(schedule.x);
    const Turn turn(Card::kClusters && job.lane == 0 ? arguments.turnstiles : nullptr);
    const int count = list();
    turn.wait([&] { return x.is_full(); });
    __syncwarp();  // Only one lane has waited.
#pragma unroll 1
    for (int k_tile = first_k_tile; k_tile < problem.k_tiles(); k_tile += k_step)
#pragma unroll 1
      for (int first = 0; first < count; first += job.consumers) {
        const DownTask task = tasks()[math::min(first + job.lane, count - 1)];
        fetcher.fetch_round(math::min(count - first, job.consumers),
                            problem.parts[0].strip(strip_of_y(task.strip), task.expert),
                            k_tile + task.piece);
      }
    turn.pass();
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
  }

  // A whole warp calls this. It lists the tasks and the choices' weights, and gives the tasks'
  // number.
  DEVICE int list() const {
    const Addend& weights = arguments.expert_weights;
    typename Job::Choice own[Job::kLaneChoices];
    u32 bits[Job::kLaneChoices];
    job.read_ids(own, [&] {
      job.each_32([&](int i) {
        const u8* at = weights.data + own[i].choice * weights.channel_stride +
                       math::min(own[i].token, job.tokens - 1) * weights.token_stride;
        bits[i] = weights.type == kF32 ? *(const volatile u32*)at : *(const volatile u16*)at;
      });
    });
    const int count = job.list(own) * strips * pieces;
    job.each_32([&](int i) {
      const int token = own[i].token, choice = own[i].choice, id = own[i].id;
      if (token >= job.tokens) return;
      const float weight = widen(weights.type, bits[i]);
      weights_of(token)[choice] = id >= 0 ? weight : id == -1 ? 0 : not_a_number();
      experts_of(token)[choice] = id;
    });
#pragma unroll 1
    for (u32 index = job.lane; index < count; index += kLanes) {
      const u32 rest = index / strips, number = schedule.pieces.divide(rest);
      const Slot slot = job.slots()[number];
      const u16 strip = index - rest * strips, piece = rest - number * pieces;
      tasks()[index] = {slot.expert, strip, piece};
#pragma unroll 1
      for (int token = 0; token < job.tokens; ++token) {
        const int choice = slot.choosers.choice(token);
        uses()[index * job.tokens + token] = {
            u16(x_at(piece, math::max(choice, 0)) / 16),
            choice < 0 ? TaskUse::kUnused : u16(sums_at(strip, token, piece, choice) / 16)};
      }
    }
    __syncwarp();  // Every lane may read the tasks.
    job.publish_list();
    return count;
  }

  DEVICE void fetch_x() const {
    Pipeline pipeline(schedule.x);
    const i64 choice_stride = kTerms * problem.x_stride;
    Card::pdl_wait();  // The previous kernel may still write the hidden values.
#pragma unroll 1
    for (int k_tile = first_k_tile; k_tile < problem.k_tiles();
         k_tile += k_step, pipeline.advance()) {
      pipeline.wait_until_free();  // The consumers are done with what the stage held.
#pragma unroll 1
      for (int piece = 0; piece < pieces; ++piece)
#pragma unroll 4
        for (int choice = 0; choice < choices; ++choice)
          job.copy_x(pipeline.data() + x_at(piece, choice), problem.x + choice * choice_stride,
                     choices * choice_stride, k_tile + piece);
      ptx::arrive_after_copies(pipeline.full());  // It is full once every lane's have landed.
    }
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
    job.wait_for_list();     // start() reads the choices' weights.
  }

  // A piece that is a tile short multiplies that tile by zeros.
  DEVICE void consume() const {
    Pipeline weights(schedule.weights), x(schedule.x);
    const Tile multiplier(job.lane, ptx::shared_start() + schedule.zeros_at);
    const int count = job.wait_for_list() * strips * pieces;
    // Each lane gives ldmatrix the address of one row, so each token can have a choice of its own.
    // A row past the last reads the last.
    const int row = math::min(job.lane % Rows::kWidth, Rows::kRows - 1);
    const int read_row = math::min(row, job.tokens * kTerms - 1);
#pragma unroll 1
    for (int k_tile = first_k_tile; k_tile < problem.k_tiles(); k_tile += k_step, x.advance()) {
      const Shared rows = x.data() + (read_row - row) * Rows::kRowBytes;
      const TaskUse* own = uses() + job.warp * job.tokens;
      x.wait_until_full();  // These k tiles' hidden values have landed.
#pragma unroll 1
      for (int left = count; left > 0; left -= job.consumers, own += job.consumers * job.tokens) {
        weights.wait_until_full();  // The round's tiles have landed.
        if (job.warp < left)
          add(own, job.multiply(multiplier, weights, rows + 16 * own[read_row / kTerms].x_at));
        weights.release();  // The producer may fill the stage again.
        weights.advance();
      }
      x.release();
    }
  }

  // A whole warp calls this. Only this warp ever adds to these sums.
  DEVICE void add(const TaskUse* uses, SumFragment product) const {
    LaneResults<1, 1, kTerms> results{};
    results.add(0, 0, Rows::add_folds(product), 1 / Tile::kUnit);
#pragma unroll
    for (int i = 0; i < math::min(results.kTokens, kTokens); ++i) {
      const int token = job.lane % 4 * 2 / kTerms + i;
      const u32 at = token < job.tokens ? uses[token].sums_at : TaskUse::kUnused;
      Words<8>& pair = Job::template at<Words<8>>(16 * at)[job.lane / 4];
      if (at != TaskUse::kUnused)
        pair = {{F32::round(ptx::add(F32::widen(pair.word[0]), results.sums[0][i][0])),
                 F32::round(ptx::add(F32::widen(pair.word[1]), results.sums[0][i][1]))}};
    }
  }

  // One value of y.
  struct Output {
    typename Result::Storage* to;  // It is null unless this block writes the value.
    const float *weights, *sums;
    float sum;
  };

  // The producers' threads take the first values: they are idle early, and so have time to load the
  // residual and the biases.
  DEVICE void finish() const {
    const Reduction reduction(schedule.meeting);
    const u32 count = count_outputs();
    u32 own = blockDim.x - 1 - threadIdx.x;
    Output output = start(own, count);
    if constexpr (Card::kClusters)
      if (split_bits) Reduction::wait_until_allowed();  // The other block has set up its barrier.
    __syncthreads();                                    // Every task's sums are complete.
#pragma unroll 1
    for (; own < count; output = start(own += blockDim.x, count)) {
#pragma unroll 1
      for (int piece = 0; piece < pieces; ++piece)
#pragma unroll 1
        for (int first = 0; first < choices; first += 4, output.sums += 4 * kStripChannels) {
          Words<16> weights;
          weights.read((const u8*)(output.weights + first));
#pragma unroll
          for (int i = 0; i < 4; ++i)
            output.sum =
                ptx::fma(widen_at<F32>(weights, i), output.sums[i * kStripChannels], output.sum);
        }
      if constexpr (Card::kClusters) {
        if (rank) reduction.send(0, own, {{output.sum}});
        else if (split_bits) {
          reduction.wait();  // The other block's sums have arrived.
          output.sum = ptx::add(output.sum, reduction.data()[own].value[0]);
        }
      }
      if (output.to) *output.to = Result::round(output.sum);
    }
  }

  DEVICE Output start(u32 own, u32 count) const {
    if (own >= count) return {};
    const Part& part = problem.parts[0];
    const int strip = own / kStripChannels / job.tokens, token = own / kStripChannels % job.tokens;
    const int channel = strip_of_y(strip) * kStripChannels + own % kStripChannels;
    const float* sums = Job::template at<float>(sums_at(strip, token, 0, 0)) + own % kStripChannels;
    if (rank || channel >= part.channels) return {nullptr, weights_of(token), sums, 0};
    float sum = problem.residual.data ? problem.residual(token, channel) : 0;
    if (part.bias.data)
#pragma unroll 4
      for (int choice = 0; choice < choices; ++choice) {
        const int expert = experts_of(token)[choice];
        const float bias = part.bias(math::max(expert, 0), channel);
        sum = ptx::fma(weights_of(token)[choice], expert < 0 ? 0 : bias, sum);
      }
    return {(typename Result::Storage*)(part.y + token * part.token_stride +
                                        channel * part.channel_stride),
            weights_of(token), sums, sum};
  }
};
