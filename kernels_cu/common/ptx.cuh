// All inline PTX, an instruction per function. tests/emulator/ptx.cuh is the host twin.
#pragma once
// clang-format off
#include "common/types.cuh"

// CUQMV_ARCH selects the branches where cards differ. The host may name another card than the one
// that it compiles for, so that one card can test the code of all.
#ifndef CUQMV_ARCH
#define CUQMV_ARCH __CUDA_ARCH__
#endif

namespace ptx {

DEVICE Shared shared_start() {
  extern __shared__ __align__(1024) u8 shared[];
  return __cvta_generic_to_shared(shared);
}

template <class T = u8>
DEVICE T* pointer(Shared address) { return (T*)__cvta_shared_to_generic(address); }

// A whole warp calls this. It returns its argument, in a way that the compiler cannot see through.
// The compiler then keeps the value in a register, instead of recomputing it in every iteration of
// a loop.
DEVICE u32 keep(u32 value) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, -1;" : "+r"(value));
  return value;
}

// A whole warp calls this. It does the same for an address.
DEVICE const u8* keep(const u8* address) {
  return (const u8*)((u64)keep(u32((u64)address >> 32)) << 32 | keep(u32((u64)address)));
}

// A whole warp calls this. It does the same for a value that all lanes share, which may then live
// in a uniform register.
DEVICE u32 keep_uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

// A whole warp calls this. It gives a shared address for a loop to keep. From sm_90 on, the start
// of shared memory comes from a slow special register. Before, it is a constant, which takes no
// register unless it is hidden.
DEVICE Shared keep_shared(u32 offset) {
  return __CUDA_ARCH__ >= 900 ? keep_uniform(shared_start() + offset) : shared_start() + offset;
}

// Emits a branch that is never taken, given a `zero` that the compiler cannot see through. The
// compiler moves no load across it, and would otherwise hoist so many that it spills.
DEVICE void hold_loads(u32 zero) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;"
               " again: @p nanosleep.u32 0; @p bra.uni again; }"
               ::"r"(zero) : "memory");
}

// This store is predicated, since a branch would keep later stores from starting before it.
DEVICE void store_if(bool wanted, Shared to, u16 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.u16 [%1], %2; }"
               ::"r"(u32(wanted)), "r"(to), "h"(value) : "memory");
}

DEVICE void store_if(bool wanted, u8* global, u32 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }"
               ::"r"(u32(wanted)), "l"(global), "r"(value) : "memory");
}

DEVICE void store_if(bool wanted, u8* global, float first, float second) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }"
               ::"r"(u32(wanted)), "l"(global), "f"(first), "f"(second) : "memory");
}

// Two neighbouring words in one access that no SM's cache serves. Each word moves as a whole.
DEVICE void store_volatile(u64* global, u64 first, u64 second) {
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(global), "l"(first), "l"(second) : "memory");
}
DEVICE void load_volatile(u64& first, u64& second, const u64* global) {
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(global) : "memory");
}

// ---- Bits

// lop3 computes any bitwise function of three words, given its result for 0xf0, 0xcc and 0xaa. Left
// to itself, the compiler spends two instructions when two of the words are constants.
template <int kTable>
DEVICE u32 logic(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(a) : "r"(b), "r"(c), "n"(kTable));
  return a;
}

// Byte i of the result is byte `selector >> 4 * i & 7` of {low, high}. Where bit 3 of that nibble is
// set, it is that byte's sign, eight times. Unlike __byte_perm, it spends nothing on masking.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Copies one half of a word into both halves. An instruction on 16-bit pairs does this for free.
template <int kHalf>
DEVICE u32 twice(u32 pair) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[kHalf]));
  return pair;
}

// A whole warp calls this. Each lane gets the value of lane `quad` of its own quad.
DEVICE u32 from_quad(u32 value, int quad) { return __shfl_sync(~0u, value, quad, 4); }

