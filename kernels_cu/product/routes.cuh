// Which expert each row of the result takes.
#pragma once
#include "common/strided.cuh"

// Tokens that share their weights: `tokens` positions from `first` on.
struct Batch {
  int first, tokens, expert;
};

struct Routes {
  const u8* ids;  // (tokens, choices), with strides in bytes.
  i64 token_stride, choice_stride;
  int* order;      // After grouping: the row at each position.
  Batch* batches;  // After grouping: one for each token tile.
  int choices, id_bytes, experts;
  int rows_per_token;  // Of x.

  // An id out of range becomes `experts`.
  DEVICE int expert(int row) const {
    const i64 id =
        read_id(ids + row / choices * token_stride + row % choices * choice_stride, id_bytes);
    return id >= 0 && id < experts ? id : experts;
  }
  DEVICE int row(int position) const { return order ? order[position] : position; }
};
