// Runs a kernel's threads as fibers, one cluster of blocks at a time.
//
// It is unkind on purpose. Shared memory starts as NaN. An asynchronous copy spoils its target at
// once, and lands only when somebody waits for it. Warps take their turns at random.
#undef _FORTIFY_SOURCE  // It forbids jumping between stacks.
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <utility>
#include <vector>

namespace emulator {

Thread* running;

namespace {

using Byte = unsigned char;
constexpr int kStackBytes = 1 << 17, kGuardBytes = 1 << 14;

struct Copy {
  Byte* to;
  const Byte* from;
  int bytes, zeros;
};

struct Barrier;

// One phase of a barrier.
struct Phase {
  Barrier* barrier;
  unsigned number;
};

struct Wgmma {
  Operand type;
  unsigned a[4];
  const Byte* b;
  float* d;
  int n8s, batch;
};

struct Fiber : Thread {
  jmp_buf state;
  bool started, done;
  int index, cluster_arrivals;
  std::vector<Copy> copies;
  Phase last_late_arrival;
  std::deque<Wgmma> wgmmas;
  int batches;
  uint64_t b_history;  // A hash of every B that it has given wgmma.
};

struct Meeting {
  int present = 0, number = 0;
};

struct Warp {
  Meeting meeting;
  uint64_t given[32][6], taken[32][4];
  float sums[32][4];
};

struct Barrier {
  int arrivals, missing, bytes_missing = 0, late_arrivals = 0, late_bytes = 0;
  unsigned phase = 0;
  Phase earlier = {};  // A thread's copies are reported in order, so this one lands first.
  std::vector<Copy> copies;
};

struct {
  void (*body)(const void*);
  const void* arguments;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::map<void*, Barrier> barriers;
  std::vector<Meeting> blocks, parts_of_blocks;
  Grid grid;
  int arrivals;
  bool progressed;
} cluster;

jmp_buf scheduler;
const char* failure;
std::minstd_rand dice;

Fiber& fiber() { return *static_cast<Fiber*>(running); }
Warp& warp() { return cluster.warps[fiber().index / 32]; }
int lane() { return running->thread.x % 32; }

void yield() {
  if (!_setjmp(fiber().state)) _longjmp(scheduler, 1);
}

void require(bool condition, const char* message) {
  if (condition) return;
  failure = message;
  yield();
}

void require_shared(const void* at, int bytes, int alignment) {
  const auto offset = (const Byte*)at - running->shared;
  require(offset >= 0 && offset + bytes <= cluster.grid.shared_bytes,
          "access outside shared memory");
  require(offset % alignment == 0, "misaligned shared address");
}

// The last thread to come runs `finish` for all.
template <class Finish>
void meet(Meeting& meeting, int size, Finish finish) {
  cluster.progressed = true;
  const int number = meeting.number;
  if (++meeting.present == size) {
    finish();
    meeting.present = 0;
    ++meeting.number;
  }
  while (meeting.number == number) yield();
}

Barrier& find_barrier(void* address) {
  const auto found = cluster.barriers.find(address);
  require(found != cluster.barriers.end(), "use of a barrier that was not initialized");
  return found->second;
}

void settle(Barrier& barrier) {
  cluster.progressed = true;
  require(barrier.missing >= 0, "too many arrivals at a barrier");
  if (barrier.missing || barrier.bytes_missing) return;
  barrier.missing = barrier.arrivals;
  ++barrier.phase;
}

Copy begin_copy(Byte* to, const Byte* from, int bytes, int zeros) {
  require_shared(to, bytes + zeros, 16);
  require((uintptr_t)from % 16 == 0 && (bytes + zeros) % 16 == 0, "misaligned copy");
  memset(to, 0xff, bytes + zeros);
  return {to, from, bytes, zeros};
}

void land_copies(Barrier& barrier) {
  if (!barrier.late_arrivals && !barrier.late_bytes) return;
  const Phase earlier = std::exchange(barrier.earlier, {});
  if (earlier.barrier && earlier.barrier->phase == earlier.number) land_copies(*earlier.barrier);
  for (const Copy& copy : barrier.copies) {
    memcpy(copy.to, copy.from, copy.bytes);
    memset(copy.to + copy.bytes, 0, copy.zeros);
  }
  barrier.copies.clear();
  barrier.missing -= std::exchange(barrier.late_arrivals, 0);
  barrier.bytes_missing -= std::exchange(barrier.late_bytes, 0);
  settle(barrier);
}

void start_fiber() {
  cluster.body(cluster.arguments);
  fiber().done = cluster.progressed = true;
  yield();
}

void resume(Fiber& next) {
  static std::vector<std::unique_ptr<char[]>> stacks(8192);
  running = &next;
  if (_setjmp(scheduler)) return;
  if (next.started) _longjmp(next.state, 1);
  next.started = true;
  auto& stack = stacks[next.index];
  if (!stack) stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack.get(), 0, kStackBytes};
  makecontext(&context, start_fiber, 0);
  setcontext(&context);
}

// Returns whether any thread of the warp is still running.
bool run_warp(int index) {
  bool alive = false;
  for (int i = 32 * index; i < 32 * index + 32 && !failure; ++i)
    if (!cluster.fibers[i].done) resume(cluster.fibers[i]), alive = true;
  return alive;
}

void run_cluster() {
  const int warps = cluster.warps.size();
  for (bool alive = true; alive && !failure;) {
    // One warp gets far ahead of the others, if nothing stops it.
    const int lucky = dice() % warps;
    for (int turns = dice() % 400; turns > 0; --turns) {
      cluster.progressed = false;
      if (!run_warp(lucky) || !cluster.progressed) break;
    }
    alive = cluster.progressed = false;
    for (int i = 0; i < warps; ++i) alive |= run_warp(i);
    if (alive && !cluster.progressed && !failure) failure = "deadlock";
  }
  for (const Fiber& each : cluster.fibers)
    if (each.b_history != cluster.fibers[each.index - each.thread.x % 128].b_history && !failure)
      failure = "the warps of a warpgroup gave wgmma different B";
  for (const auto& [address, barrier] : cluster.barriers)
    if (!barrier.copies.empty() && !failure) failure = "the block ended with copies in flight";
    else if (*(uint64_t*)address != ~0ull && !failure) failure = "a barrier was overwritten";
}

}  // namespace