// A whole warp calls this, on sm_90. It is true in one lane, always the same one. The compiler
// knows that this lane is alone, and so puts no loop over the lanes around a TMA instruction.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// ---- Arithmetic. CuPy compiles with -ftz=true; spelled out like this, subnormals survive.

DEVICE float add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float mul(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float fma(float a, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}

// The result is clamped to [0, 1], and a NaN becomes 0.
DEVICE float fma_saturating(float a, float b, float c) {
  asm("fma.rn.sat.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}

DEVICE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

DEVICE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

DEVICE float widen_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u32 round_f16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 round_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// ---- Tensor cores

#define CUQMV_MMA(name, shape, type)                                                            \
  DEVICE SumFragment name(WeightFragment a, TokenFragment b, SumFragment c) {                   \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32"                          \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
        : "+f"(c.value[0]), "+f"(c.value[1]), "+f"(c.value[2]), "+f"(c.value[3])                \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]),       \
          "r"(b.word[1]));                                                                      \
    return c;                                                                                   \
  }
// A whole warp calls this. It gives A * B + C. In tf32 a word is one float, in place of two
// neighbouring k.
CUQMV_MMA(mma_f16, "m16n8k16", "f16")
CUQMV_MMA(mma_bf16, "m16n8k16", "bf16")
CUQMV_MMA(mma_tf32, "m16n8k8", "tf32")

// A whole warp calls this. It loads the fragments of two consecutive steps. Each lane's `row`
// points at k = 8 * (lane / 8) of token lane % 8.
DEVICE void load_matrices(TokenFragment& first, TokenFragment& second, Shared row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first.word[0]), "=r"(first.word[1]), "=r"(second.word[0]),
                 "=r"(second.word[1])
               : "r"(row));
}

// A whole warp calls this. Word i is of matrix i, whose 8 rows of 16 bytes are given by lanes 8 * i
// on. Lane 4 * pair + quad gets word `quad` of row `pair`, of the matrix or else of its transpose.
#define CUQMV_LOAD_FOUR(name, option)                                                           \
  DEVICE WeightFragment name(Shared row) {                                                      \
    WeightFragment to;                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                 : "=r"(to.word[0]), "=r"(to.word[1]), "=r"(to.word[2]), "=r"(to.word[3])       \
                 : "r"(row) : "memory");                                                        \
    return to;                                                                                  \
  }
CUQMV_LOAD_FOUR(load_four, "")
CUQMV_LOAD_FOUR(load_four_transposed, ".trans")

// ---- Tensor cores, for a warpgroup: four warps, from a multiple of four on. sm_90a.

// Describes an operand: rows of 128 bytes in the 128-byte swizzle, from an address aligned to 1024.
// The product starts `bytes` further on. Groups of 8 rows lie kGroupBytes apart. Only a transposed
// operand reads past the end of a row, which goes on kLeadingBytes later.
template <int kGroupBytes = 1024, int kLeadingBytes = 16>
DEVICE u64 describe(Shared rows, int bytes) {
  // The descriptor's fields count 16 bytes.
  constexpr u32 kAddressMask = 0x3ffff, kLeadingOffset = kLeadingBytes / 16 << 16;
  constexpr u64 kEightRows = u64(kGroupBytes / 16) << 32, kSwizzle128 = 1ull << 62;
  // gridDim.z is 1. It hides that the high word is a constant, which the compiler would otherwise
  // set anew for every wgmma.
  const u32 high = u32((kSwizzle128 | kEightRows) >> 32) * gridDim.z;
  return (u64)high << 32 | ((rows & kAddressMask) / 16 + (kLeadingOffset + bytes / 16));
}

