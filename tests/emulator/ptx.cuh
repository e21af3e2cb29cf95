// The host twin of kernels_cu/common/ptx.cuh.
#pragma once
#include "common/types.cuh"

namespace ptx {

inline Shared shared_start() { return 0; }
template <class T = u8>
inline T* pointer(Shared address) {
  return (T*)(emulator::running->shared + address);
}

inline u32 keep(u32 value) { return emulator::shuffle(value, threadIdx.x % kLanes); }
inline const u8* keep(const u8* address) { return keep(0u), address; }
inline u32 keep_uniform(u32 value) { return emulator::shuffle(value, 0); }
inline Shared keep_shared(u32 offset) { return keep_uniform(shared_start() + offset); }
inline bool is_elected() { return emulator::sync_warp(), threadIdx.x % kLanes == 0; }
inline void hold_loads(u32) {}
inline void store_if(bool wanted, Shared to, u16 value) {
  if (wanted) *pointer<u16>(to) = value;
}
inline void store_if(bool wanted, u8* global, u32 value) {
  if (wanted) *(u32*)global = value;
}

template <int kTable>
u32 logic(u32 a, u32 b, u32 c) {
#define TERM(i) (kTable >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0)
  return TERM(0) | TERM(1) | TERM(2) | TERM(3) | TERM(4) | TERM(5) | TERM(6) | TERM(7);
#undef TERM
}

inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 result = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i)
    if (selector >> 4 * i & 8)
      result = result >> 8 * i & 0x80 ? result | 0xffu << 8 * i : result & ~(0xffu << 8 * i);
  return result;
}

template <int kHalf>
u32 twice(u32 pair) {
  return u16(pair >> 16 * kHalf) * 0x10001u;
}
inline u32 from_quad(u32 value, int quad) {
  return emulator::shuffle(value, threadIdx.x % kLanes / 4 * 4 + quad);
}

inline float add(float a, float b) { return a + b; }
inline float mul(float a, float b) { return a * b; }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float fma_saturating(float a, float b, float c) { return fminf(fmaxf(fma(a, b, c), 0), 1); }

inline u32 fma_f16x2(u32 a, u32 b, u32 c) { return emulator::fma_pair(false, a, b, c); }
inline u32 fma_bf16x2(u32 a, u32 b, u32 c) { return emulator::fma_pair(true, a, b, c); }

inline float widen_f16(u16 bits) { return emulator::widen(false, bits); }
inline u32 round_f16x2(float low, float high) {
  return emulator::narrow(false, low) | emulator::narrow(false, high) << 16;
}
inline u32 round_bf16x2(float low, float high) {
  return emulator::narrow(true, low) | emulator::narrow(true, high) << 16;
}

inline SumFragment mma_f16(WeightFragment a, TokenFragment b, SumFragment c) {
  emulator::mma(emulator::kF16, a.word, b.word, c.value);
  return c;
}
inline SumFragment mma_bf16(WeightFragment a, TokenFragment b, SumFragment c) {
  emulator::mma(emulator::kBF16, a.word, b.word, c.value);
  return c;
}
inline SumFragment mma_tf32(WeightFragment a, TokenFragment b, SumFragment c) {
  emulator::mma(emulator::kTF32, a.word, b.word, c.value);
  return c;
}

inline void load_matrices(TokenFragment& first, TokenFragment& second, Shared row) {
  u32 words[4];
  emulator::load_matrices(words, pointer(row), false);
  first = {{words[0], words[1]}}, second = {{words[2], words[3]}};
}

inline WeightFragment load_four(Shared row, bool transposes = false) {
  WeightFragment to;
  emulator::load_matrices(to.word, pointer(row), transposes);
  return to;
}
inline WeightFragment load_four_transposed(Shared row) { return load_four(row, true); }

template <int kGroupBytes = 1024, int kLeadingBytes = 16>
u64 describe(Shared rows, int bytes) {
  return __builtin_bit_cast(u64, emulator::Descriptor{rows + bytes, kGroupBytes, kLeadingBytes});
}

