// Writes the RMS norm of x as operands, for products that do not work it out themselves.
#pragma once
#include "pipeline/cards.cuh"
#include "product/norm.cuh"

struct NormalizeArguments {
  Norm norm;
  const u8* x;
  u8* normed;
  i64 x_stride, normed_stride;
};

// Each block norms one token, and needs a float of shared memory for each warp. With kDefers,
// the operands have the very bits that a matvec of as many consumer warps would give them.
template <class Number, class Card, bool kDefers>
__global__ void normalize(const __grid_constant__ NormalizeArguments a) {
  Card::pdl_launch_dependents();  // The product can then fetch its weights early.
  Normalizer<Number, 1, true> normalizer(a.norm, a.x + blockIdx.x * a.x_stride, 0, 1, blockDim.x,
                                         ptx::pointer<float>(ptx::shared_start()));
  Card::pdl_wait();  // The previous kernel may still write x, or read this scratch memory.
  u8* const rows = a.normed + (i64)blockIdx.x * Number::kTerms * a.normed_stride;
  const auto emit = [&](int start, const Words<16>(&terms)[Number::kTerms]) {
#pragma unroll
    for (int term = 0; term < Number::kTerms; ++term)
      *(Words<16>*)(rows + term * a.normed_stride + 2ll * start) = terms[term];
  };
  const float factor = normalizer.template run<kDefers>([] { __syncthreads(); }, emit);
  if (kDefers && threadIdx.x == 0) a.norm.factors[blockIdx.x] = factor;
}
