// The repetition and presence penalties, in place. A thread takes one logit.
#pragma once
#include "pipeline/cards.cuh"
#include "sampling/settings.cuh"

struct PenalizeArguments {
  float* logits;
  const Sampling* sampling;
  const int* seats;
  const Seen* seen;  // [slot][token]
  // A row counts the drafts before it as part of the reply, as it would if they were accepted.
  const int* drafts;
  int first_drafts;  // A sequence's first row follows so many, and each later row one more.
  int rows, sequence_rows, vocabulary, seen_stride;
};

template <class Card>
__global__ void penalize(const __grid_constant__ PenalizeArguments a) {
  Card::pdl_launch_dependents();
  Card::pdl_wait();  // The previous kernel may still be writing the logits.
  const int row = blockIdx.x % a.rows, token = blockIdx.x / a.rows * blockDim.x + threadIdx.x;
  if (token >= a.vocabulary) return;
  const int slot = a.seats[row / a.sequence_rows * 2];
  Seen seen = a.seen[(i64)slot * a.seen_stride + token];
  for (int i = 0; i < a.first_drafts + row % a.sequence_rows; ++i)
    if (a.drafts[i] == token) seen = math::max(seen, kInReply);
  if (seen == kUnseen) return;
  const Sampling& sampling = a.sampling[slot];
  float& logit = a.logits[(i64)row * a.vocabulary + token];
  logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  if (seen == kInReply) logit -= sampling.presence_penalty;
  if (seen == kSuppressed) logit = __uint_as_float(0xff800000);  // That is minus infinity.
}
