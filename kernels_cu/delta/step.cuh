// The gated delta net for up to four tokens of each sequence. A block takes one value head.
//
// A step never stores the matrix that its own tokens leave, but only logs their updates. The next
// step replays those that it keeps, which is how a sequence goes back. Since a replay is exact, the
// matrix needs writing only once in a few tokens, and that saves over a third of the traffic.
//
// All of that precedes the PDL wait. What follows it is one trip to L2, and arithmetic on registers
// and shared memory.
#pragma once
#include "delta/strip.cuh"
#include "delta/token.cuh"
#include "pipeline/cards.cuh"
#include "pipeline/turns.cuh"

// The matrix is written back once this many updates wait. The log keeps room for tentative steps.
constexpr int kCommitTokens = 5;
constexpr int kTentativeTokens = 8;
static_assert(kCommitTokens - 1 + kTentativeTokens <= kLogTokens, "the log is too short");
static_assert(kTaps - 1 + kLogTokens <= kHistoryTokens, "the history must outlast the log");

// Before the recurrence, a team of four warps takes every other token: one warp each for q, k and
// v, and one for the gate, the decay and beta.
constexpr int kStepTeams = 2, kStepTeamWarps = kRoles + 1;
constexpr int kStepWarps = kStepTeams * kStepTeamWarps;

struct DeltaStepArguments {
  DeltaNet net;
  int blocks_ahead;  // Each block prefetches the matrix of the block so much further on.
};

template <class Sizes>
struct StepMemory {
  using Head = Float4[kLanes];

  Update<Sizes> log[kLogTokens];
  Head taps[kRoles][4];                              // For each of a lane's four channels.
  Head inputs[kStepWarps][kTaps - 1 + kStepTokens];  // Each warp has its own, to spare a barrier.
  Head mixed[kStepTokens][kRoles];
  Head read[kStepTokens], gain;
  ValuePair decay_and_beta[kStepTokens];
};

template <class Sizes, class Card>
struct DeltaStep {
  const DeltaStepArguments& arguments;
  const DeltaNet& net = arguments.net;
  const int lane = threadIdx.x % kLanes, warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int team = warp / kStepTeamWarps, role = warp % kStepTeamWarps;
  const int head = blockIdx.x % net.value_heads;
  const DeltaSequence<Sizes> sequence{net, int(blockIdx.x / net.value_heads)};
  const bool has_strip = Sizes::kStrips == kStepWarps || warp < Sizes::kStrips;
  const bool has_channels = 4 * lane < Sizes::of(role), has_values = 4 * lane < Sizes::kValues;
  const int channel =
      sequence.first_channel(role, role == kValue ? head : net.key_head(head)) + 4 * lane;
  const Shared shared_start = ptx::keep_shared(0);
  StepMemory<Sizes>& shared = *ptx::pointer<StepMemory<Sizes>>(shared_start);

  DEVICE void run() const {
    if (!sequence.tokens) return clear_padding();
    MatrixStrip<Sizes> strip{sequence.heads[head], warp, strip_lane()};
    Update<Sizes>* const log = resume(strip);
    read_tokens(log);
    __syncthreads();  // Every warp reads all of q and k.
#pragma unroll 1
    for (int token = 0; token < sequence.tokens && has_strip; ++token)
      advance(strip, token, log[token]);
    Words<8>* const y = (Words<8>*)sequence.y(warp, head) + lane;
    __syncthreads();  // The norm needs every strip's values.
    if (const int token = warp; token < sequence.tokens) {
      const Float4 read = has_values ? shared.read[token][lane] : Float4{};
      const Float4 gate = shared.inputs[kRoles][kTaps - 1 + token][lane];
      const Words<8> result = gated_norm<Sizes>(read, shared.gain[lane], gate, net.eps);
      if (has_values) *y = result;
    }
    clear_padding();
  }

  DEVICE void clear_padding() const {
    Card::pdl_wait();  // The previous kernel may still read y.
    if (warp < sequence.padding && has_values) ((Words<8>*)sequence.y(-1 - warp, head))[lane] = {};
  }

  DEVICE Shared address(const void* place) const {
    return shared_start + ((const u8*)place - (const u8*)&shared);
  }

  // It writes zeros if the values are not `present`.
  DEVICE void fetch(void* to, const void* from, bool present = true) const {
    if (present) ptx::copy_async(address(to), (const u8*)from);
    else *(Float4*)to = {};
  }