// Each warp's share of a wgmma is a row of mma. It runs as late as it may, at the wait.
template <bool kAdds, int kN8s, class A>
void wgmma(emulator::Operand type, SumFragment (&d)[kN8s], A a, u64 b, bool transposes) {
  using emulator::Descriptor;
  for (int n8 = 0; n8 < kN8s && !kAdds; ++n8) d[n8] = {};
  emulator::Wgmma work{type, __builtin_bit_cast(Descriptor, b), transposes, d->value, kN8s};
  if constexpr (kSame<A, u64>) work.shared_a = __builtin_bit_cast(Descriptor, a);
  else __builtin_memcpy(work.a, &a, sizeof(a));
  emulator::start_wgmma(work);
}
template <bool kAdds, int kN8s, class A>
void wgmma_f16(SumFragment (&d)[kN8s], A a, u64 b) {
  wgmma<kAdds>(emulator::kF16, d, a, b, false);
}
template <bool kAdds, int kN8s>
void wgmma_bf16(SumFragment (&d)[kN8s], WeightFragment a, u64 b) {
  wgmma<kAdds>(emulator::kBF16, d, a, b, false);
}
template <bool kAdds, int kN8s>
void wgmma_bf16_transposed(SumFragment (&d)[kN8s], WeightFragment a, u64 b) {
  wgmma<kAdds>(emulator::kBF16, d, a, b, true);
}
inline void wgmma_fence() {}
using emulator::wgmma_commit;
template <int kRunning>
void wgmma_wait() {
  emulator::wgmma_wait(kRunning);
}
template <class Fragment>
void pin(Fragment&) {}
template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}

using emulator::sync_warps, emulator::signal_warps;
inline void sync_roles() { emulator::sync_block(); }
inline void init_barrier(Shared at, int arrivals) { emulator::init_barrier(pointer(at), arrivals); }
inline void arrive(Shared at) { emulator::arrive(pointer(at), 0); }
inline void arrive_expecting(Shared at, int bytes) { emulator::arrive(pointer(at), bytes); }
inline void arrive_after_copies(Shared at) { emulator::arrive_after_copies(pointer(at)); }
inline bool phase_is_over_now(Shared at, u32 parity) {
  return emulator::phase_is_over(pointer(at), parity);
}
template <int kNapNanoseconds>
void wait_for_phase(Shared at, u32 parity) {
  emulator::wait_for_phase(pointer(at), parity);
  if (CUQMV_ARCH < 900) emulator::sync_warp();  // For the vote, which needs every lane.
}

inline void prefetch(const u8*) {}
using emulator::wait_for_copies;
inline void copy_async(Shared to, const u8* from, int bytes = 16) {
  emulator::copy_async(pointer(to), from, bytes);
}
inline void copy_async_if(bool wanted, Shared to, const u8* from) {
  if (wanted) copy_async(to, from);
}

inline void tma_load_bulk(Shared to, const u8* from, int bytes, Shared barrier, bool) {
  emulator::tma_load_bulk(pointer(to), from, bytes, pointer(barrier));
}

inline void tma_load_2d(Shared to, const TensorMap& map, int k, int row, Shared barrier) {
  emulator::tma_load_2d(pointer(to), (const emulator::Matrix&)map, k, row, pointer(barrier));
}
inline void prefetch_map(const TensorMap&) {}

using emulator::arrive_in_cluster, emulator::wait_for_cluster;
inline void fence_barrier_init() {}
inline Shared in_block(u32 rank, Shared at) { return rank << 24 | at; }
inline void store_async(Shared to, SumFragment sums, Shared barrier) {
  const auto there = [](Shared at) { return emulator::in_block(at >> 24, pointer(at & 0xffffff)); };
  *(SumFragment*)there(to) = sums;
  emulator::count_bytes(there(barrier), sizeof(sums));
}

inline u32 processor() { return blockIdx.x % 3; }
inline u32 cycles() {
  static u32 now;
  return now += 1000;
}
inline void pause() {}

inline void store_if(bool wanted, u8* global, float first, float second) {
  if (wanted) *(Words<8>*)global = {{__float_as_uint(first), __float_as_uint(second)}};
}

inline void store_volatile(u64* global, u64 first, u64 second) {
  global[0] = first, global[1] = second;
}
inline void load_volatile(u64& first, u64& second, const u64* global) {
  first = global[0], second = global[1];
}
inline void fence_async() {}
inline void pdl_launch_dependents() {}
inline void pdl_wait() {}

}  // namespace ptx
