// Epilogues: where a block finds its strips and its tokens, and what becomes of their sums.
//
//   kStrips      neighbouring strips whose sums make one result
//   kRouted      whether batch() reads what earlier kernels wrote, and tokens are scattered
//   batch()      the tokens of a token tile
//   x_token()    the token of x at a position in the batches
//   find_strip() where a strip lies
//   part_of()    the part that a strip belongs to
//   start()      puts into a Patch what is added to its sums
//   store()      takes it once they have been added
//   kHasShortcut whether the GEMM may skip those two: see Linear
#pragma once
#include "product/problem.cuh"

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

  static DEVICE Strip find_strip(const Problem& problem, Batch, int strip) {
    const Part& part = part_of(problem, strip);
    return part.strip(strip - part.first_strip);
  }

  template <class Patch>
  static DEVICE void start(const Problem& problem, Patch& patch) {
    const Part& part = part_of(problem, patch.strip);
    const int channel = (patch.strip - part.first_strip) * kStripChannels + patch.row;
    problem.residual.fill(patch, channel, part.channels);
    part.bias.add_to(patch.sums[0], channel, part.channels);
  }

  template <class Patch>
  static DEVICE void store(const Problem& problem, Batch, Patch& patch) {
    const Part& part = part_of(problem, patch.strip);
    part.write<Result>(patch, (patch.strip - part.first_strip) * kStripChannels + patch.row);
  }

  // ---- The usual case takes a sixth of the instructions, straight from the fragments.

  static constexpr bool kHasShortcut = Result::kTerms == 1;

  static DEVICE bool allows_shortcut(const Problem& problem) {
    bool allows = problem.residual.type == Addend::kAbsent;
#pragma unroll
    for (const Part& part : problem.parts) allows &= part.has_words();
    return allows;
  }

  template <int kOctets>
  static DEVICE void store_by_shortcut(const Problem& problem, Spot spot, const SumFragment* sums) {
    const Part& part = part_of(problem, spot.strip);
    const int channel = (spot.strip - part.first_strip) * kStripChannels + spot.row;
    const int left = channel < part.channels ? spot.left : 0;
    const float factor = reciprocal_of_power(part.gain);
    float bias[1][2] = {};
    part.bias.add_to(bias, channel, part.channels);
    u8* at = part.y + spot.first * part.token_stride + 2ll * channel;
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const float* pair = sums[i / 2].value + i % 2;
      const u32 word = Result::round(ptx::fma(pair[0], factor, bias[0][0]),
                                     ptx::fma(pair[2], factor, bias[0][1]));
      ptx::store_if(i / 2 * 8 + i % 2 < left, at, word);
      at += (i % 2 ? 7 : 1) * part.token_stride;
    }
  }
};

// y = activation(gate) * up. Their strips take turns, so that one block has both.
template <class Result>
struct Glu : InOrder {
  static constexpr int kStrips = 2;
  static constexpr bool kHasShortcut = false;

  static DEVICE const Part& part_of(const Problem& problem, int strip) {
    return problem.parts[strip & 1];
  }

  static DEVICE Strip find_strip(const Problem& problem, Batch, int strip) {
    return part_of(problem, strip).strip(strip >> 1);
  }

  template <class Patch>
  static DEVICE void start(const Problem& problem, Patch& patch) {
    const int channel = (patch.strip >> 1) * kStripChannels + patch.row;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      problem.parts[i].bias.add_to(patch.sums[i], channel, problem.parts[0].channels);
  }

  template <class Patch>
  static DEVICE void store(const Problem& problem, Batch, Patch& patch) {
    apply_gate<2 * Patch::kTokens>(problem.activation, *patch.sums[0], *patch.sums[1]);
    problem.parts[0].write<Result>(patch, (patch.strip >> 1) * kStripChannels + patch.row);
  }
};

// Each row of y takes the expert that its id names. For an id out of range, the block reads the
// first expert and stores NaN.
template <class Result>
struct Experts {
  static constexpr int kStrips = 1;
  static constexpr bool kRouted = true, kHasShortcut = false;

  static DEVICE Batch batch(const Problem& problem, int tile, int) {
    const Routes& routes = problem.routes;
    return routes.batches ? routes.batches[tile] : Batch{tile, 1, routes.expert(tile)};
  }
  static DEVICE int x_token(const Problem& problem, int position) {
    return problem.routes.row(position) / problem.routes.rows_per_token;
  }

  static DEVICE const Part& part_of(const Problem& problem, int) { return problem.parts[0]; }

  static DEVICE Strip find_strip(const Problem& problem, Batch batch, int strip) {
    return problem.parts[0].strip(strip, batch.expert < problem.routes.experts ? batch.expert : 0);
  }

  template <class Patch>
  static DEVICE void start(const Problem&, Patch&) {}

  template <class Patch>
  static DEVICE void store(const Problem& problem, Batch batch, Patch& patch) {
    const Part& part = problem.parts[0];
    i64 rows_at[Patch::kTokens];
#pragma unroll
    for (int token = 0; token < Patch::kTokens; ++token) {
      rows_at[token] = patch.has(token) ? problem.routes.row(patch.first + patch.offset(token)) *
                                              part.token_stride
                                        : 0;
#pragma unroll
      for (float& sum : patch.sums[0][token])
        if (batch.expert == problem.routes.experts) sum = not_a_number();
    }
    part.write<Result>(patch, patch.strip * kStripChannels + patch.row,
                       [&](int token) { return rows_at[token]; });
  }
};
