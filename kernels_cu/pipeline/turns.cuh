// Under PDL, consecutive kernels take turns at the memory. sm_90.
//
// A block starts long before the kernel ahead of it ends. If it filled its pipeline at once, it
// would slow that kernel down, and then leave the memory idle between the two. So it waits until
// the block ahead of it on the same SM has asked for its last tiles.
//
// Turns only affect speed. Nobody depends on getting one: see wait().
#pragma once
#include "pipeline/pipeline.cuh"

// One for each SM, shared by all launches on a GPU. The counts wrap around.
struct alignas(128) Turnstile {
  u32 entered, left;
};

constexpr int kTurnstiles = 256;

// One thread. Without turnstiles it does nothing.
class Turn {
 public:
  DEVICE explicit Turn(Turnstile* all)
      : turnstile(all ? all + ptx::processor() % kTurnstiles : nullptr),
        number(all ? atomicAdd(&turnstile->entered, 1u) : 0) {}

  // Gives up once `has_begun()` shows that the previous kernel has ended: the block ahead is then
  // no predecessor, but belongs to another stream.
  template <class HasBegun>
  DEVICE void wait(HasBegun has_begun) const {
    while (!is_due() && !has_begun()) ptx::pause();
  }

  // For a block whose consumers cannot start without it, so that only the clock can end the wait.
  DEVICE void wait_briefly() const {
    constexpr u32 kMostCycles = 6000;  // About as long as a layer's smallest product.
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

// For a block with no work. An SM that stands empty gets two blocks of a later kernel, which halves
// that kernel's speed and leaves another SM empty. So the block stays until the next is placed.
template <class Card>
DEVICE void hold_room() {
  Card::pdl_wait();  // The next kernel's block can come only once the previous one's has gone.
  constexpr u32 kPlacingCycles = 1500;  // What the GPU takes to place the next kernel's blocks.
  for (const u32 start = ptx::cycles(); ptx::cycles() - start < kPlacingCycles;) ptx::pause();
}
