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
constexpr int kCommitTokens = 4;
constexpr int kTentativeTokens = 8;
static_assert(kCommitTokens - 1 + kTentativeTokens <= kLogTokens, "the log is too short");
static_assert(kTaps - 1 + kLogTokens <= kHistoryTokens, "the history must outlast the log");

template <class Sizes>
struct StepMemory {
  using Head = Float4[kLanes];

  Update<Sizes> log[kLogTokens];
  Head taps[kRoles][4];  // For each of a lane's four channels.
  Head inputs[kRoles][kTaps - 1 + kStepTokens];
  Head mixed[kStepTokens][kRoles];
  Head read[kStepTokens], gate[kStepTokens], gain;
  float decay[kStepTokens], beta[kStepTokens];
};

template <class Sizes, class Card>
struct DeltaStep {
  static constexpr int kWarps = Sizes::kStrips;

  const DeltaNet& net;
  const int lane = threadIdx.x % kLanes, warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const int head = blockIdx.x % net.value_heads, key_head = net.key_head(head);
  const DeltaSequence<Sizes> sequence{net, int(blockIdx.x / net.value_heads)};
  StepMemory<Sizes>& shared = *ptx::pointer<StepMemory<Sizes>>(ptx::shared_start());

  DEVICE void run() const {
    if (!sequence.tokens) return clear_padding();
    MatrixStrip<Sizes> strip{sequence.heads[head], warp};
    Update<Sizes>* const log = resume(strip);
    read_tokens(log);
#pragma unroll 1
    for (int token = 0; token < sequence.tokens; ++token) advance(strip, token, log[token]);
    __syncthreads();  // The norm needs every strip's values.
#pragma unroll 1
    for (int token = warp; token < sequence.tokens; token += kWarps) {
      const bool has_values = 4 * lane < Sizes::kValues;
      const Words<8> y = gated_norm<Sizes>(has_values ? shared.read[token][lane] : Float4{},
                                           shared.gain[lane], shared.gate[token][lane], net.eps);
      if (has_values) ((Words<8>*)sequence.y(token, head))[lane] = y;
    }
    clear_padding();
  }

  DEVICE void clear_padding() const {
    Card::pdl_wait();  // The previous kernel may still read y.
#pragma unroll 1
    for (int row = warp; row < sequence.padding && 4 * lane < Sizes::kValues; row += kWarps)
      ((Words<8>*)sequence.y(-1 - row, head))[lane] = {};
  }

  DEVICE int first_channel(int role) const {
    return sequence.first_channel(role, role == kValue ? head : key_head);
  }

  // It writes zeros if the values are not `present`.
  static DEVICE void fetch(void* to, const void* from, bool present = true) {
    const Shared start = ptx::shared_start();
    if (present) ptx::copy_async(start + ((u8*)to - ptx::pointer(start)), (const u8*)from);
    else *(Float4*)to = {};
  }

  DEVICE void fetch_inputs(int first_token, int tokens) const {
#pragma unroll 1
    for (int i = warp; i < kRoles * tokens; i += kWarps) {
      const int role = i % kRoles, token = first_token + i / kRoles;
      fetch(&shared.inputs[role][kTaps - 1 + token][lane],
            sequence.inputs(token) + first_channel(role) + 4 * lane,
            sequence.has(token) && 4 * lane < Sizes::of(role));
    }
  }

  // Brings the strip to the sequence's start, and gives the place of the first token's update.
  DEVICE Update<Sizes>* resume(MatrixStrip<Sizes>& strip) const {
    HeadMemory<Sizes>& memory = strip.memory;
    Resumption from(memory, sequence.start);
    strip.load();
    fetch_inputs(1 - kTaps, kTaps - 1);
#pragma unroll 1
    for (int i = warp; i < kRoles * 4; i += kWarps) {
      const int role = i / 4, channel = 4 * lane + i % 4;
      fetch(&shared.taps[role][i % 4][lane], net.conv + first_channel(role) + channel,
            channel < Sizes::of(role));
    }
    if (warp == 0) fetch(shared.gain + lane, net.gain + 4 * lane, 4 * lane < Sizes::kValues);
#pragma unroll 1
    for (int i = threadIdx.x; i < from.pending * sizeof(Update<Sizes>) / 16; i += kWarps * kLanes)
      fetch((Float4*)shared.log + i, (const Float4*)memory.log + i);
    ptx::wait_for_copies();
    __syncthreads();  // Every warp reads the whole log, and has read the positions.

    from.is_lost |= net.is_tentative && from.pending + sequence.tokens > kLogTokens;
    from.catch_up(strip, shared.log);
    const bool commits = from.is_lost || (!net.is_tentative && from.pending >= kCommitTokens);
    if (commits) strip.store();
    if (threadIdx.x == 0) {
      memory.committed = commits ? sequence.start : from.committed;
      memory.end = sequence.start + sequence.tokens;
    }
    return memory.log + (commits ? 0 : from.pending);
  }