  DEVICE void fetch_history_and_weights() const {
    if (warp == kRoles) fetch(shared.gain + lane, net.gain + 4 * lane, has_values);
    if (role == kRoles) return;
#pragma unroll
    for (int token = 1 - kTaps; token < 0; ++token)
      fetch(&shared.inputs[warp][kTaps - 1 + token][lane], sequence.history(token) + channel,
            has_channels && sequence.has(token));
#pragma unroll
    for (int i = 0; i < 4 / kStepTeams; ++i) {
      const int own = kStepTeams * i + team;
      fetch(&shared.taps[role][own][lane], net.conv + channel + own, has_channels);
    }
  }

  DEVICE void fetch_log(const HeadMemory<Sizes>& memory, int first, int end) const {
    constexpr int kPieces = sizeof(Update<Sizes>) / sizeof(Float4);
#pragma unroll 1
    for (int i = first * kPieces + threadIdx.x; i < end * kPieces; i += kStepWarps * kLanes)
      fetch((Float4*)shared.log + i, (const Float4*)memory.log + i);
  }

  // An SM holds only two blocks, which alone would leave the memory idle while they compute.
  DEVICE void prefetch_for(u32 block) const {
    if (block >= net.sequences * net.value_heads) return;
    const DeltaSequence<Sizes> later{net, int(block / net.value_heads)};
    if (!later.tokens) return;
    const HeadMemory<Sizes>& memory = later.heads[block % net.value_heads];
    constexpr int kBytes = sizeof(memory.matrix) + kCommitTokens * sizeof(Update<Sizes>);
#pragma unroll
    for (int first = 0; first < kBytes; first += 128 * kStepWarps * kLanes) {
      const int at = first + 128 * threadIdx.x;
      if (at < kBytes) ptx::prefetch((const u8*)&memory + at);
    }
    if (threadIdx.x == 0) ptx::prefetch((const u8*)&memory.committed);
  }

  // Brings the strip to the sequence's start, and gives the place of the first token's update.
  DEVICE Update<Sizes>* resume(MatrixStrip<Sizes>& strip) const {
    HeadMemory<Sizes>& memory = strip.memory;
    Resumption from(memory, sequence.start);
    if (has_strip) strip.load();
    fetch_history_and_weights();
    fetch_log(memory, 0, kCommitTokens);  // It seldom has more, and these need not wait for `from`.
    prefetch_for(blockIdx.x + arguments.blocks_ahead);
    fetch_log(memory, kCommitTokens, from.pending);
    ptx::wait_for_copies();
    __syncthreads();  // Every warp reads the whole log, and has read the positions.

    from.is_lost |= net.is_tentative && from.pending + sequence.tokens > kLogTokens;
    const bool commits = from.is_lost || (!net.is_tentative && from.pending >= kCommitTokens);
    if (has_strip) from.catch_up(strip, shared.log);
    if (has_strip && commits) strip.store();
    if (threadIdx.x == 0) {
      memory.committed = commits ? sequence.start : from.committed;
      memory.end = sequence.start + sequence.tokens;
    }
    return memory.log + (commits ? 0 : from.pending);
  }

  // Leaves all that the recurrence needs of each token in shared memory.
  DEVICE void read_tokens(Update<Sizes>* log) const {
    // The addresses are worked out before the wait, where their time is hidden.
    const bool is_gate = role == kRoles, is_beta = lane % 2;
    const int own_token = lane / 2;
    const bool reads_scalar = warp == kRoles && own_token < sequence.tokens;
    const float* const first =
        is_gate ? sequence.gate(0, head) + 4 * lane : sequence.inputs(0) + channel;
    const u8* const source = ptx::keep((const u8*)first);
    const u8* const scalar_at = ptx::keep(
        (const u8*)&(is_beta ? sequence.beta(own_token, head) : sequence.alpha(own_token, head)));
    const Shared to = ptx::keep(address(&shared.inputs[warp][kTaps - 1][lane]));
    const i64 stride = is_gate ? net.gate.row_stride : net.qkv.row_stride;
    const int fetched = has_channels && team < sequence.tokens ? sequence.tokens : 0;
    const float rate = net.rates[head], dt_bias = net.dt_bias[head];
    Card::pdl_wait();  // The previous kernel may still be writing the inputs.
#pragma unroll
    for (int token = 0; token < kStepTokens; ++token)
      ptx::copy_async_if(token < fetched, to + token * sizeof(shared.gain),
                         source + token * stride);
    if (reads_scalar) {
      const float scalar = *(const float*)scalar_at;
      const float factor = is_beta ? sigmoid(scalar) : decay_of(rate, scalar + dt_bias);
      shared.decay_and_beta[own_token].of[is_beta] = factor;
      if (!is_beta) log[own_token].decay = factor;
    }
    ptx::wait_for_copies();
#pragma unroll 1
    for (int token = team; token < sequence.tokens && !is_gate; token += kStepTeams)
      mix(token, log[token]);
  }

