// Copies between arrays with any strides and the plain rows that the products need. Each kernel
// has one thread for each element.
#pragma once
#include "common/numbers.cuh"
#include "common/strided.cuh"

struct StagingArguments {
  Strided array;  // Indexing it gives the start of a row.
  u8* rows;
  i64 row_stride, element_stride;  // In bytes: of `rows`, and of the array's last axis.
  i64 first, tokens, length;       // The array's row `first` is row 0 of `rows`.
  i64 to_array;
};

// Splits a float32 x into operands: two rows of bfloat16 for each token.
template <class Number>
__global__ void split(const __grid_constant__ StagingArguments a) {
  const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i64 token = index / a.length, i = index % a.length;
  if (token >= a.tokens) return;
  const u32 bits = *(const u32*)(a.array[a.first + token] + i * a.element_stride);
  u8* to = a.rows + token * Number::kTerms * a.row_stride + 2 * i;
  // The first term is truncated, since rounding could carry it to infinity.
  *(u16*)to = bits >> 16;
  *(u16*)(to + a.row_stride) = BF16::round(ptx::add(F32::widen(bits), -BF16::widen(bits >> 16)));
}

template <class Storage>
__global__ void copy(const __grid_constant__ StagingArguments a) {
  const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i64 token = index / a.length, i = index % a.length;
  if (token >= a.tokens) return;
  Storage& in_array = *(Storage*)(a.array[a.first + token] + i * a.element_stride);
  Storage& in_rows = ((Storage*)(a.rows + token * a.row_stride))[i];
  if (a.to_array) in_array = in_rows;
  else in_rows = in_array;
}
