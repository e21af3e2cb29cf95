// The first kernel of a prompt (see chunk.cuh): the convolution, and all that does not depend on S.
//
// The first blocks each take a chunk of one key head, and the others a chunk of one value head. The
// latter only stream, and keep the memory busy while the former solve their triangular systems.
#pragma once
#include "delta/chunk.cuh"
#include "delta/token.cuh"
#include "pipeline/cards.cuh"

template <class Sizes>
struct PrepareMemory {
  ChunkKeys<Sizes> keys;
  Float4 dots[2][kChunkTokens][kChunkTokens / 4 + 1];  // Q K' and K K', with padded rows.
};

template <class Sizes>
struct PrepareChunk {
  const ChunkArguments& arguments;
  const ChunkPlace place;
  const DeltaNet& net = arguments.net;
  const int lane = threadIdx.x % kLanes, warp = ptx::keep_uniform(threadIdx.x / kLanes);
  const DeltaSequence<Sizes> sequence{net, place.sequence};
  const int first_token = place.chunk * kChunkTokens;
  PrepareMemory<Sizes>& shared = *ptx::pointer<PrepareMemory<Sizes>>(ptx::shared_start());

  DEVICE void prepare_values() const {
    if (first_token >= sequence.tokens) return;
    convolve_own_tokens(kValue, [&](int row, Float4 v) {
      if (first_token + row < sequence.tokens)
        ((Words<8>*)sequence.y(first_token + row, place.head))[lane] = in_bfloat16(v);
    });
  }

  DEVICE void prepare_keys() const {
    if (first_token >= sequence.tokens) return;
#pragma unroll 1
    for (int role = kQuery; role <= kKey; ++role)
      convolve_own_tokens(role, [&](int row, Float4 x) {
#pragma unroll
        for (int pair = 0; pair < 2; ++pair)
          *(u32*)&shared.keys.of[role][row][ChunkKeys<Sizes>::column(lane, pair)] =
              F16::round(x.value[2 * pair], x.value[2 * pair + 1]);
      });
    __syncthreads();  // Each warp reads the tokens of others.
    Float4* const keys =
        (Float4*)(arguments.keys_of<Sizes>(place.sequence, place.head) + place.chunk);
    for (int i = threadIdx.x; i < sizeof(shared.keys) / 16; i += kChunkWarps * kLanes)
      keys[i] = ((const Float4*)&shared.keys)[i];
    multiply_by_keys();
    __syncthreads();  // One warp reads all the products.
    if (warp < net.group()) write_factors(net.value_head(place.head, warp));
  }

  // `put` gets a row of the chunk, and the lane's part of it.
  template <class Put>
  DEVICE void convolve_own_tokens(int role, Put put) const {
    const int first_row = warp * kWarpTokens;
    const int channel = sequence.first_channel(role, place.head) + 4 * lane;
    const bool has_channels = 4 * lane < Sizes::of(role);
    Float4 inputs[kTaps - 1 + kWarpTokens] = {}, taps[4] = {};
#pragma unroll
    for (int i = 0; i < kTaps - 1 + kWarpTokens; ++i)
      if (const int token = first_token + first_row + i - (kTaps - 1);
          has_channels && sequence.has(token))
        inputs[i] = *(const Float4*)(sequence.inputs(token) + channel);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (has_channels) taps[i] = net.conv[channel + i];
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      const Float4 x = convolve(role, inputs + i, taps);
      if (has_channels) put(first_row + i, x);
    }
  }

  // Each warp computes a quarter of one of the two products, from the rounded keys that the scan
  // will use too.
  DEVICE void multiply_by_keys() const {
    const int role = warp / 4, row = warp / 2 % 2 * 16 + lane / 4, column = warp % 2 * 16;
    const auto word = [&](int role, int token, int k) {
      return *(const u32*)&shared.keys.of[role][token][k + lane % 4 * 2];
    };
#pragma unroll
    for (int n8 = column; n8 < column + 16; n8 += 8) {
      SumFragment sums = {};
#pragma unroll
      for (int k = 0; k < Sizes::kKeys; k += 16)
        sums = F16::mma({{word(role, row, k), word(role, row + 8, k), word(role, row, k + 8),
                          word(role, row + 8, k + 8)}},
                        {{word(kKey, n8 + lane / 4, k), word(kKey, n8 + lane / 4, k + 8)}}, sums);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ((float*)shared.dots[role][row + i / 2 * 8])[n8 + lane % 4 * 2 + i % 2] = sums.value[i];
    }
  }

  // A whole warp calls this. Each lane finds one column, by forward substitution. The decays are
  // multiplied up, since differences of summed logarithms would cancel after a decay near 0.
  DEVICE void write_factors(int head) const {
    ChunkFactors& factors = arguments.factors_of(place.sequence, head)[place.chunk];
    float own_decay = 1, own_beta = 0;  // With these, a token beyond the end changes nothing.
    if (const int token = first_token + lane; token < sequence.tokens) {
      own_decay = decay_of(net.rates[head], sequence.alpha(token, head) + net.dt_bias[head]);
      own_beta = sigmoid(sequence.beta(token, head));
    }
    float inverse[kChunkTokens];
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) {
      if (t % 8 == 0) ptx::hold_loads(warp / kChunkWarps);
      float rest = t == lane;
#pragma unroll
      for (int s = 0; s < t; s += 4) {
        const Float4 dots = shared.dots[kKey][t][s / 4];
#pragma unroll
        for (int i = s; i < math::min(s + 4, t); ++i) rest -= dots.value[i - s] * inverse[i];
      }
      inverse[t] = float_from_lane(own_beta, t) * rest;
    }
    float until = 1, between = 0;
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) {
      if (t % 8 == 0) ptx::hold_loads(warp / kChunkWarps);
      const float decay = float_from_lane(own_decay, t);
      between = t == lane ? 1 : between * decay;
      if (t <= lane) until *= decay;
      factors.solve.set(t, lane, between * inverse[t]);
      factors.scores.set(t, lane, between * ((const float*)shared.dots[kQuery][t])[lane]);
    }
    factors.decay_until[lane] = until, factors.decay_after[lane] = between;
  }

  static DEVICE float float_from_lane(float value, int lane) {
    return __uint_as_float(__shfl_sync(~0u, __float_as_uint(value), lane));
  }
};

// After sm_90, the same code needs more registers than three blocks on an SM would have.
template <class Sizes, class Card>
__global__ void __launch_bounds__(kLanes* kChunkWarps, CUQMV_ARCH <= 900 && Sizes::kSquare ? 3 : 2)
    prepare_chunks(const __grid_constant__ ChunkArguments arguments) {
  Card::pdl_launch_dependents();
  Card::pdl_wait();  // The previous kernel may still write the inputs, or read y.
  const DeltaNet& net = arguments.net;
  const u32 chunks = arguments.chunks, key_blocks = net.sequences * net.key_heads * chunks;
  if (blockIdx.x < key_blocks)
    PrepareChunk<Sizes>{arguments, ChunkPlace(blockIdx.x, net.key_heads, chunks)}.prepare_keys();
  else
    PrepareChunk<Sizes>{arguments, ChunkPlace(blockIdx.x - key_blocks, net.value_heads, chunks)}
        .prepare_values();
}
