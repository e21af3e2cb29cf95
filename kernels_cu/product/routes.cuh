// Which expert each row of the result takes. A row is one choice of one token.
#pragma once
#include "common/strided.cuh"

// A batch is `tokens` consecutive positions, from `first` on, that use the same matrix.
struct Batch {
  int first, tokens, expert;
};

struct Routes {
  const u8* ids;  // (tokens, choices), with strides in bytes.
  i64 token_stride, choice_stride;
  // These three are null unless the rows have been grouped by expert.
  int* order;  // The row at each position.
  Batch* batches;
  int* batch_count;
  int choices, id_bytes, experts;
  int rows_per_token;  // This many rows of the result share one row of x.
  int drops;           // Whether a row whose id is out of range is left out, or else gets NaN.
  // Whether the routes were complete before this kernel started, so that it may read them before
  // its PDL wait.
  int are_settled;

  DEVICE const u8* id_at(int token, int choice) const {
    return ids + token * token_stride + choice * choice_stride;
  }
  DEVICE i64 id(int row) const { return read_id(id_at(row / choices, row % choices), id_bytes); }
  // An id out of range becomes `experts`.
  DEVICE int expert(int row) const { return math::min<u64>(id(row), experts); }
  DEVICE bool is_dropped(int expert) const { return drops && expert == experts; }
  DEVICE int row(int position) const { return order ? order[position] : position; }
};
