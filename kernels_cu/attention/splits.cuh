// How decode splits a context. A round is one tile for each team of a block's warps, and rounds are
// dealt out to the splits by their position alone. With 3 teams, 2 splits and 2 first rounds:
//
//   tile    0 1 2 3 4 5 | 6 7 8 9 10 11 | 12 13 14 | 15 16 17 | 18 ...
//   team    0 1 2 0 1 2 | 0 1 2 0  1  2 |  0  1  2 |  0  1  2 |  0 ...
//   split   0           | 1             |  0       |  1       |  0
//
// Each split starts with several rounds in a row, so that a short context needs only one split.
// After that they take a round each, which keeps them even.
//
// The results of up to kFanIn splits meet to be added up. More splits need a second such meeting,
// so they join only when the first kFanIn have had kLongRounds, and start with that many.
#pragma once
#include "common/types.cuh"

constexpr int kFanIn = 16;
constexpr int kLongRounds = 8;

struct Splits {
  int most;
  Divisor first_rounds;  // At most kLongRounds.

  // The splits that get some of a context of so many rounds.
  DEVICE int count(int rounds) const {
    const int early = first_rounds.divide(rounds + first_rounds.value - 1);
    const int late = ceil_div(rounds, kLongRounds);
    return math::min(late > kFanIn ? late : math::min(early, kFanIn), most);
  }

  // Gives the place in the context of one of a split's own rounds.
  DEVICE int place(int split, int round) const {
    const int in_a_row = split < kFanIn ? first_rounds.value : kLongRounds;
    const int sharing = round < kLongRounds ? math::min(most, kFanIn) : most;
    return round < in_a_row ? split * in_a_row + round : round * sharing + split;
  }

  // Gives a round such that all earlier ones of every split lie before this place.
  DEVICE int rounds_before(int place) const {
    return place / most < kLongRounds ? 0 : place / most;
  }
};