  // Leaves each token's q, k, v, decay and beta in shared memory.
  DEVICE void read_tokens(Update<Sizes>* log) const {
    const bool reads_scalars = warp == kWarps - 1 && lane < sequence.tokens;
    const float rate = net.rates[head], dt_bias = net.dt_bias[head];
    const bool is_first_of_group = head == net.value_head(key_head, 0);
    Card::pdl_wait();  // The previous kernel may still be writing the inputs.
    fetch_inputs(0, sequence.tokens);
    const float alpha = reads_scalars ? sequence.alpha(lane, head) : 0;
    const float beta = reads_scalars ? sequence.beta(lane, head) : 0;
#pragma unroll 1
    for (int token = kWarps - 1 - warp; token < sequence.tokens; token += kWarps)
      fetch(&shared.gate[token][lane], sequence.gate(token, head) + 4 * lane,
            4 * lane < Sizes::kValues);
    ptx::wait_for_copies();
    __syncthreads();  // A token's convolution reads the inputs of the tokens before it.

    if (reads_scalars) {
      log[lane].decay = shared.decay[lane] = decay_of(rate, alpha + dt_bias);
      shared.beta[lane] = sigmoid(beta);
    }
#pragma unroll 1
    for (int i = warp; i < kRoles * sequence.tokens; i += kWarps) {
      const int role = i % kRoles, token = i / kRoles;
      Float4 inputs[kTaps], taps[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        inputs[j] = shared.inputs[role][token + j][lane], taps[j] = shared.taps[role][j][lane];
      const Float4 mixed = shared.mixed[token][role][lane] = convolve(role, inputs, taps);
      if (4 * lane >= Sizes::of(role)) continue;
      if (role == kKey) ((Float4*)log[token].k)[lane] = mixed;
      if (role == kValue || is_first_of_group)
        ((Float4*)(sequence.history(token) + first_channel(role)))[lane] = inputs[kTaps - 1];
    }
    __syncthreads();  // Every warp reads all of q and k.
  }

  DEVICE void advance(MatrixStrip<Sizes>& strip, int token, Update<Sizes>& logged) const {
    const auto vector = [&](Role role) { return shared.mixed[token][role]->value; };
    const float decay = shared.decay[token], beta = shared.beta[token];
    const ValuePair recalled = strip.times(vector(kKey));
    ValuePair u = *(const ValuePair*)(vector(kValue) + strip.first_value);
#pragma unroll
    for (int i = 0; i < 2; ++i) u.of[i] = beta * fmaf(-decay, recalled.of[i], u.of[i]);
    if (strip.quad == 0) *(ValuePair*)(logged.u + strip.first_value) = u;
    ptx::hold_loads(token / kStepTokens);  // There are no registers to keep k in.
    strip.update(vector(kKey), u, decay);
    const ValuePair read = strip.times(vector(kQuery));
    if (strip.quad == 0) *(ValuePair*)(shared.read[token]->value + strip.first_value) = read;
  }
};

// kMostWarps is for a whole SM, and sets the registers of a thread.
template <int kMostWarps, class Sizes, class Card>
__global__ void __launch_bounds__(kLanes* kMostWarps, 1)
    delta_step(const __grid_constant__ DeltaNet net) {
  Card::pdl_launch_dependents();  // At once, so that the next product can fetch its weights.
  if (blockIdx.x >= net.sequences * net.value_heads) return hold_room<Card>();
  DeltaStep<Sizes, Card>{net}.run();
}