void launch(void (*body)(const void*), const void* arguments, const Grid& grid) {
  const unsigned stride = (grid.shared_bytes + kGuardBytes) / 1024 * 1024;
  const unsigned threads = grid.cluster * grid.threads;
  std::vector<Byte> memory(grid.cluster * stride + 1024);
  Byte* shared = memory.data() + -(uintptr_t)memory.data() % 1024;
  for (unsigned first = 0; first < grid.blocks && !failure; first += grid.cluster) {
    memset(shared, 0xff, grid.cluster * stride);
    cluster = {body,
               arguments,
               std::vector<Fiber>(threads),
               std::vector<Warp>(threads / 32),
               {},
               std::vector<Meeting>(grid.cluster),
               std::vector<Meeting>(grid.cluster),
               grid};
    for (unsigned i = 0; i < threads; ++i) {
      const unsigned rank = i / grid.threads;
      cluster.fibers[i].index = i;
      static_cast<Thread&>(cluster.fibers[i]) = {{i % grid.threads},
                                                 {first + rank},
                                                 {grid.threads},
                                                 {grid.blocks},
                                                 shared + rank * stride};
    }
    run_cluster();
    for (unsigned rank = 0; rank < grid.cluster; ++rank)
      for (unsigned i = grid.shared_bytes; i < stride; ++i)
        if (shared[rank * stride + i] != 0xff) failure = "write past the end of shared memory";
  }
}

extern "C" const char* take_failure() { return std::exchange(failure, nullptr); }
extern "C" void seed(unsigned value) { dice.seed(value); }

