// y = scale * (residual + norm(first + second)), where each term may have an RMS norm of its own.
//
// A product applies the norm of its input itself. This kernel is for the norms that follow a
// product, which need a whole row of its result. A block holds one row in registers, and so can
// also norm y for the next product, where every block would otherwise do that.
#pragma once
#include "common/numbers.cuh"
#include "pipeline/cards.cuh"

constexpr int kBlendThreads = 512;

struct BlendNorm {
  const float* gain;  // No kernel writes it. It is null if there is no norm.
  float eps;
};

struct BlendTerm {
  const u8* x;
  i64 stride;  // Between rows, in bytes.
  BlendNorm norm;
};

struct BlendArguments {
  BlendTerm first, second, residual;
  BlendNorm norm, next_norm;
  // With seats, the first term's rows move down by the sequence's padding, to end with the pass.
  const int* seats;
  u8 *y, *normed_y;  // The second goes with next_norm.
  i64 y_stride, normed_stride;
  int width;
  float scale;
};

// A thread's values of one row. Those past the row's end are zeros.
template <int kValues>
struct BlendRow {
  float values[kValues] = {};

  static DEVICE int column(int i) { return i * kBlendThreads + threadIdx.x; }
  static DEVICE bool has(int i, int width) { return i < kValues - 1 || column(i) < width; }

  template <class Number>
  DEVICE void read(const void* row, int width) {
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      if (has(i, width))
        values[i] = Number::widen(((const typename Number::Storage*)row)[column(i)]);
  }

  // The values become those that were stored, so that a norm sees what a later kernel would.
  template <class Number>
  DEVICE void write(void* row, int width, float scale) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const auto stored = Number::round(scale * values[i]);
      if (has(i, width)) ((typename Number::Storage*)row)[column(i)] = stored;
      values[i] = has(i, width) ? Number::widen(stored) : 0;
    }
  }

  DEVICE void add(const BlendRow& other) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] += other.values[i];
  }

  // The whole block calls this. Each norm of a kernel has its own `place` in shared memory.
  DEVICE void normalize(const BlendRow& gain, float eps, int width, int place) {
    constexpr int kWarps = kBlendThreads / kLanes;
    float* const of_warps = ptx::pointer<float>(ptx::shared_start()) + place * kWarps;
    float squares = 0;
#pragma unroll
    for (float value : values) squares += value * value;
    squares = warp_sum(squares);
    if (threadIdx.x % kLanes == 0) of_warps[threadIdx.x / kLanes] = squares;
    __syncthreads();  // Every warp has written its sum.
    squares = warp_sum(threadIdx.x % kLanes < kWarps ? of_warps[threadIdx.x % kLanes] : 0);
    const float factor = rsqrtf(squares / width + eps);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= factor * gain.values[i];
  }
};

// With 56 registers, a block leaves room on its SM for one of the next matvec. Only very wide
// rows, with their gains, need more.
template <class Second, int kValues>
constexpr int kBlendRegisters = (kSame<Second, void> ? 4 : 7) * kValues <= 44 ? 56 : 128;

// Second is void if there is one term. The residual and normed_y have the type of y.
template <class First, class Second, class Result, int kValues, class Card>
__global__ void __maxnreg__((kBlendRegisters<Second, kValues>))
    blend(const __grid_constant__ BlendArguments a) {
  using Row = BlendRow<kValues>;
  const int row = blockIdx.x;
  Card::pdl_launch_dependents();  // The next product can then fetch its weights early.
  const auto read_gain = [&](const BlendNorm& norm) {
    Row gain;
    if (norm.gain) gain.template read<F32>(norm.gain, a.width);
    return gain;
  };
  constexpr bool kHasSecond = !kSame<Second, void>;
  const Row first_gain = read_gain(a.first.norm), next_gain = read_gain(a.next_norm);
  Row second_gain, gain;
  if constexpr (kHasSecond) second_gain = read_gain(a.second.norm), gain = read_gain(a.norm);
  Card::pdl_wait();  // The previous kernel may still write the terms, or read the results.

  Row sum, second, residual;
  const int first_row = a.seats ? math::max(row - a.seats[1], 0) : row;
  sum.template read<First>(a.first.x + first_row * a.first.stride, a.width);
  if constexpr (kHasSecond)
    second.template read<Second>(a.second.x + row * a.second.stride, a.width);
  if (a.residual.x) residual.template read<Result>(a.residual.x + row * a.residual.stride, a.width);
  if (a.first.norm.gain) sum.normalize(first_gain, a.first.norm.eps, a.width, 0);
  if constexpr (kHasSecond) {
    if (a.second.norm.gain) second.normalize(second_gain, a.second.norm.eps, a.width, 1);
    sum.add(second);
  }
  if (a.norm.gain) sum.normalize(kHasSecond ? gain : read_gain(a.norm), a.norm.eps, a.width, 2);
  sum.add(residual);
  sum.template write<Result>(a.y + row * a.y_stride, a.width, a.scale);
  if (!a.next_norm.gain) return;
  sum.normalize(next_gain, a.next_norm.eps, a.width, 3);
  sum.template write<Result>(a.normed_y + row * a.normed_stride, a.width, 1);
}
