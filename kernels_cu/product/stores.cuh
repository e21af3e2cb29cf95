// A store is a product's epilogue. It maps a launch's strips to its parts, and turns their sums
// into y.
//
//   kStrips       neighbouring strips whose sums make one result
//   part_of()     the part that a strip belongs to
//   index_in()    the strip's number within that part
//   start()       loads into a lane's results what the sums are added to, such as a bias
//   finish()      writes those results, once the sums have been added
//   kHasShortcut  whether the GEMM may skip those two: see shortcut.cuh
#pragma once
#include "product/results.cuh"
#include "product/routing.cuh"

template <class Routing, class Store>
DEVICE Strip find_strip(const Problem& problem, Batch batch, int strip) {
  const Part& part = Store::part_of(problem, strip);
  return part.strip(Store::index_in(part, strip), Routing::matrix(problem, batch));
}

template <class Store>
DEVICE int first_channel(const Part& part, Origin origin) {
  return Store::index_in(part, origin.strip) * kStripChannels + origin.row;
}

// y = sum, for a single part.
template <class Result>
struct Bare {
  using Number = Result;
  static constexpr int kStrips = 1;
  static constexpr bool kHasShortcut = true;

  static DEVICE const Part& part_of(const Problem& problem, int) { return problem.parts[0]; }
  static DEVICE int index_in(const Part&, int strip) { return strip; }

  template <class Routing, class Results>
  static DEVICE void start(const Problem&, Batch, Results&) {}

  template <class Routing, class Results>
  static DEVICE void finish(const Problem& problem, Batch batch, Results& results) {
    const Part& part = problem.parts[0];
    write_rows<Routing, Result>(problem, batch, part, results, first_channel<Bare>(part, results));
  }
};

// y = sum + bias + residual, for each part.
template <class Result>
struct Linear {
  using Number = Result;
  static constexpr int kStrips = 1;
  static constexpr bool kHasShortcut = true;

  static DEVICE const Part& part_of(const Problem& problem, int strip) {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxParts; ++i) index += strip >= problem.parts[i].first_strip;
    return problem.parts[index];
  }
  static DEVICE int index_in(const Part& part, int strip) { return strip - part.first_strip; }

  template <class Routing, class Results>
  static DEVICE void start(const Problem& problem, Batch batch, Results& results) {
    const Part& part = part_of(problem, results.strip);
    const int channel = first_channel<Linear>(part, results);
    problem.residual.fill(results, channel, part.channels,
                          [&](int position) { return Routing::y_row(problem, position); });
    part.bias.add_to(results.sums[0], channel, part.channels, Routing::matrix(problem, batch));
  }

  template <class Routing, class Results>
  static DEVICE void finish(const Problem& problem, Batch batch, Results& results) {
    const Part& part = part_of(problem, results.strip);
    write_rows<Routing, Result>(problem, batch, part, results,
                                first_channel<Linear>(part, results));
  }
};

// y = activation(sum + bias) + residual, for each part.
template <class Result>
struct Activated : Linear<Result> {
  static constexpr bool kHasShortcut = false;

  template <class Routing, class Results>
  static DEVICE void start(const Problem& problem, Batch batch, Results& results) {
    const Part& part = Activated::part_of(problem, results.strip);
    part.bias.add_to(results.sums[0], first_channel<Activated>(part, results), part.channels,
                     Routing::matrix(problem, batch));
  }

  template <class Routing, class Results>
  static DEVICE void finish(const Problem& problem, Batch batch, Results& results) {
    // This comes first, since it needs every register that the sums leave.
    activate<2 * Results::kTokens>(problem.activation, *results.sums[0]);
    const Part& part = Activated::part_of(problem, results.strip);
    const int channel = first_channel<Activated>(part, results);
    Results added{Origin(results)};
    problem.residual.fill(added, channel, part.channels,
                          [&](int position) { return Routing::y_row(problem, position); });
#pragma unroll
    for (int i = 0; i < 2 * Results::kTokens; ++i) {
      float& sum = results.sums[0][i / 2][i % 2];
      sum = ptx::add(sum, added.sums[0][i / 2][i % 2]);
    }
    write_rows<Routing, Result>(problem, batch, part, results, channel);
  }
};

// y = activation(gate) * up. The strips of gate and up alternate, so that one block has both.
template <class Result>
struct Gated {
  static constexpr int kStrips = 2;
  static constexpr bool kHasShortcut = false;

  static DEVICE const Part& part_of(const Problem& problem, int strip) {
    return problem.parts[strip & 1];
  }
  static DEVICE int index_in(const Part&, int strip) { return strip >> 1; }

  template <class Routing, class Results>
  static DEVICE void start(const Problem& problem, Batch batch, Results& results) {
    const Part& gate = problem.parts[0];
    const int channel = first_channel<Gated>(gate, results);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      problem.parts[i].bias.add_to(results.sums[i], channel, gate.channels,
                                   Routing::matrix(problem, batch));
  }

  template <class Routing, class Results>
  static DEVICE void finish(const Problem& problem, Batch batch, Results& results) {
    const Part& gate = problem.parts[0];
    apply_gate<2 * Results::kTokens>(problem.activation, *results.sums[0], *results.sums[1]);
    write_rows<Routing, Result>(problem, batch, gate, results, first_channel<Gated>(gate, results));
  }
};
