// Stand-ins for other libraries' kernels, on bfloat16. `signal` says when each lets the next start.

enum Signal { kAtExit, kAtOnce, kAfterWait };

struct alignas(16) Piece {
  unsigned pairs[4];

  // Volatile, so that it stays on its side of the wait.
  __device__ void read(const Piece* from) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "l"(from)
                 : "memory");
  }
  __device__ float operator[](int i) const {
    return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  }
};

__device__ unsigned round_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ void signal_if(bool now) {
#if __CUDA_ARCH__ >= 900
  if (now) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ void await_previous(int signal) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  signal_if(signal == kAfterWait);
}

// Every thread gets the result. A kernel may call each instantiation once.
template <int kWarps, class Combine>
__device__ float over_block(float value, Combine combine) {
  __shared__ float of_warps[kWarps];
  for (int distance = 1; distance < 32; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warps[warp]);
  return value;
}

// An RMS norm with no gain. A block of 512 threads takes a row of at most 2048 pieces.
extern "C" __global__ void __launch_bounds__(512)
    rms_norm(const Piece* x, Piece* y, int pieces, int signal) {
  signal_if(signal == kAtOnce);
  await_previous(signal);
  Piece own[4] = {};
  float squares = 0;
  for (int i = 0; i < 4; ++i)
    if (512 * i + threadIdx.x < pieces)
      own[i].read(x + blockIdx.x * pieces + 512 * i + threadIdx.x);
  for (int i = 0; i < 32; ++i) squares += own[i / 8][i % 8] * own[i / 8][i % 8];
  squares = over_block<16>(squares, [](float a, float b) { return a + b; });
  const float factor = rsqrtf(squares / (8 * pieces) + 1e-5f);
  for (int i = 0; i < 4; ++i) {
    if (512 * i + threadIdx.x >= pieces) return;
    for (int j = 0; j < 4; ++j)
      own[i].pairs[j] = round_pair(factor * own[i][2 * j], factor * own[i][2 * j + 1]);
    y[blockIdx.x * pieces + 512 * i + threadIdx.x] = own[i];
  }
}

// One query over 256 cached positions, with heads of 128 in groups of 4. A block of 256 threads
// takes a head. Keys are [group][piece][position], and values [group][position][piece].
extern "C" __global__ void __launch_bounds__(256, 2)
    attention(const Piece* q, const Piece* keys, const Piece* values, unsigned* y, int signal) {
  __shared__ Piece query[16];
  __shared__ float weights[256], sums[16][128];
  signal_if(signal == kAtOnce);
  const int head = blockIdx.x, thread = threadIdx.x, first = head / 4 * 16 * 256 + thread;
  Piece cached[16];
  for (int i = 0; i < 16; ++i) {
    cached[i].read(keys + first + 256 * i);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(values + first + 256 * i));
  }
  await_previous(signal);
  if (thread < 16) query[thread].read(q + 16 * head + thread);
  __syncthreads();

  float scores[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 8; ++j) scores[j % 4] += cached[i][j] * query[i][j];
    cached[i].read(values + first + 256 * i);
  }
  const float score = (scores[0] + scores[1] + scores[2] + scores[3]) * rsqrtf(128);
  const float peak = over_block<8>(score, [](float a, float b) { return fmaxf(a, b); });
  weights[thread] = __expf(score - peak);
  const float total = over_block<8>(weights[thread], [](float a, float b) { return a + b; });

#pragma unroll
  for (int j = 0; j < 8; ++j) {
    float sum = 0;
    for (int i = 0; i < 16; ++i) sum += weights[16 * i + thread / 16] * cached[i][j];
    sums[thread / 16][thread % 16 * 8 + j] = sum;
  }
  __syncthreads();
  if (thread >= 64) return;
  float low = 0, high = 0;
  for (int i = 0; i < 16; ++i) low += sums[i][2 * thread], high += sums[i][2 * thread + 1];
  y[64 * head + thread] = round_pair(low / total, high / total);
}
