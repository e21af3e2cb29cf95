// A warp's choice of one token's experts, and their weights.
//
// In a decode step the whole GPU waits for this one warp, whose every instruction takes about 3 ns.
// So it does not find the best expert again and again. The k-th best of the lanes' best experts
// sets a bar, which few more than k reach, and each of those candidates counts how many beat it.
#pragma once
#include "experts/router.cuh"

// Having so few warps leaves registers for a block of the next kernel.
constexpr int kMostRouterWarps = 4;

// As an integer, a better candidate is larger: among equal ranks, the lowest id wins.
struct alignas(8) Candidate {
  u32 inverted_id, rank;

  DEVICE int id() const { return ~inverted_id; }
  DEVICE u64 order() const { return (u64)rank << 32 | inverted_id; }
};

// A warp's shared memory. It has room for so many experts.
template <int kExperts>
struct alignas(16) ChooserMemory {
  Candidate candidates[kExperts + 4];
  float logits[kExperts];
  u32 keys[kExperts];  // Each step says what it keeps here.
};

// A lane holds kSlots experts, as the ranks of their keys. A key is the logit, or with corrections
// the corrected score. A rank of 0 stands for an expert that is out of the running.
template <int kSlots>
class Chooser {
 public:
  DEVICE Chooser(const RouteArguments& a, int token) : a(a), token(token) {}

  // `read` fills a value for each slot with its expert's product. The last value is the norm's
  // factor in lane 0, and the product of the shared expert's gate in lane 1.
  template <class Read>
  DEVICE void run(Read read) {
    collect(read);
    if (a.corrections.data || a.top_groups < a.groups || !(a.normalizes | a.is_sigmoid)) refine();
    choose(list_candidates(find_bar()));
    weigh();
    add_shared();
    __syncwarp();  // Every lane is done with shared memory.
  }

 private:
  const RouteArguments& a;
  const int token, lane = threadIdx.x % kLanes;
  ChooserMemory<kSlots * kLanes>& memory =
      ptx::pointer<ChooserMemory<kSlots * kLanes>>(ptx::shared_start())[threadIdx.x / kLanes];

  u32 ranks[kSlots];
  float shared_logit;
  float largest = 0, total = 1;  // A softmax is exp(logit - largest) / total.

  DEVICE int expert(int slot) const { return slot * kLanes + lane; }

  DEVICE float read_at(const Addend& addend, int id) const {
    return addend(0, math::min(id, a.experts - 1));
  }

  DEVICE void prefetch(const Addend& addend) const {
    if (addend.data && 32 * lane < a.experts)
      ptx::prefetch(addend.data + 32 * lane * addend.channel_stride);
  }

  template <class Read>
  DEVICE void collect(Read read) {
    prefetch(a.corrections), prefetch(a.scales);
    float values[kSlots + 1], biases[kSlots] = {};
    if (a.bias.data)
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) biases[slot] = read_at(a.bias, expert(slot));
    read(values);
    const u32 first_lanes = __shfl_sync(~0u, __float_as_uint(values[kSlots]), 0);
    const float factor = a.norm.gain ? __uint_as_float(first_lanes) : 1;
    shared_logit = ptx::mul(values[kSlots], factor);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      // Adding 0 once more turns -0 into 0, so that the two are equals.
      const float logit = ptx::add(ptx::fma(values[slot], factor, biases[slot]), 0);
      memory.logits[expert(slot)] = logit;
      ranks[slot] = expert(slot) < a.experts ? rank_of(logit) : 0;
    }
  }

  DEVICE u32 own_best() const {
    u32 best = 0;
#pragma unroll
    for (u32 rank : ranks) best = math::max(best, rank);
    return best;
  }

  // The usual router needs none of this, and passes over it in one jump.
  DEVICE void refine() {
    if (!a.is_sigmoid) {
      largest = value_of(__reduce_max_sync(~0u, own_best())), total = 0;
#pragma unroll
      for (u32 rank : ranks) total += rank ? expf(value_of(rank) - largest) : 0;
      total = warp_sum(total);
    }
    if (a.corrections.data)
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const float key = score(value_of(ranks[slot])) + read_at(a.corrections, expert(slot));
        ranks[slot] = ranks[slot] ? rank_of(key) : 0;
      }
    if (a.top_groups < a.groups) limit_groups();
  }

  DEVICE float score(float logit) const {
    return a.is_sigmoid ? sigmoid(logit) : __fdividef(expf(logit - largest), total);
  }

  // Lane g rates group g: by the sum of its two largest keys if they are corrected, and else by the
  // largest. Among equals the lowest group wins.
  DEVICE void limit_groups() {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) memory.keys[expert(slot)] = ranks[slot];
    __syncwarp();  // Every key is in shared memory.
    const int size = a.group_size.value, group = math::min(lane, a.groups - 1);
    u32 first = 0, second = 0;
    // Each lane starts at another place in its group, and so in another bank.
