// Gate and up of the chosen experts: see chosen.cuh.
//
// An output is one strip of one slot's hidden values. The blocks take the outputs in turn, and the
// consumers alternate between an output's pieces of gate and of up. One more warp lists the experts
// and fetches the weights, and another adds up each output's pieces and stores them.
//
// All of x is in shared memory, and is loaded while the ids are. The result has a row for each
// choice of each token, and a last one that takes what nobody wants.
#pragma once
#include "matvec/chosen.cuh"

// This source copies all of x as it is.
struct XWhole : XComplete {
  template <class Job>
  static DEVICE void set_up(const Job& job) {
    Pipeline(job.schedule.meeting).init(job.consumers * kLanes, 1);
  }

  template <class Job>
  static DEVICE void prepare(const Job& job) {
    const Pipeline stages(job.schedule.x), meeting(job.schedule.meeting);
    job.wait_for_x();
#pragma unroll 1
    for (int k_tile = job.warp; k_tile < job.k_tiles; k_tile += job.consumers)
      job.copy_x(stages.ahead(k_tile).data(), job.problem.x, Job::kTerms * job.problem.x_stride,
                 k_tile);
    ptx::arrive_after_copies(meeting.full());
    meeting.wait_until_full();  // Each consumer reads what all of them have copied.
  }
};

template <class Tile, class XSource, class Result, class Card>
struct ChosenGateUp {
  using Arguments = ChosenArguments;

  // This is what a source of x sees: a block with every token, and all of K.
  struct Job : ChosenMatvec<Tile, Card> {
    static constexpr int batch_index = 0, first_k_tile = 0;
    const int k_tiles = this->problem.k_tiles();

    DEVICE void wait_for_x() const { Job::Routing::template begin<Card>(this->problem); }
  };
  using Store = Gated<Result>;
  using Rows = typename Job::Rows;
  using Routing = typename Job::Routing;

  const Arguments& arguments;
  const u32 block;
  const Job job{{arguments, block}};
  const Problem& problem = arguments.problem;
  const ChosenSchedule& schedule = arguments.schedule;

  DEVICE void run() const {
    Pipeline(schedule.sums).init(job.consumers * kLanes, 1);
    XSource::set_up(job);
    job.set_up();
    if (job.warp < job.consumers) consume();
    else if (job.warp == job.consumers) produce();
    else finish();
  }

  DEVICE void produce() const {
    typename Job::Fetcher fetcher{job};
    // The ids come too late for this block to wait for a turn, but the next kernel waits for it.
    const Turn turn(Card::kClusters && job.lane == 0 ? arguments.turnstiles : nullptr);
    u32 output = block, slot = ptx::keep(output / schedule.strips);  // This precedes the wait.
    typename Job::Choice choices[Job::kLaneChoices];
    job.read_ids(choices, [&] { job.wait_for_x(); });
    const u32 count = job.list(choices);
    job.publish_list();
    if (slot >= count) return turn.pass(), hold_room<Card>(kSlowPlacingCycles);
#pragma unroll 1
    for (; output < count * schedule.strips;
         output += schedule.blocks, slot = output / schedule.strips) {
      const Strip strip =
          find_strip<Routing, Store>(problem, {0, 0, job.slots()[slot].expert},
                                     (output - slot * schedule.strips) * 2 + job.lane % 2);
#pragma unroll 1
      for (int first = 0; first < job.k_tiles; first += schedule.pieces.value) {
        fetcher.fetch_round(job.consumers, strip, first + job.lane / 2);
      }
    }
    turn.pass();
    ptx::wait_for_copies();  // A thread must not end while its cp.async are in flight.
  }

