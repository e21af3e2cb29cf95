// The last kernel of a prompt (see chunk.cuh): the gated norm, in place.
//
// It also keeps the history and the positions, which the other two kernels must find as they were.
#pragma once
#include "delta/chunk.cuh"
#include "delta/token.cuh"
#include "pipeline/cards.cuh"

// The whole block calls this, for one value head.
template <class Sizes>
DEVICE void remember_end(const DeltaSequence<Sizes>& sequence, int head) {
  const DeltaNet& net = sequence.net;
  const int lane = threadIdx.x % kLanes;
  if (threadIdx.x == 0)
    sequence.heads[head].committed = sequence.heads[head].end = sequence.start + sequence.tokens;
  for (int i = threadIdx.x / kLanes; i < kRoles * (kTaps - 1); i += kChunkWarps) {
    const int role = i % kRoles, token = sequence.tokens - 1 - i / kRoles;
    const int channel = sequence.first_channel(role, head) + 4 * lane;
    if (token >= 0 && 4 * lane < Sizes::of(role) && (role == kValue || head < net.key_heads))
      *(Float4*)(sequence.history(token) + channel) =
          *(const Float4*)(sequence.inputs(token) + channel);
  }
}

template <class Sizes, class Card>
__global__ void __launch_bounds__(kLanes* kChunkWarps)
    finish_chunks(const __grid_constant__ ChunkArguments arguments) {
  Card::pdl_launch_dependents();
  const DeltaNet& net = arguments.net;
  const ChunkPlace place(blockIdx.x, net.value_heads, arguments.chunks);
  const DeltaSequence<Sizes> sequence{net, place.sequence};
  const int lane = threadIdx.x % kLanes, head = place.head;
  const int first_row = place.chunk * kChunkTokens + threadIdx.x / kLanes * kWarpTokens;
  const int first_token = first_row - sequence.padding;
  const bool has_values = 4 * lane < Sizes::kValues;
  const Float4 gain = has_values ? ((const Float4*)net.gain)[lane] : Float4{};
  Card::pdl_wait();  // The previous kernel writes y.
  Words<8> stored[kWarpTokens] = {};
  Float4 gates[kWarpTokens] = {};
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i)
    if (const int token = first_token + i; has_values && u32(token) < sequence.tokens) {
      stored[i] = ((const Words<8>*)sequence.y(token, head))[lane];
      gates[i] = ((const Float4*)sequence.gate(token, head))[lane];
    }
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    Float4 read;
#pragma unroll
    for (int j = 0; j < 4; ++j) read.value[j] = widen_at<BF16>(stored[i], j);
    const Words<8> y = gated_norm<Sizes>(read, gain, gates[i], net.eps);
    if (const int token = first_token + i; has_values && token < sequence.tokens)
      ((Words<8>*)sequence.y(token, head))[lane] = token < 0 ? Words<8>{} : y;
  }
  if (place.chunk == 0 && sequence.tokens) remember_end(sequence, head);
}