  DEVICE void mix(int token, Update<Sizes>& logged) const {
    Float4 inputs[kTaps] = {}, taps[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (has_channels) inputs[i] = shared.inputs[warp][token + i][lane];
      taps[i] = shared.taps[role][i][lane];
    }
    const Float4 mixed = shared.mixed[token][role][lane] = convolve(role, inputs, taps);
    if (has_channels && role == kKey) ((Float4*)logged.k)[lane] = mixed;
    if (has_channels)  // The value heads of a group write the same history of q and k.
      *(Float4*)(sequence.history(token) + channel) = inputs[kTaps - 1];
  }

  // The token reads the matrix from before its update, and adds that update's share. So one pass
  // over the strip serves both k and q, and the last token of a step updates nothing.
  DEVICE void advance(MatrixStrip<Sizes>& strip, int token, Update<Sizes>& logged) const {
    const auto vector = [&](Role role) { return shared.mixed[token][role]->value; };
    float recalled[2] = {}, k_dot_q = 0;
    ValuePair read = {}, u = *(const ValuePair*)(vector(kValue) + strip.first_value);
#pragma unroll
    for (int j = 0; j < Sizes::kKeys / 16; ++j) {
      const Float4 k = strip.own_keys(vector(kKey), j), q = strip.own_keys(vector(kQuery), j);
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        k_dot_q = fmaf(k.value[key], q.value[key], k_dot_q);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          recalled[i] = fmaf(strip.element(j, key, i), k.value[key], recalled[i]);
          read.of[i] = fmaf(strip.element(j, key, i), q.value[key], read.of[i]);
        }
      }
    }
    const float decay = shared.decay_and_beta[token].of[0],
                beta = shared.decay_and_beta[token].of[1];
    k_dot_q = sum_over_keys(k_dot_q);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      u.of[i] = beta * fmaf(-decay, sum_over_keys(recalled[i]), u.of[i]);
      read.of[i] = fmaf(k_dot_q, u.of[i], decay * sum_over_keys(read.of[i]));
    }
    if (strip.quad == 0) {
      *(ValuePair*)(logged.u + strip.first_value) = u;
      *(ValuePair*)(shared.read[token]->value + strip.first_value) = read;
    }
    ptx::hold_loads(token / kStepTokens);  // There are no registers to keep k in.
    if (token + 1 < sequence.tokens) strip.update(vector(kKey), u, decay);
  }

  // Shared memory serves wide loads twice as fast if neighbouring lanes read the same address. So
  // neighbours hold the same keys here, and a quad of the strip is every other lane of eight.
  DEVICE int strip_lane() const { return lane / 8 * 8 + lane % 2 * 4 + lane % 8 / 2; }

  static DEVICE float sum_over_keys(float x) {
    x += __shfl_xor_sync(~0u, x, 2);
    return x + __shfl_xor_sync(~0u, x, 4);
  }
};

// Under PDL, a block shares its SM with one of a matvec, and must leave it enough registers.
template <class Sizes, class Card>
__global__ void __launch_bounds__(kLanes * (!Sizes::kSquare   ? 12
                                            : Card::kClusters ? 20
                                                              : 16),
                                  1)
    delta_step(const __grid_constant__ DeltaStepArguments arguments) {
  const DeltaNet& net = arguments.net;
  Card::pdl_launch_dependents();  // At once, so that the next product can fetch its weights.
  if (blockIdx.x >= net.sequences * net.value_heads) return hold_room<Card>();
  DeltaStep<Sizes, Card>{arguments}.run();
}