void arrive_in_cluster() {
  ++cluster.arrivals, ++fiber().cluster_arrivals;
  cluster.progressed = true;
}

void wait_for_cluster() {
  while (cluster.arrivals < fiber().cluster_arrivals * cluster.fibers.size()) yield();
  cluster.progressed = true;
}

Byte* in_block(unsigned rank, Byte* at) {
  require_shared(at, 4, 4);
  require(rank < cluster.grid.cluster, "access to a block outside the cluster");
  const Fiber& other = cluster.fibers[rank * cluster.grid.threads];
  require(other.started && !other.done, "access to a block that is not running");
  return other.shared + (at - running->shared);
}

void sync_block() {
  meet(cluster.blocks[fiber().index / cluster.grid.threads], cluster.grid.threads, [] {});
}
void sync_warps(int warps) {
  meet(cluster.parts_of_blocks[fiber().index / cluster.grid.threads], 32 * warps, [] {});
}
void sync_warp() {
  meet(warp().meeting, 32, [] {});
}

unsigned long long shuffle(unsigned long long value, int source) {
  Warp& w = warp();
  w.given[lane()][0] = value, w.given[lane()][1] = source;
  meet(w.meeting, 32, [&] {
    for (int i = 0; i < 32; ++i) w.taken[i][0] = w.given[w.given[i][1] % 32][0];
  });
  return w.taken[lane()][0];
}

void mma(Operand type, const unsigned* a, const unsigned* b, float* c) {
  Warp& w = warp();
  for (int i = 0; i < 6; ++i) w.given[lane()][i] = i < 4 ? a[i] : b[i - 4];
  memcpy(w.sums[lane()], c, 16);
  meet(w.meeting, 32, [&] {
    double left[16][16], right[8][16];
    for (int l = 0; l < 32; ++l)
      for (int half = 0; half < 2; ++half) {
        const auto value = [&](int i) {
          const unsigned word = w.given[l][i];
          if (type == kTF32) return half ? 0 : __builtin_bit_cast(float, word & 0xffffe000);
          return widen(type == kBF16, word >> 16 * half & 0xffff);
        };
        const int k = l % 4 * 2 + half;
        for (int i = 0; i < 4; ++i) left[l / 4 + i % 2 * 8][k + i / 2 * 8] = value(i);
        for (int i = 0; i < 2; ++i) right[l / 4][k + i * 8] = value(4 + i);
      }
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < 4; ++i) {
        double sum = w.sums[l][i];
        for (int k = 0; k < 16; ++k)
          sum += left[l / 4 + i / 2 * 8][k] * right[l % 4 * 2 + i % 2][k];
        w.sums[l][i] = sum;
      }
  });
  memcpy(c, w.sums[lane()], 16);
}

void start_wgmma(Operand type, const unsigned* a, const Byte* b, float* d, int n8s) {
  require_shared(b - (uintptr_t)b % 128, 1024 * n8s, 1024);
  fiber().b_history = fiber().b_history * 31 + (uintptr_t)b;
  fiber().wgmmas.push_back({type, {a[0], a[1], a[2], a[3]}, b, d, n8s, fiber().batches});
}

void wgmma_commit() { ++fiber().batches; }

void wgmma_wait(int running) {
  auto& waiting = fiber().wgmmas;
  for (; !waiting.empty() && waiting[0].batch < fiber().batches - running; waiting.pop_front()) {
    const Wgmma& next = waiting[0];
    for (int n8 = 0; n8 < next.n8s; ++n8) {
      unsigned b[2];
      for (int i = 0; i < 2; ++i) {
        const auto at = (uintptr_t)next.b + (8 * n8 + lane() / 4) * 128 + 16 * i + lane() % 4 * 4;
        b[i] = *(const unsigned*)(at ^ at / 128 % 8 * 16);
      }
      mma(next.type, next.a, b, next.d + 4 * n8);
    }
  }
}