  DEVICE void consume() const {
    Pipeline weights(schedule.weights), sums(schedule.sums);
    const Pipeline x(schedule.x);
    const Tile multiplier(job.lane, ptx::shared_start() + schedule.zeros_at);
    XSource::prepare(job);
    const u32 outputs = job.wait_for_list() * schedule.strips;
#pragma unroll 1
    for (u32 output = block; output < outputs; output += schedule.blocks, sums.advance()) {
      SumFragment sum = {};
#pragma unroll 1
      for (int first = 0; first < job.k_tiles; first += schedule.pieces.value, weights.advance()) {
        weights.wait_until_full();  // The round's tiles have landed.
        if (const int k_tile = first + job.warp / 2; k_tile < job.k_tiles)
          add_to(sum, job.multiply(multiplier, weights, x.ahead(k_tile).data()));
        weights.release();  // The producer may fill the stage again.
      }
      sums.wait_until_free();  // The pieces that the stage held have been added up.
      ptx::pointer<SumFragment>(sums.data())[threadIdx.x] = sum;
      ptx::arrive(sums.full());
    }
  }

  // Each lane gets one of an output's biases, those of gate first. A load takes about as long as an
  // output does, so it starts an output early.
  DEVICE u32 load_bias(u32 output, u32 outputs) const {
    const Part& part = problem.parts[job.lane / kStripChannels];
    if (!part.bias.data || output >= outputs) return 0;
    const int channel = output % schedule.strips * kStripChannels + job.lane % kStripChannels;
    return part.bias.load(job.slots()[output / schedule.strips].expert,
                          math::min(channel, part.channels - 1));
  }

  DEVICE void finish() const {
    using Results = LaneResults<2, 1, Job::kTerms>;
    Pipeline sums(schedule.sums);
    job.wait_for_x();  // The previous kernel may still use the scratch memory.
    const u32 outputs = job.wait_for_list() * schedule.strips;
    const int token = job.lane % 4 * 2 / Job::kTerms, choices = problem.routes.choices;
    const Part& gate = problem.parts[0];
    const bool has_bias = gate.bias.data || problem.parts[1].bias.data;
    u32 bias_bits = load_bias(block, outputs);
#pragma unroll 1
    for (u32 output = block; output < outputs; output += schedule.blocks, sums.advance()) {
      const Slot slot = job.slots()[output / schedule.strips];
      Results results{
          {int(output % schedule.strips * 2), job.lane / 4 * 2, token, job.tokens - token}};
      if (has_bias) {
        const float bias = widen(problem.parts[job.lane / kStripChannels].bias.type, bias_bits);
#pragma unroll
        for (int i = 0; i < 4 * Results::kTokens; ++i) {
          const int from = i / 2 % 2 * kStripChannels + results.row + i % 2;
          results.sums[i / 2 % 2][i / 4][i % 2] =
              F32::widen(__shfl_sync(~0u, F32::round(bias), from));
        }
        bias_bits = load_bias(output + schedule.blocks, outputs);
      }
      int rows[Results::kTokens];
#pragma unroll
      for (int i = 0; i < Results::kTokens; ++i) {
        const int choice = slot.choosers.choice(token + i);
        rows[i] = ptx::keep(choice < 0 ? job.tokens * choices : (token + i) * choices + choice);
      }
      sums.wait_until_full();  // Every consumer has left its piece.
      SumFragment both[2] = {};
      const SumFragment* pieces = ptx::pointer<SumFragment>(sums.data()) + job.lane;
#pragma unroll 4
      for (int consumer = 0; consumer < job.consumers; consumer += 2)
#pragma unroll
        for (int member = 0; member < 2; ++member)
          add_to(both[member], pieces[(consumer + member) * kLanes]);
      sums.release();  // The consumers may fill the stage again.
#pragma unroll
      for (int member = 0; member < 2; ++member) {
        SumFragment sum = Rows::add_folds(both[member]);
        XSource::apply_deferred(job, sum, token * Job::kTerms);
        results.add(member, 0, sum, 1 / Tile::kUnit);
      }
      apply_gate<2 * Results::kTokens>(problem.activation, *results.sums[0], *results.sums[1]);
      gate.write<Result>(results, first_channel<Store>(gate, results),
                         [&](int i) { return rows[i] * gate.token_stride; });
    }
  }
};