#define CUQMV_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define CUQMV_LIST_32 CUQMV_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define CUQMV_LIST_48 CUQMV_LIST_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define CUQMV_LIST_64 CUQMV_LIST_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define CUQMV_LIST_80 CUQMV_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define CUQMV_LIST_96 CUQMV_LIST_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define CUQMV_LIST_112 CUQMV_LIST_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define CUQMV_LIST_128 CUQMV_LIST_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define CUQMV_LIST_144 CUQMV_LIST_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define CUQMV_LIST_160 CUQMV_LIST_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define CUQMV_LIST_192 CUQMV_LIST_160 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define CUQMV_LIST_224 CUQMV_LIST_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define CUQMV_LIST_256 CUQMV_LIST_224 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define CUQMV_N8(i) \
  "+f"(d[i].value[0]), "+f"(d[i].value[1]), "+f"(d[i].value[2]), "+f"(d[i].value[3])
#define CUQMV_TWO(i) CUQMV_N8(i), CUQMV_N8(i + 1)
#define CUQMV_SUMS_16 CUQMV_TWO(0)
#define CUQMV_SUMS_32 CUQMV_SUMS_16, CUQMV_TWO(2)
#define CUQMV_SUMS_48 CUQMV_SUMS_32, CUQMV_TWO(4)
#define CUQMV_SUMS_64 CUQMV_SUMS_48, CUQMV_TWO(6)
#define CUQMV_SUMS_80 CUQMV_SUMS_64, CUQMV_TWO(8)
#define CUQMV_SUMS_96 CUQMV_SUMS_80, CUQMV_TWO(10)
#define CUQMV_SUMS_112 CUQMV_SUMS_96, CUQMV_TWO(12)
#define CUQMV_SUMS_128 CUQMV_SUMS_112, CUQMV_TWO(14)
#define CUQMV_SUMS_144 CUQMV_SUMS_128, CUQMV_TWO(16)
#define CUQMV_SUMS_160 CUQMV_SUMS_144, CUQMV_TWO(18)
#define CUQMV_SUMS_192 CUQMV_SUMS_160, CUQMV_TWO(20), CUQMV_TWO(22)
#define CUQMV_SUMS_224 CUQMV_SUMS_192, CUQMV_TWO(24), CUQMV_TWO(26)
#define CUQMV_SUMS_256 CUQMV_SUMS_224, CUQMV_TWO(28), CUQMV_TWO(30)
#define CUQMV_WGMMA_OF(name, type, n, operands)                                                 \
  template <bool kAdds>                                                                         \
  DEVICE void wgmma_##name(SumFragment (&d)[n / 8], WeightFragment a, u64 b) {                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #type "." #type              \
                 " {" CUQMV_LIST_##n "}, " operands ";"                                         \
                 : CUQMV_SUMS_##n                                                               \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]),              \
                   "l"(b), "n"(int(kAdds)));                                                    \
  }
#define CUQMV_WGMMA(n, operands)                                                                \
  CUQMV_WGMMA_OF(f16, f16, n, operands ", 1, 1, 0")                                             \
  CUQMV_WGMMA_OF(bf16, bf16, n, operands ", 1, 1, 0")                                           \
  CUQMV_WGMMA_OF(bf16_transposed, bf16, n, operands ", 1, 1, 1")

// A whole warpgroup calls these. wgmma_f16 and wgmma_bf16 start D += A * B, for n rows of B in
// shared memory. Without kAdds, D = A * B. A transposed B has a row of n values for each k.
CUQMV_WGMMA(16, "{%8, %9, %10, %11}, %12, %13")
CUQMV_WGMMA(32, "{%16, %17, %18, %19}, %20, %21")
CUQMV_WGMMA(48, "{%24, %25, %26, %27}, %28, %29")
CUQMV_WGMMA(64, "{%32, %33, %34, %35}, %36, %37")
CUQMV_WGMMA(80, "{%40, %41, %42, %43}, %44, %45")
CUQMV_WGMMA(96, "{%48, %49, %50, %51}, %52, %53")
CUQMV_WGMMA(112, "{%56, %57, %58, %59}, %60, %61")
CUQMV_WGMMA(128, "{%64, %65, %66, %67}, %68, %69")
CUQMV_WGMMA(144, "{%72, %73, %74, %75}, %76, %77")
CUQMV_WGMMA(160, "{%80, %81, %82, %83}, %84, %85")
CUQMV_WGMMA(192, "{%96, %97, %98, %99}, %100, %101")
CUQMV_WGMMA(224, "{%112, %113, %114, %115}, %116, %117")
CUQMV_WGMMA(256, "{%128, %129, %130, %131}, %132, %133")

