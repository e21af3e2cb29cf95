// Under PDL, consecutive kernels take turns at reading global memory. This needs sm_90.
//
// A block starts long before the kernel ahead of it ends. If it filled its pipeline at once, it
// would slow that kernel down, and then leave the memory idle between the two. So it waits until
// the block ahead of it on the same SM has issued the copies of its last tiles.
//
// Turns only affect speed. Nobody depends on getting one: see wait().
#pragma once
#include "pipeline/pipeline.cuh"

// Each SM has one turnstile, a ticket counter that all launches on the GPU share. The counts wrap
// around.
struct alignas(128) Turnstile {
  u32 entered, left;
};

constexpr int kTurnstiles = 256;

// The time that the GPU takes to place the next kernel's blocks: usually, and with a busy memory.
constexpr u32 kPlacingCycles = 1500, kSlowPlacingCycles = 4000;

// One thread of a block holds its turn. If `all` is null, a Turn does nothing.
class Turn {
 public:
  DEVICE explicit Turn(Turnstile* all)
      : turnstile(all ? all + ptx::processor() % kTurnstiles : nullptr),
        number(all ? atomicAdd(&turnstile->entered, 1u) : 0) {}

  // Gives up once `has_begun()` shows that the previous kernel has ended: a block that is still
  // ahead must then belong to another stream.
  template <class HasBegun>
  DEVICE void wait(HasBegun has_begun) const {
    while (!is_due() && !has_begun()) ptx::pause();
  }

  // Waits with a timeout. It is for a block whose consumers cannot start before its turn, and so
  // cannot show that the previous kernel has ended.
  DEVICE void wait_briefly() const {
    constexpr u32 kMostCycles = 6000;  // This is about the time of a layer's smallest product.
    for (const u32 start = ptx::cycles(); !is_due() && ptx::cycles() - start < kMostCycles;)
      ptx::pause();
  }

  DEVICE void pass() const {
    if (turnstile) atomicAdd(&turnstile->left, 1u);
  }

 private:
  DEVICE bool is_due() const {
    return !turnstile || int(*(volatile u32*)&turnstile->left - number) >= 0;
  }

  Turnstile* turnstile;
  u32 number;
};

// A block with no work calls this, to keep its SM occupied until the next kernel's blocks are
// placed. An empty SM would get two of those, which halves that kernel's speed and leaves another
// SM empty.
template <class Card>
DEVICE void hold_room(u32 cycles = kPlacingCycles) {
  Card::pdl_wait();
  for (const u32 start = ptx::cycles(); ptx::cycles() - start < cycles;) ptx::pause();
}
