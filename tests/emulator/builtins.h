// CUDA's keywords and built-in functions, for g++.
#pragma once
#include "runtime.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)

#define threadIdx (emulator::running->thread)
#define blockIdx (emulator::running->block)
#define blockDim (emulator::running->block_size)
#define gridDim (emulator::running->grid_size)

#define __syncthreads emulator::sync_block
#define __syncwarp emulator::sync_warp
#define __byte_perm emulator::byte_perm
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))
#define fmaf __builtin_fmaf
#define rintf __builtin_rintf
#define rsqrtf(value) (1 / __builtin_sqrtf(value))
#define erfcf __builtin_erfcf
#define __expf __builtin_expf
#define __ffs __builtin_ffs
#define __sinf __builtin_sinf
#define __cosf __builtin_cosf
#define exp2f __builtin_exp2f
#define expf __builtin_expf
#define fabsf __builtin_fabsf
#define rsqrt(value) (1 / __builtin_sqrt(value))
#define tanhf __builtin_tanhf
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __fdividef(a, b) ((a) / (b))
#define atomicAdd(at, value) __atomic_fetch_add(at, value, __ATOMIC_RELAXED)

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::shuffle(value, lane);
}

inline float __shfl_xor_sync(unsigned, float value, int mask) {
  return __uint_as_float(emulator::shuffle(__float_as_uint(value), threadIdx.x % 32 ^ mask));
}

inline unsigned long long __shfl_xor_sync(unsigned, unsigned long long value, int mask) {
  return emulator::shuffle(value, threadIdx.x % 32 ^ mask);
}

inline double __shfl_xor_sync(unsigned all, double value, int mask) {
  const auto bits = __builtin_bit_cast(unsigned long long, value);
  return __builtin_bit_cast(double, __shfl_xor_sync(all, bits, mask));
}

// Fibers give way only where they wait.
template <class T>
void atomicCAS(T* at, T expected, T value) {
  if (*at == expected) *at = value;
}

template <class T>
void atomicMax(T* at, T value) {
  if (value > *at) *at = value;
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  for (int mask = 1; mask < 32; mask *= 2)
    if (const unsigned other = emulator::shuffle(value, threadIdx.x % 32 ^ mask); other > value)
      value = other;
  return value;
}

inline unsigned __ballot_sync(unsigned, bool value) {
  unsigned bits = unsigned(value) << threadIdx.x % 32;
  for (int mask = 1; mask < 32; mask *= 2) bits |= emulator::shuffle(bits, threadIdx.x % 32 ^ mask);
  return bits;
}

inline int __popc(unsigned bits) { return bits ? 1 + __popc(bits & bits - 1) : 0; }

inline bool __all_sync(unsigned, bool value) {
  for (int mask = 1; mask < 32; mask *= 2)
    value &= emulator::shuffle(value, threadIdx.x % 32 ^ mask);
  return value;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}

// Returns false, and runs nothing, unless the host has packed as many bytes as the kernel takes.
template <class Arguments>
bool launch_kernel(void (*kernel)(Arguments), const void* bytes, unsigned size,
                   const emulator::Grid& grid) {
  if (size != sizeof(Arguments)) return false;
  struct Call {
    void (*kernel)(Arguments);
    Arguments arguments;
  } call{kernel};
  __builtin_memcpy((void*)&call.arguments, bytes, size);
  const auto body = [](const void* call) { ((Call*)call)->kernel(((Call*)call)->arguments); };
  emulator::launch(body, &call, grid);
  return true;
}