#define CUQMV_WGMMA_OF_SHARED(n, operands)                                                      \
  template <bool kAdds>                                                                         \
  DEVICE void wgmma_f16(SumFragment (&d)[n / 8], u64 a, u64 b) {                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16"                       \
                 " {" CUQMV_LIST_##n "}, " operands ", 1, 1, 0, 0;"                             \
                 : CUQMV_SUMS_##n : "l"(a), "l"(b), "n"(int(kAdds)));                           \
  }

// In these, the 64 rows of A are in shared memory too.
CUQMV_WGMMA_OF_SHARED(32, "%16, %17, %18")
CUQMV_WGMMA_OF_SHARED(80, "%40, %41, %42")
CUQMV_WGMMA_OF_SHARED(128, "%64, %65, %66")

// A whole warpgroup calls these. A batch is a fence, some wgmmas and a commit. wgmma_wait waits for
// all but the last kRunning batches.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kRunning>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
}

// pin() emits no instruction. It keeps the compiler from moving work on these registers past a
// fence or a wait.
DEVICE void pin(WeightFragment& a) {
  asm volatile("" : "+r"(a.word[0]), "+r"(a.word[1]), "+r"(a.word[2]), "+r"(a.word[3]));
}
DEVICE void pin(SumFragment& d) {
  asm volatile("" : "+f"(d.value[0]), "+f"(d.value[1]), "+f"(d.value[2]), "+f"(d.value[3]));
}

// A whole warpgroup calls these. They set the number of each thread's registers.
template <int kCount>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// ---- Barriers

// Like __syncthreads, for only this many of the block's warps. `name` is from 1 to 15.
DEVICE void sync_warps(int warps, int name = 1) {
  asm volatile("bar.sync %1, %0;" ::"r"(warps * kLanes), "r"(name) : "memory");
}

// A whole warp calls this. It counts as one of those warps, but does not wait for the others.
DEVICE void signal_warps(int warps, int name) {
  asm volatile("bar.arrive %1, %0;" ::"r"(warps * kLanes), "r"(name) : "memory");
}

// Like __syncthreads, for warps that reach it in different branches.
DEVICE void sync_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

DEVICE void init_barrier(Shared barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
               : "memory");
}

DEVICE void arrive(Shared barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
               ::"r"(barrier) : "memory");
}

// Whether the latest phase of this parity is over. A new barrier says yes to parity 1.
#define CUQMV_PHASE_IS_OVER(name, wait)                                                         \
  DEVICE bool name(Shared barrier, u32 parity) {                                                \
    u32 over;                                                                                   \
    asm volatile("{ .reg .pred p; mbarrier." wait ".parity.shared.b64 p, [%1], %2;"             \
                 " selp.u32 %0, 1, 0, p; }"                                                     \
                 : "=r"(over) : "r"(barrier), "r"(parity) : "memory");                          \
    return over;                                                                                \
  }
CUQMV_PHASE_IS_OVER(phase_is_over_now, "test_wait")

#if CUQMV_ARCH >= 900
CUQMV_PHASE_IS_OVER(phase_is_over_soon, "try_wait")  // It sleeps a while before it says no.
template <int kNapNanoseconds>
DEVICE void wait_for_phase(Shared barrier, u32 parity) {
  while (!phase_is_over_soon(barrier, parity)) {}
}
#else
// A whole warp calls this. Sleeping between polls leaves the SM to the working warps, but the end
// of the phase does not cut a sleep short. The vote and bra.uni show the compiler that the lanes
// stay together. Written in C++, the loop costs registers, and a second copy of much of the code
// for a warp that has diverged.
template <int kNapNanoseconds>
DEVICE void wait_for_phase(Shared barrier, u32 parity) {
  asm volatile("{ .reg .pred p;"
               " again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1;"
               " vote.sync.all.pred p, p, -1; @p bra.uni over;"
               " nanosleep.u32 %2; bra.uni again;"
               " over: }"
               ::"r"(barrier), "r"(parity), "n"(kNapNanoseconds) : "memory");
}
#endif

