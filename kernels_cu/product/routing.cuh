// Routings: which tokens a block multiplies, by which matrix of the weight, and where they go.
//
// Tokens are taken in batches, and a token's position is its index in all batches together.
//
//   kRouted    whether batch() reads what earlier kernels wrote, and a batch's rows are scattered
//   batch()    the tokens of a token tile
//   matrix()   the matrix that a batch takes
//   x_token()  the token of x at a position
//   y_row()    the row of y at a position
//   write()    puts a lane's results into their rows
#pragma once
#include "product/problem.cuh"

// One matrix, and a token's position is its row.
struct InOrder {
  static constexpr bool kRouted = false;

  static DEVICE Batch batch(const Problem& problem, int tile, int tile_tokens) {
    return {tile * tile_tokens, math::min(tile_tokens, problem.tokens - tile * tile_tokens), 0};
  }
  static DEVICE int matrix(const Problem&, Batch) { return 0; }
  static DEVICE int x_token(const Problem&, int position) { return position; }
  static DEVICE int y_row(const Problem&, int position) { return position; }

  template <class Result, class Results>
  static DEVICE void write(const Problem&, Batch, const Part& part, Results& results, int channel) {
    const i64 first = results.first * part.token_stride;
    part.write<Result>(results, channel, [&](int token) {
      return first + results.offset(token) * part.token_stride;
    });
  }
};

// Each row of y takes the expert that its id names. For an id out of range, the block reads the
// first expert and stores NaN.
struct ByExpert {
  static constexpr bool kRouted = true;

  static DEVICE Batch batch(const Problem& problem, int tile, int) {
    const Routes& routes = problem.routes;
    return routes.batches ? routes.batches[tile] : Batch{tile, 1, routes.expert(tile)};
  }
  static DEVICE int matrix(const Problem& problem, Batch batch) {
    return batch.expert < problem.routes.experts ? batch.expert : 0;
  }
  static DEVICE int x_token(const Problem& problem, int position) {
    return y_row(problem, position) / problem.routes.rows_per_token;
  }
  static DEVICE int y_row(const Problem& problem, int position) {
    return problem.routes.row(position);
  }

  template <class Result, class Results>
  static DEVICE void write(const Problem& problem, Batch batch, const Part& part, Results& results,
                           int channel) {
    i64 rows_at[Results::kTokens];
#pragma unroll
    for (int token = 0; token < Results::kTokens; ++token) {
      const int position = results.first + results.offset(token);
      rows_at[token] = results.has(token) ? y_row(problem, position) * part.token_stride : 0;
#pragma unroll
      for (float& sum : results.sums[0][token])
        if (batch.expert == problem.routes.experts) sum = not_a_number();
    }
    part.write<Result>(results, channel, [&](int token) { return rows_at[token]; });
  }
};