void load_matrices(unsigned* words, const Byte* row) {
  require_shared(row, 16, 16);
  Warp& w = warp();
  w.given[lane()][0] = (uintptr_t)row;
  meet(w.meeting, 32, [&] {
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < 4; ++i)
        w.taken[l][i] = ((const unsigned*)w.given[8 * i + l / 4][0])[l % 4];
  });
  for (int i = 0; i < 4; ++i) words[i] = w.taken[lane()][i];
}

void init_barrier(void* barrier, int arrivals) {
  require_shared(barrier, 8, 8);
  cluster.barriers[barrier] = {arrivals, arrivals};
}

void arrive(void* address, int expected_bytes) {
  Barrier& barrier = find_barrier(address);
  barrier.bytes_missing += expected_bytes;
  --barrier.missing;
  settle(barrier);
}

void count_bytes(void* address, int bytes) {
  Barrier& barrier = find_barrier(address);
  barrier.bytes_missing -= bytes;
  settle(barrier);
}

bool phase_is_over(void* address, unsigned parity) {
  Barrier& barrier = find_barrier(address);
  if (barrier.phase % 2 == parity) land_copies(barrier);
  if (barrier.phase % 2 != parity) return cluster.progressed = true;
  yield();
  return false;
}

void copy_async(Byte* to, const Byte* from, int bytes) {
  fiber().copies.push_back(begin_copy(to, from, bytes, 16 - bytes));
}

void arrive_after_copies(void* address) {
  Barrier& barrier = find_barrier(address);
  for (const Copy& copy : std::exchange(fiber().copies, {})) barrier.copies.push_back(copy);
  barrier.earlier = std::exchange(fiber().last_late_arrival, {&barrier, barrier.phase});
  ++barrier.late_arrivals;
  cluster.progressed = true;
}

void tma_load_bulk(Byte* to, const Byte* from, int bytes, void* address) {
  Barrier& barrier = find_barrier(address);
  barrier.copies.push_back(begin_copy(to, from, bytes, 0));
  barrier.late_bytes += bytes;
  cluster.progressed = true;
}

void tma_load_2d(Byte* to, const Matrix& matrix, int k, int first_row, void* address) {
  require_shared(to, 128 * matrix.box_rows, 1024);
  Barrier& barrier = find_barrier(address);
  for (int i = 0; i < 8 * matrix.box_rows; ++i) {
    const long long row = first_row + i / 8, at = k + i % 8 * 8;
    const int bytes = row < matrix.rows ? 2 * std::clamp(matrix.length - at, 0ll, 8ll) : 0;
    const Byte* from = matrix.start + row * matrix.stride + 2 * at;
    barrier.copies.push_back(begin_copy(to + 16 * (i ^ i / 8 % 8), from, bytes, 16 - bytes));
  }
  barrier.late_bytes += 128 * matrix.box_rows;
  cluster.progressed = true;
}

float widen(bool bf16, unsigned bits) {
  static const auto halves = [] {
    std::vector<float> table(1 << 16);
    for (int i = 0; i < 1 << 16; ++i) {
      const int exponent = i >> 10 & 31, mantissa = i & 1023;
      const float size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                         : exponent     ? ldexpf(1024 + mantissa, exponent - 25)
                                        : ldexpf(mantissa, -24);
      table[i] = i >> 15 ? -size : size;
    }
    return table;
  }();
  if (!bf16) return halves[bits];
  float value;
  memcpy(&value, &(bits <<= 16), 4);
  return value;
}

unsigned round(bool bf16, double value) {
  const int mantissa_bits = bf16 ? 7 : 10, lowest = bf16 ? -126 : -14;
  const unsigned infinity = bf16 ? 0x7f80 : 0x7c00, sign = std::signbit(value) << 15;
  if (std::isnan(value)) return 0x7fff;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = value ? std::max(ilogb(value), lowest) : lowest;
  const unsigned steps = nearbyint(ldexp(fabs(value), mantissa_bits - exponent));
  return sign | std::min(((exponent - lowest) << mantissa_bits) + steps, infinity);
}

}  // namespace emulator