// ---- Copies from global to shared memory

// Prefetches a cache line into L2.
DEVICE void prefetch(const u8* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Copies 16 bytes, between addresses that are aligned to 16.
DEVICE void copy_async(Shared to, const u8* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// This copy is predicated, since the compiler would move all the address arithmetic into a branch.
DEVICE void copy_async_if(bool wanted, Shared to, const u8* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16; }"
               ::"r"(u32(wanted)), "r"(to), "l"(from) : "memory");
}

// Reads only `bytes`, and writes zeros for the rest. It takes several more instructions.
DEVICE void copy_async(Shared to, const u8* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Arrives once all of this thread's copy_async calls have landed.
DEVICE void arrive_after_copies(Shared barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier)
               : "memory");
}

// sm_90. Arrives, and keeps the phase open until bulk copies have brought `bytes`.
DEVICE void arrive_expecting(Shared barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

// The first form needs CUDA 12.8. On sm_120 the second is a call into the driver.
#if CUQMV_ARCH >= 1000
#define CUQMV_TO_OWN_BLOCK ".shared::cta.global.mbarrier::complete_tx::bytes"
#else
#define CUQMV_TO_OWN_BLOCK ".shared::cluster.global.mbarrier::complete_tx::bytes"
#endif

// sm_90. Copies contiguous bytes by TMA. Data that is read only once is marked to leave L2 first.
DEVICE void tma_load_bulk(Shared to, const u8* from, int bytes, Shared barrier, bool once) {
  constexpr u64 kEvictFirst = 0x12F0000000000000, kEvictNormal = 0x1000000000000000;
  asm volatile("cp.async.bulk" CUQMV_TO_OWN_BLOCK ".L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier),
                 "l"(once ? kEvictFirst : kEvictNormal) : "memory");
}

// sm_90. Copies the map's box by TMA, from element `k` of `row` on. Outside the matrix it writes
// zeros.
DEVICE void tma_load_2d(Shared to, const TensorMap& map, int k, int row, Shared barrier) {
  asm volatile("cp.async.bulk.tensor.2d" CUQMV_TO_OWN_BLOCK " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(to), "l"(&map), "r"(k), "r"(row), "r"(barrier) : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// sm_90. Orders this thread's view of shared memory before TMA's and wgmma's.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Clusters

// sm_90. Every thread of the cluster arrives, and later waits for the others. Arriving orders no
// memory, which would take a fence across the whole GPU.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// sm_90. Lets a following arrive_in_cluster publish the barriers that this thread has set up.
DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// sm_90. Gives the same address in another block of the cluster.
DEVICE Shared in_block(u32 rank, Shared at) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(rank));
  return at;
}

// sm_90. Stores into another block, and counts the bytes at that block's barrier.
DEVICE void store_async(Shared to, SumFragment d, Shared barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
               " [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(to), "f"(d.value[0]), "f"(d.value[1]), "f"(d.value[2]), "f"(d.value[3]),
                 "r"(barrier) : "memory");
}

// ---- Programmatic dependent launch (PDL), and waiting

DEVICE u32 processor() {
  u32 index;
  asm("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

DEVICE u32 cycles() { return clock(); }
DEVICE void pause() { asm volatile("nanosleep.u32 100;"); }

// sm_90. The next kernel may start once every block has called this. One thread's call counts for
// its block.
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// sm_90. Waits until the previous kernel has ended and its writes can be seen. The compiler moves
// ld.global.nc across this, so nothing here is `const __restrict__`.
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace ptx
