// Routings: which tokens a block multiplies, by which matrix of the weight, and where they go.
//
// Tokens are taken in batches, and a token's position is its index in all batches together.
//
//   kRouted    whether batch() reads what earlier kernels wrote
//   kGathers   whether a batch's rows of x are gathered by index
//   kScatters  whether its rows of y are scattered by index
//   begin()    is called by every thread, before batch(). It lets the next kernel start (PDL).
//   batch()    the tokens of a token tile
//   matrix()   the matrix that a batch takes
//   is_spoilt() whether its results are NaN
//   x_token()  the token of x at a position
//   y_row()    the row of y at a position
#pragma once
#include "product/problem.cuh"

// The routing of a dense layer: there is one matrix, and a token's position is its row.
struct InOrder {
  static constexpr bool kRouted = false, kGathers = false, kScatters = false;

  template <class Card>
  static DEVICE void begin(const Problem&) {
    Card::pdl_launch_dependents();  // The next kernel can then fetch its weights early.
  }
  static DEVICE Batch batch(const Problem& problem, int tile, int tile_tokens) {
    return {tile * tile_tokens, math::min(tile_tokens, problem.tokens - tile * tile_tokens), 0};
  }
  static DEVICE int matrix(const Problem&, Batch) { return 0; }
  static DEVICE bool is_spoilt(const Problem&, Batch) { return false; }
  static DEVICE int x_token(const Problem&, int position) { return position; }
  static DEVICE int y_row(const Problem&, int position) { return position; }
};

// Each row of y takes the expert that its id names. For an id out of range, the block reads the
// first expert and stores NaN, unless such rows are dropped. Between the two products of an MoE
// layer, rows stay sorted by expert, so that the first need not scatter, nor the second gather.
template <bool kGathersX, bool kScattersY>
struct ByExpert : InOrder {
  static constexpr bool kRouted = true, kGathers = kGathersX, kScatters = kScattersY;

  // This kernel lets the next one start only after its own PDL wait. The routes are complete by
  // then, so a next kernel with the same routes can fetch its experts while this one runs.
  template <class Card>
  static DEVICE void begin(const Problem& problem) {
    if (problem.routes.are_settled) {
      Card::acquire_settled();
    } else {
      // A prefetch may precede the PDL wait. L2 serves the requests for one line one at a time, so
      // one from every warp would hold up the previous kernel for over a microsecond.
      if (threadIdx.x == 0) ptx::prefetch(problem.routes.ids);
      Card::pdl_wait();
    }
    Card::pdl_launch_dependents();
  }
  // Rows that are not grouped are a batch each.
  static DEVICE Batch batch(const Problem& problem, int tile, int) {
    const Routes& routes = problem.routes;
    if (routes.batches) return routes.batches[tile];
    const int expert = routes.expert(tile);
    return {tile, !routes.is_dropped(expert), expert};
  }
  static DEVICE int matrix(const Problem& problem, Batch batch) {
    return is_spoilt(problem, batch) ? 0 : batch.expert;
  }
  static DEVICE bool is_spoilt(const Problem& problem, Batch batch) {
    return batch.expert == problem.routes.experts;
  }
  static DEVICE int x_token(const Problem& problem, int position) {
    return kGathers ? u32(problem.routes.row(position)) / problem.routes.rows_per_token : position;
  }
  static DEVICE int y_row(const Problem& problem, int position) {
    return kScatters ? problem.routes.row(position) : position;
  }
};

// Puts a lane's results into their rows.
template <class Routing, class Result, class Results>
DEVICE void write_rows(const Problem& problem, Batch batch, const Part& part, Results& results,
                       int channel) {
  if (Routing::is_spoilt(problem, batch))
#pragma unroll
    for (int i = 0; i < 2 * Results::kTokens; ++i) results.sums[0][i / 2][i % 2] = not_a_number();
  if constexpr (Routing::kScatters) {
    int rows[Results::kTokens];
#pragma unroll
    for (int token = 0; token < Results::kTokens; ++token)
      rows[token] = Routing::y_row(problem, results.position(token));
    part.write<Result>(results, channel,
                       [&](int token) { return rows[token] * part.token_stride; });
  } else {
    const i64 first = results.first * part.token_stride;
    part.write<Result>(results, channel, [&](int token) {
      return first + results.offset(token) * part.token_stride;
    });
  }
}

// Gives the row of x's operands for a row of a batch. A row past the batch's end maps to the
// batch's last token.
template <class Routing, int kTerms>
DEVICE u32 find_x_row(const Problem& problem, Batch batch, int row) {
  const int position = batch.first + math::min(row / kTerms, batch.tokens - 1);
  return Routing::x_token(problem, position) * kTerms + row % kTerms;
}
