// The end of a step: it accepts the drafts that the model has sampled too, and moves on.
//
// A step has run a token and its drafts, and has sampled what follows each. A sample counts if all
// drafts before it were right, so one more counts than were accepted:
//
//   ids        the  cat  sat  on          The next step starts with "is", at the position of "sat".
//   samples    cat  is   by   a           It overwrites all that the wrong drafts have left.
#pragma once
#include "sampling/settings.cuh"

constexpr int kMailboxTokens = 64;
constexpr int kAccepted = 1 << 30;  // This bit of a mailbox's token says that another one follows.

// A drafter's next pass has the last `rows` of the tokens that count.
struct Follower {
  PassInput input;
  int rows;  // It is 0 if no drafter follows.
  int lag;   // The drafter puts a token at so many positions before the model does.
  int vocabulary;
};

// Each pointer but those of the input may be null.
struct Acceptance {
  PassInput input;  // It becomes that of a step whose first token is the last one that counts.
  int* mailboxes;   // [slot][position % kMailboxTokens], on the host.
  Seen* seen;       // [slot][token]
  int* draft;       // A drafter's sample goes here too.
  Follower follower;
  int seen_stride;

  // One thread calls this for each sequence. `position` is that of the first sample, and `sample`
  // gives each row's token, or -1 if its logits were not finite. Only a lone sequence has drafts.
  template <class SampleOf>
  DEVICE void run(int sequence, int slot, int position, int rows, SampleOf sample) const {
    int count = 0, token;
#pragma unroll 1
    for (bool goes_on = true; goes_on; ++count) {
      token = sample(count);
      goes_on = count + 1 < rows && token == input.ids[count + 1];
      if (mailboxes)
        mailboxes[slot * kMailboxTokens + (position + count) % kMailboxTokens] =
            token | goes_on * kAccepted;
      token = math::max(token, 0);
      if (seen) seen[(i64)slot * seen_stride + token] = kInReply;
    }
    input.starts[sequence] = position + count - 1;
    input.seats[2 * sequence + 1] = 0, input.ids[sequence] = token;
    if (draft) *draft = token;
    if (!follower.rows) return;

    const int taken = math::min(count, follower.rows);
    follower.input.starts[0] = position + count - taken - follower.lag;
    follower.input.seats[0] = slot, follower.input.seats[1] = follower.rows - taken;
#pragma unroll 1
    for (int row = 0; row < follower.rows; ++row) {
      const int id = sample(math::max(count - follower.rows + row, 0));
      follower.input.ids[row] = u32(id) < follower.vocabulary ? id : 0;
    }
  }
};
