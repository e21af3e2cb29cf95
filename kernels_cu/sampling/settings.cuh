// What several of sampling's kernels read.
#pragma once
#include "common/numbers.cuh"

// The settings lie in device memory, one for each slot, so that one graph serves them all.
struct Sampling {
  i64 seed;
  float temperature, top_p, min_p;
  float repetition_penalty, presence_penalty;
  int top_k;
};

// Where a token has occurred in a text. The penalties go by this. A model's files may also name
// tokens that it must never write.
enum Seen : u8 { kUnseen, kInPrompt, kInReply, kSuppressed };

// What a pass runs on: see Attention for the first two. Each sequence's padding comes first.
struct PassInput {
  int *starts, *seats, *ids;
};
