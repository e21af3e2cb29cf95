// A kernel that only takes time, for asking the driver how it treats kernels.
#pragma once
#include "common/ptx.cuh"

struct SpinArguments {
  u32 cycles;
};

__global__ void spin(const SpinArguments a) {
  for (const u32 start = ptx::cycles(); ptx::cycles() - start < a.cycles;) ptx::pause();
}
