// Epilogues: where a block finds its strips and its tokens, and what becomes of their sums.
//
//   kStrips      neighbouring strips whose sums make one result
//   kRouted      whether batch() reads what earlier kernels wrote, and tokens are scattered
//   batch()      the tokens of a token tile
//   x_token()    the token of x at a position in the batches
//   find_strip() a strip's tiles
//   part_of()    the part that a strip belongs to
//   store()      takes kCount neighbouring channels, from a multiple of kCount on
#pragma once
#include "problem.cuh"

struct InOrder {
  static constexpr int kStrips = 1;
  static constexpr bool kRouted = false;

  static DEVICE Batch batch(const Problem& problem, int tile, int tile_tokens) {
    return {tile * tile_tokens, lesser(tile_tokens, problem.tokens - tile * tile_tokens), 0};
  }
  static DEVICE int x_token(const Problem&, int position) { return position; }
};

// y = sum + bias + residual, for each part.
template <class Result>
struct Linear : InOrder {
  static DEVICE const Part& part_of(const Problem& problem, int strip) {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxParts; ++i) index += strip >= problem.parts[i].first_strip;
    return problem.parts[index];
  }

  static DEVICE const u8* find_strip(const Problem& problem, Batch, int strip, i64 strip_bytes) {
    const Part& part = part_of(problem, strip);
    return part.tiles + (strip - part.first_strip) * strip_bytes;
  }

  template <int kCount>
  static DEVICE void store(const Problem& problem, Batch, int position, int strip, int row,
                           float (&sums)[1][kCount]) {
    const Part& part = part_of(problem, strip);
    const int channel = (strip - part.first_strip) * kStripChannels + row;
    part.bias.add_to(sums[0], 0, channel, part.channels);
    problem.residual.add_to(sums[0], position, channel, part.channels);
    part.write<Result>(sums[0], position, channel);
  }
};

// y = activation(gate) * up. Their strips take turns, so that one block has both.
template <class Result>
struct Glu : InOrder {
  static constexpr int kStrips = 2;

  static DEVICE const Part& part_of(const Problem& problem, int strip) {
    return problem.parts[strip & 1];
  }

  static DEVICE const u8* find_strip(const Problem& problem, Batch, int strip, i64 strip_bytes) {
    return part_of(problem, strip).tiles + (strip >> 1) * strip_bytes;
  }

  template <int kCount>
  static DEVICE void store(const Problem& problem, Batch, int position, int strip, int row,
                           float (&sums)[2][kCount]) {
    const Part& gate = problem.parts[0];
    const int channel = (strip >> 1) * kStripChannels + row;
#pragma unroll
    for (int i = 0; i < 2; ++i) problem.parts[i].bias.add_to(sums[i], 0, channel, gate.channels);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[1][i] *= activate(problem.activation, sums[0][i]);
    gate.write<Result>(sums[1], position, channel);
  }
};

// Each row of y takes the expert that its id names. For an id out of range, the block reads the
// first expert and stores NaN.
template <class Result>
struct Experts {
  static constexpr int kStrips = 1;
  static constexpr bool kRouted = true;

  static DEVICE Batch batch(const Problem& problem, int tile, int) {
    const Routes& routes = problem.routes;
    return routes.batches ? routes.batches[tile] : Batch{tile, 1, routes.expert(tile)};
  }
  static DEVICE int x_token(const Problem& problem, int position) {
    return problem.routes.row(position) / problem.routes.rows_per_token;
  }

  static DEVICE const Part& part_of(const Problem& problem, int) { return problem.parts[0]; }

  static DEVICE const u8* find_strip(const Problem& problem, Batch batch, int strip,
                                     i64 strip_bytes) {
    const i64 expert = batch.expert < problem.routes.experts ? batch.expert : 0;
    const Part& part = problem.parts[0];
    return part.tiles + (expert * ceil_div(part.channels, kStripChannels) + strip) * strip_bytes;
  }

  template <int kCount>
  static DEVICE void store(const Problem& problem, Batch batch, int position, int strip, int row,
                           float (&sums)[1][kCount]) {
#pragma unroll
    for (float& sum : sums[0])
      if (batch.expert == problem.routes.experts) sum = not_a_number();
    problem.parts[0].write<Result>(sums[0], problem.routes.row(position),
                                   strip * kStripChannels + row);
  }
};
