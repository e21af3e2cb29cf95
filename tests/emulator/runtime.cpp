// Runs a kernel's threads as fibers, one cluster of blocks at a time.
//
// It is unkind on purpose. Shared memory starts as NaN. An asynchronous copy spoils its target at
// once, and lands only when somebody waits for it. Warps take their turns at random.
#include "runtime.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

namespace emulator {

Thread* running;

namespace {

using Byte = unsigned char;
constexpr int kStackBytes = 1 << 17, kGuardBytes = 1 << 14, kBarrierNames = 16;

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

// For __builtin_setjmp, which is several times faster than the C library's.
using Place = void* [5];

struct Fiber : Thread {
  Place place;
  bool started, done;
  const int* awaited;  // The fiber sleeps while this counter has the value `seen`.
  int seen;
  int index, cluster_arrivals;
  std::vector<Copy> copies;
  Phase last_late_arrival;
  std::vector<Wgmma> wgmmas;
  int batches;
  uint64_t b_history;  // A hash of every B that it has given wgmma.
};

struct Meeting {
  int present = 0, number = 0;
};

struct Warp {
  Meeting meeting;
  uint64_t given[32][2], taken[32][4];
  unsigned a[4][32];  // The operand A of mma, by word and lane.
  unsigned b[8][8];   // B, by pair of k and column.
  float* sums[32];
};

struct Barrier {
  int arrivals, missing, bytes_missing = 0, late_arrivals = 0, late_bytes = 0;
  unsigned phase = 0;
  int events = 0;      // Counts all that could let a waiting thread go on.
  Phase earlier = {};  // A thread's copies are reported in order, so this one lands first.
  std::vector<Copy> copies;
};

struct {
  void (*body)(const void*);
  const void* arguments;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::map<void*, Barrier> barriers;
  std::vector<Meeting> blocks, parts_of_blocks;  // A block has a part for each barrier's name.
  Grid grid;
  int arrivals;
  bool progressed;
} cluster;

Place scheduler;
const char* failure;
uint64_t dice_state = 1;

unsigned dice() { return dice_state = dice_state * 48271 % 2147483647; }

Fiber& fiber() { return *static_cast<Fiber*>(running); }
Warp& warp() { return cluster.warps[fiber().index / 32]; }
int lane() { return running->thread.x % 32; }

// Other fibers run after this call, so the compiler must assume that it changes everything.
[[gnu::noipa]] void jump(Place to) { __builtin_longjmp(to, 1); }

// Each thread of a cluster has a stack, and a place on it from which to start a kernel.
struct Stack {
  std::unique_ptr<char[]> memory;
  Place start;
} stacks[8192];

// Runs the first of the fibers [first, end) that is awake, or else the scheduler.
inline void pass_on(int first, int end) {
  for (int i = first; i < end && !failure; ++i) {
    Fiber& next = cluster.fibers[i];
    if (next.done || (next.awaited && *next.awaited == next.seen)) continue;
    running = &next;
    next.awaited = nullptr;
    jump(std::exchange(next.started, true) ? next.place : stacks[i].start);
  }
  jump(scheduler);
}

void yield() {
  if (!__builtin_setjmp(fiber().place)) pass_on(fiber().index + 1, (fiber().index | 31) + 1);
}

void sleep_until_change(const int& counter) {
  fiber().awaited = &counter, fiber().seen = counter;
  yield();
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
  if (++meeting.present < size) return sleep_until_change(meeting.number);
  finish();
  meeting.present = 0;
  ++meeting.number;
}

Barrier& find_barrier(void* address) {
  const auto found = cluster.barriers.find(address);
  require(found != cluster.barriers.end(), "use of a barrier that was not initialized");
  return found->second;
}

void note_event(Barrier& barrier) {
  ++barrier.events;
  cluster.progressed = true;
}

void settle(Barrier& barrier) {
  note_event(barrier);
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

void land(std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    memcpy(copy.to, copy.from, copy.bytes);
    memset(copy.to + copy.bytes, 0, copy.zeros);
  }
  copies.clear();
}

void land_copies(Barrier& barrier) {
  if (!barrier.late_arrivals && !barrier.late_bytes) return;
  const Phase earlier = std::exchange(barrier.earlier, {});
  if (earlier.barrier && earlier.barrier->phase == earlier.number) land_copies(*earlier.barrier);
  land(barrier.copies);
  barrier.missing -= std::exchange(barrier.late_arrivals, 0);
  barrier.bytes_missing -= std::exchange(barrier.late_bytes, 0);
  settle(barrier);
}

void serve_as_fiber(int index) {
  if (!__builtin_setjmp(stacks[index].start)) jump(scheduler);
  cluster.body(cluster.arguments);
  fiber().done = cluster.progressed = true;
  yield();
}

void make_stack(int index) {
  if (__builtin_setjmp(scheduler)) return;
  stacks[index].memory.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  // The tops of the stacks are staggered, so that they do not all fall into one set of the cache.
  context.uc_stack = {stacks[index].memory.get(), 0, size_t(kStackBytes - index % 32 * 128)};
  makecontext(&context, (void (*)())serve_as_fiber, 1, index);
  setcontext(&context);
}

// Gives each lane one turn. Returns whether any thread of the warp was still running.
bool run_warp(int index) {
  const Fiber* lanes = &cluster.fibers[32 * index];
  if (std::all_of(lanes, lanes + 32, [](const Fiber& each) { return each.done; })) return false;
  if (!__builtin_setjmp(scheduler)) pass_on(32 * index, 32 * index + 32);
  return true;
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

// These two have no branches or calls, so that the compiler can vectorize them.
inline float widen_f16(unsigned bits) {
  const unsigned size = bits & 0x7fff, sign = (bits & 0x8000) << 16;
  const unsigned normal = (size << 13) + ((size >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
  const unsigned subnormal = __builtin_bit_cast(unsigned, int(size) * 0x1p-24f);
  const unsigned is_small = -unsigned(size < 0x400);
  return __builtin_bit_cast(float, sign | (subnormal & is_small) | (normal & ~is_small));
}
inline float widen_bf16(unsigned bits) { return __builtin_bit_cast(float, bits << 16); }

// The low and the high halves of some words. A word of tf32 counts as its value and a zero.
template <int kWords>
struct Halves {
  alignas(64) double value[2][kWords];

  Halves(Operand type, const unsigned* words) {
    const auto fill = [&](auto widen) {
      for (int i = 0; i < kWords; ++i)
        value[0][i] = widen(words[i], 0), value[1][i] = widen(words[i], 16);
    };
    if (type == kF16) fill([](unsigned word, int shift) { return widen_f16(word >> shift); });
    if (type == kBF16) fill([](unsigned word, int shift) { return widen_bf16(word >> shift); });
    if (type == kTF32)
      fill([](unsigned word, int shift) {
        return __builtin_bit_cast(float, shift ? 0 : word & 0xffffe000);
      });
  }
};

// Adds a times w.b to the n8-th fragment of each lane's sums. A vector is one row of the result.
void multiply(Operand type, const Halves<128>& a, Warp& w, int n8) {
  using Doubles = double __attribute__((vector_size(64), may_alias));
  using Floats = float __attribute__((vector_size(32)));
  const Halves<64> b(type, (unsigned*)w.b);
  alignas(64) float c[16][8];
  const auto each_pair = [&](auto copy) {
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < 2; ++i) copy(&c[l / 4 + 8 * i][l % 4 * 2], w.sums[l] + 4 * n8 + 2 * i);
  };
  each_pair([](float* ours, float* theirs) { memcpy(ours, theirs, 8); });
  for (int row = 0; row < 16; ++row) {
    Doubles sums = __builtin_convertvector(*(Floats*)c[row], Doubles);
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k)
      sums += a.value[k % 2][k / 8 * 64 + 4 * row + k % 8 / 2] *
              *(const Doubles*)&b.value[k % 2][k / 2 * 8];
    *(Floats*)c[row] = __builtin_convertvector(sums, Floats);
  }
  each_pair([](float* ours, float* theirs) { memcpy(theirs, ours, 8); });
}

// Value `column` of a row of an operand in the 128-byte swizzle.
const unsigned short* swizzled(Descriptor operand, int row, int column) {
  const unsigned at = operand.start + row / 8 * operand.group_bytes + row % 8 * 128 +
                      column / 64 * operand.leading_bytes + column % 64 * 2;
  return (const unsigned short*)(running->shared + (at ^ at / 128 % 8 * 16));
}

void require_operand(Descriptor operand, int rows, int columns) {
  require_shared(running->shared + operand.start / 128 * 128, 128, 1024);
  require_shared(swizzled(operand, rows - 1, columns - 1), 2, 2);
}

// Puts 8 of B's n into w.b. The swizzle keeps runs of 16 bytes together.
void gather_b(const Wgmma& wgmma, int n8, Warp& w) {
  for (int run = 0; run < 16; ++run)
    if (wgmma.transposes_b) {
      const unsigned short* values = swizzled(wgmma.b, run, 8 * n8);
      for (int n = 0; n < 8; ++n) memcpy((Byte*)&w.b[run / 2][n] + run % 2 * 2, values + n, 2);
    } else {
      const auto* words = (const unsigned*)swizzled(wgmma.b, 8 * n8 + run % 8, run / 8 * 8);
      for (int quad = 0; quad < 4; ++quad) w.b[run / 8 * 4 + quad][run % 8] = words[quad];
    }
}

Meeting& part_of_block(int name) {
  return cluster.parts_of_blocks[fiber().index / cluster.grid.threads * kBarrierNames + name];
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
               std::vector<Meeting>(kBarrierNames * grid.cluster),
               grid};
    for (unsigned i = 0; i < threads; ++i) {
      const unsigned rank = i / grid.threads;
      if (!stacks[i].memory) make_stack(i);
      cluster.fibers[i].index = i;
      static_cast<Thread&>(cluster.fibers[i]) = {{i % grid.threads},
                                                 {first + rank},
                                                 {grid.threads},
                                                 {grid.blocks},
                                                 shared + rank * stride};
    }
    run_cluster();
    Byte guard = 0xff;
    for (size_t rank = 0; rank < grid.cluster; ++rank)
      for (size_t i = grid.shared_bytes; i < stride; ++i) guard &= shared[rank * stride + i];
    if (guard != 0xff) failure = "write past the end of shared memory";
  }
}

extern "C" const char* take_failure() { return std::exchange(failure, nullptr); }
extern "C" void seed(unsigned value) { dice_state = value; }

void arrive_in_cluster() {
  ++cluster.arrivals, ++fiber().cluster_arrivals;
  cluster.progressed = true;
}

void wait_for_cluster() {
  while (cluster.arrivals < fiber().cluster_arrivals * cluster.fibers.size())
    sleep_until_change(cluster.arrivals);
  cluster.progressed = true;
}

Byte* in_block(unsigned rank, Byte* at) {
  require_shared(at, 4, 4);
  require(rank < cluster.grid.cluster, "access to a block outside the cluster");
  const Fiber& other = cluster.fibers[rank * cluster.grid.threads];
  bool is_alive = false;  // A block keeps its shared memory until its last thread ends.
  for (unsigned thread = 0; thread < cluster.grid.threads; ++thread)
    is_alive |= !(&other)[thread].done;
  require(other.started && is_alive, "access to a block that is not running");
  return other.shared + (at - running->shared);
}

void sync_block() {
  meet(cluster.blocks[fiber().index / cluster.grid.threads], cluster.grid.threads, [] {});
}
void sync_warps(int warps, int name) {
  meet(part_of_block(name), 32 * warps, [] {});
}
void signal_warps(int warps, int name) {
  Meeting& meeting = part_of_block(name);
  cluster.progressed = true;
  if (++meeting.present == 32 * warps) meeting.present = 0, ++meeting.number;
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
  const int l = lane();
  for (int i = 0; i < 4; ++i) w.a[i][l] = a[i];
  w.b[l % 4][l / 4] = b[0], w.b[4 + l % 4][l / 4] = b[1], w.sums[l] = c;
  meet(w.meeting, 32, [&] { multiply(type, {type, (unsigned*)w.a}, w, 0); });
}

void start_wgmma(Wgmma wgmma) {
  if (wgmma.shared_a.group_bytes) require_operand(wgmma.shared_a, 64, 16);
  if (wgmma.transposes_b) require_operand(wgmma.b, 16, 8 * wgmma.n8s);
  else require_operand(wgmma.b, 8 * wgmma.n8s, 16);
  fiber().b_history = fiber().b_history * 31 + wgmma.b.start;
  wgmma.batch = fiber().batches;
  fiber().wgmmas.push_back(wgmma);
}

void wgmma_commit() { ++fiber().batches; }

void wgmma_wait(int running) {
  auto& waiting = fiber().wgmmas;
  Warp& w = warp();
  auto next = waiting.begin();
  for (; next != waiting.end() && next->batch < fiber().batches - running; ++next) {
    const int row = fiber().thread.x % 128 / 32 * 16 + lane() / 4, k = lane() % 4 * 2;
    for (int i = 0; i < 4; ++i)
      w.a[i][lane()] =
          next->shared_a.group_bytes
              ? *(const unsigned*)swizzled(next->shared_a, row + i % 2 * 8, k + i / 2 * 8)
              : next->a[i];
    w.sums[lane()] = next->d;
    meet(w.meeting, 32, [&] {
      const Halves<128> a(next->type, (unsigned*)w.a);
      for (int n8 = 0; n8 < next->n8s; ++n8) {
        gather_b(*next, n8, w);
        multiply(next->type, a, w, n8);
      }
    });
  }
  waiting.erase(waiting.begin(), next);
}

void load_matrices(unsigned* words, const Byte* row, bool transposes) {
  require_shared(row, 16, 16);
  Warp& w = warp();
  w.given[lane()][0] = (uintptr_t)row;
  meet(w.meeting, 32, [&] {
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < 4; ++i) {
        const auto value = [&](int row, int column) -> unsigned {
          if (transposes) std::swap(row, column);
          return ((const unsigned short*)w.given[8 * i + row][0])[column];
        };
        w.taken[l][i] = value(l / 4, l % 4 * 2) | value(l / 4, l % 4 * 2 + 1) << 16;
      }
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

static bool has_passed(Barrier& barrier, unsigned parity) {
  if (barrier.phase % 2 == parity) land_copies(barrier);
  return barrier.phase % 2 != parity && (cluster.progressed = true);
}

bool phase_is_over(void* address, unsigned parity) {
  if (has_passed(find_barrier(address), parity)) return true;
  yield();
  return false;
}

void wait_for_phase(void* address, unsigned parity) {
  Barrier& barrier = find_barrier(address);
  while (!has_passed(barrier, parity)) sleep_until_change(barrier.events);
}

void copy_async(Byte* to, const Byte* from, int bytes) {
  fiber().copies.push_back(begin_copy(to, from, bytes, 16 - bytes));
}

void arrive_after_copies(void* address) {
  Barrier& barrier = find_barrier(address);
  for (const Copy& copy : std::exchange(fiber().copies, {})) barrier.copies.push_back(copy);
  barrier.earlier = std::exchange(fiber().last_late_arrival, {&barrier, barrier.phase});
  ++barrier.late_arrivals;
  note_event(barrier);
}

void wait_for_copies() {
  const Phase last = fiber().last_late_arrival;
  if (last.barrier && last.barrier->phase == last.number) land_copies(*last.barrier);
  land(fiber().copies);
}

void tma_load_bulk(Byte* to, const Byte* from, int bytes, void* address) {
  Barrier& barrier = find_barrier(address);
  barrier.copies.push_back(begin_copy(to, from, bytes, 0));
  barrier.late_bytes += bytes;
  note_event(barrier);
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
  note_event(barrier);
}

float widen(bool bf16, unsigned bits) { return bf16 ? widen_bf16(bits) : widen_f16(bits); }

unsigned narrow(bool bf16, double value) {
  const int mantissa_bits = bf16 ? 7 : 10, lowest = bf16 ? -126 : -14;
  const auto bits = __builtin_bit_cast(uint64_t, value);
  const unsigned infinity = bf16 ? 0x7f80 : 0x7c00, sign = bits >> 63 << 15;
  if (value != value) return 0x7fff;
  const int exponent = std::clamp(int(bits >> 52 & 2047) - 1023, lowest, 128);
  if (exponent == 128) return sign | infinity;
  // The last bit of `large` is worth one step of the result, so the addition does the rounding.
  const uint64_t large = uint64_t(1023 + 52 + exponent - mantissa_bits) << 52;
  const double sum = __builtin_fabs(value) + __builtin_bit_cast(double, large);
  const unsigned steps = __builtin_bit_cast(uint64_t, sum) - large;
  return sign | std::min(((exponent - lowest) << mantissa_bits) + steps, infinity);
}

unsigned fma_pair(bool bf16, unsigned a, unsigned b, unsigned c) {
  unsigned result = 0;
  for (int shift = 0; shift < 32; shift += 16) {
    const auto half = [=](unsigned pair) -> double { return widen(bf16, pair >> shift); };
    result |= narrow(bf16, half(a) * half(b) + half(c)) << shift;
  }
  return result;
}

unsigned byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

}  // namespace emulator