#pragma unroll 4
    for (int i = 0, at = group % size; i < size; ++i, at = at + 1 < size ? at + 1 : 0) {
      const u32 key = memory.keys[group * size + at];
      second = math::max(second, math::min(first, key)), first = math::max(first, key);
    }
    __syncwarp();  // Every lane is done with the keys.
    const bool sums = a.corrections.data && second;
    const u32 own = sums ? rank_of(value_of(first) + value_of(second)) : first;
    int better = 0;
#pragma unroll 4
    for (int other = 0; other < a.groups; ++other) {
      const u32 rank = __shfl_sync(~0u, own, other);
      better += rank > own || (rank == own && other < group);
    }
    const u32 kept = __ballot_sync(~0u, better < a.top_groups);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      if (!(kept >> a.group_size.divide(expert(slot)) % kLanes & 1)) ranks[slot] = 0;
  }

  // Gives a rank that every chosen expert reaches. `keys` gets the lanes' best.
  DEVICE u32 find_bar() const {
    const u32 own = memory.keys[lane] = own_best();
    __syncwarp();  // Every lane's best is in shared memory.
    int better[4] = {};
#pragma unroll
    for (int first = 0; first < kLanes; first += 4) {
      Words<16> others;
      others.read((const u8*)(memory.keys + first));
#pragma unroll
      for (int i = 0; i < 4; ++i) better[i] += others.word[i] > own;
    }
    const bool is_top = better[0] + better[1] + better[2] + better[3] < a.choices;
    const u32 lowest = ~__reduce_max_sync(~0u, is_top ? ~own : 0);
    return a.choices > kLanes ? 1 : math::max(lowest, 1u);
  }

  // Gives their number. Four that beat nobody follow them.
  DEVICE int list_candidates(u32 bar) const {
    int count = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const u32 reached = __ballot_sync(~0u, ranks[slot] >= bar);
      Candidate& place = memory.candidates[count + __popc(reached & (1u << lane) - 1)];
      if (ranks[slot] >= bar) place = {u32(~expert(slot)), ranks[slot]};
      count += __popc(reached);
    }
    if (lane < 4) memory.candidates[count + lane] = {};
    __syncwarp();  // The list is complete.
    return count;
  }

  // Puts the ids of the best candidates into `keys`, in their order.
  DEVICE void choose(int count) const {
#pragma unroll 1
    for (int index = lane; index < count; index += kLanes) {
      const Candidate own = memory.candidates[index];
      int better = 0;
#pragma unroll 1
      for (int first = 0; first < count; first += 4)
#pragma unroll
        for (int i = 0; i < 4; ++i) better += memory.candidates[first + i].order() > own.order();
      memory.keys[better] = own.id();
    }
    __syncwarp();  // Every choice is in shared memory.
  }

  DEVICE float log_score(int choice) const {
    const float logit = memory.logits[memory.keys[choice]];
    return a.is_sigmoid ? math::min(0.f, logit) - log1pf(expf(-fabsf(logit))) : logit;
  }

  // To normalize, it subtracts the best score's logarithm from each score's, so that the sum of the
  // scores cannot underflow. A lane has several choices only if there are over 32.
  DEVICE void weigh() {
    const float own = log_score(math::min(lane, a.choices - 1));
    if (a.normalizes) {
      u32 best = rank_of(own);
#pragma unroll 1
      for (int i = lane + kLanes; i < a.choices; i += kLanes)
        best = math::max(best, rank_of(log_score(i)));
      largest = value_of(__reduce_max_sync(~0u, best));
    }
    float power = lane < a.choices ? __expf(own - largest) : 0, sum = power;
#pragma unroll 1
    for (int i = lane + kLanes; i < a.choices; i += kLanes) sum += __expf(log_score(i) - largest);
    if (a.normalizes) total = warp_sum(sum);
#pragma unroll 1
    for (int i = lane; i < a.choices; i += kLanes) {
      if (i >= kLanes) power = __expf(log_score(i) - largest);
      const int id = memory.keys[i];
      const float weight = ptx::mul(__fdividef(power, total), a.scale);
      a.ids.write(token, i, id);
      a.weights.write(token, i, a.scales.data ? ptx::mul(weight, read_at(a.scales, id)) : weight);
    }
  }

  DEVICE void add_shared() const {
    if (lane != 1) return;
#pragma unroll 1
    for (int i = 0; i < a.shared; ++i) {
      a.ids.write(token, a.choices + i, a.first_shared + i);
      a.weights.write(token, a.choices + i, sigmoid(shared_logit));
    }
  }
};
