// Copies between arrays with any strides and the plain rows that the products need.
#pragma once
#include "numbers.cuh"

// Axes of length 1 are dropped, so more than this would make over 2^31 tokens.
constexpr int kMaxAxes = 31;

struct StagingArguments {
  u8* array;
  u8* rows;
  i64 row_stride, element_stride;  // In bytes: of `rows`, and of the array's last axis.
  i64 tokens, length;
  i64 axes;
  struct {
    i64 size, stride;
  } leading[kMaxAxes];  // The array's other axes, innermost first.

  DEVICE u8* element(i64 token, i64 i) const {
    u8* at = array + i * element_stride;
    for (int axis = 0; axis < axes; ++axis) {
      at += token % leading[axis].size * leading[axis].stride;
      token /= leading[axis].size;
    }
    return at;
  }
};

// x to rows of operands, one thread for each element.
template <class Number>
__global__ void stage(const __grid_constant__ StagingArguments a) {
  const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i64 token = index / a.length, i = index % a.length;
  if (token >= a.tokens) return;
  const u32 bits = *(const typename Number::Storage*)a.element(token, i);
  u8* to = a.rows + token * Number::kTerms * a.row_stride + 2 * i;
  if constexpr (Number::kTerms == 1) {
    *(u16*)to = bits;
  } else {
    // The first term is cut short, since rounding could carry it to infinity.
    *(u16*)to = bits >> 16;
    *(u16*)(to + a.row_stride) = BF16::round(ptx::add(F32::widen(bits), -BF16::widen(bits >> 16)));
  }
}

// Rows of results to `out`, one thread for each element.
template <class Number>
__global__ void unstage(const __grid_constant__ StagingArguments a) {
  using Storage = typename Number::Storage;
  const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i64 token = index / a.length, i = index % a.length;
  if (token < a.tokens)
    *(Storage*)a.element(token, i) = ((const Storage*)(a.rows + token * a.row_stride))[i];
}
