// The second kernel of a prompt (see chunk.cuh): it carries S from chunk to chunk.
//
// A warp keeps one strip of S in its registers. All products are transposed, so that the sums of
// one are the first operand of the next, and only the second operands come from shared memory. A
// block has at most one such warp for each of an SM's four tensor cores, and one more that fetches.
//
// The large products run in float16. To give S the range of float32, each value has a power of two
// as its unit, which is chosen anew for each chunk. The small products run in tf32.
#pragma once
#include "delta/chunk.cuh"
#include "delta/strip.cuh"
#include "pipeline/cards.cuh"

struct ScanArguments {
  ChunkArguments chunked;
  PipelineLayout stages;
};

// A pipeline stage. Its two parts are fetched like the codes and the fields of a weight's tile.
template <class Sizes>
struct ScanStage {
  static constexpr bool kSharedFields = true;
  static constexpr int kCodeBytes = sizeof(ChunkKeys<Sizes>), kFieldBytes = sizeof(ChunkFactors);
  static constexpr int kTileBytes = kCodeBytes + kFieldBytes;

  ChunkKeys<Sizes> keys;
  ChunkFactors factors;
};

template <class Sizes>
struct StripScan {
  using Chunk = SumFragment[kChunkN8s];  // The strip's values of each token.
  using ChunkWords = u32[kChunkN8s][2];  // The same in bfloat16: a word is one token.
  static constexpr int kFragments = MatrixStrip<Sizes>::kFragments;
  static constexpr int kRowBytes = sizeof(ChunkKeys<Sizes>) / (2 * kChunkTokens);

  const DeltaSequence<Sizes>& sequence;
  const int head;
  MatrixStrip<Sizes> strip;
  const int lane = strip.lane, quad = strip.quad;
  ValuePair unit = {{1, 1}};

  template <class Card>
  DEVICE void run(Pipeline stage) {
    const Resumption from(strip.memory, sequence.start);
    strip.load();
    from.catch_up(strip, strip.memory.log);
    decay_and_rescale(1, {});
    Card::pdl_wait();  // The previous kernel writes V.
    ChunkWords v;
    load_values(v, 0);
#pragma unroll 1
    for (int first = 0; first < sequence.tokens; first += kChunkTokens, stage.advance()) {
      stage.wait_until_full();
      advance(stage.data(), v, first);
      stage.release();
    }
    scale_strip(unit);
    strip.store();
  }

  // `v` has this chunk's values, and is left with the next one's.
  DEVICE void advance(Shared stage, ChunkWords& v, int first) {
    const ChunkFactors& factors = ptx::pointer<ScanStage<Sizes>>(stage)->factors;
    Chunk error, read = {}, recalled = {}, u = {};
    for_each_element(
        [&](int n8, int i) { error[n8].value[i] = BF16::widen(v[n8][i % 2] >> i / 2 * 16); });
    load_values(v, first + kChunkTokens);
    multiply_strip(stage, read, recalled);
    for_each_element([&](int n8, int i) {
      const float factor = of_token(factors.decay_until, n8, i) * unit.of[i / 2];
      error[n8].value[i] -= factor * recalled[n8].value[i];
      read[n8].value[i] *= factor;
    });
    add_product(u, factors.solve, error);
    add_product(read, factors.scores, u);
    store_reads(read, first);

    ValuePair peak = {};
    for_each_element([&](int n8, int i) {
      u[n8].value[i] *= of_token(factors.decay_after, n8, i);
      peak.of[i / 2] = fmaxf(peak.of[i / 2], fabsf(u[n8].value[i]));
    });
    decay_and_rescale(factors.decay_until[kChunkTokens - 1], peak);
    for_each_element([&](int n8, int i) { u[n8].value[i] *= reciprocal_of_power(unit.of[i / 2]); });
    add_to_strip(stage, u);
  }

  // Q S and K S, in the values' units.
  DEVICE void multiply_strip(Shared keys, Chunk& read, Chunk& recalled) const {
    const Shared row = keys + (lane / 16 * kChunkTokens + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
#pragma unroll
    for (int j = 0; j < kFragments / 2; ++j) {
      const WeightFragment s = in_float16(strip.sums[2 * j], strip.sums[2 * j + 1]);
#pragma unroll
      for (int n8 = 0; n8 < kChunkN8s; ++n8) {
        TokenFragment q, k;
        ptx::load_matrices(q, k, row + 8 * n8 * kRowBytes + 32 * j);
        recalled[n8] = F16::mma(s, k, recalled[n8]);
        read[n8] = F16::mma(s, q, read[n8]);
      }
    }
  }

  // S += K' U
  DEVICE void add_to_strip(Shared keys, const Chunk& u) {
    const WeightFragment early = in_float16(u[0], u[1]), late = in_float16(u[2], u[3]);
    const Shared row = keys + (kKey * kChunkTokens + lane) * kRowBytes;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const WeightFragment k = ptx::load_four_transposed(row + 16 * i);
      strip.sums[i] = F16::mma(early, {{k.word[0], k.word[1]}}, strip.sums[i]);
      strip.sums[i] = F16::mma(late, {{k.word[2], k.word[3]}}, strip.sums[i]);
    }
  }

  // sums += triangle x. The mma's k and k + 4 stand for the two tokens that a lane has.
  DEVICE void add_product(Chunk& sums, const Triangle& triangle, const Chunk& x) const {
#pragma unroll
    for (int from = 0; from < kChunkN8s; ++from) {
      const auto bits = [&](int i) { return __float_as_uint(x[from].value[i]); };
      const WeightFragment operand = {{bits(0), bits(2), bits(1), bits(3)}};
#pragma unroll
      for (int to = from; to < kChunkN8s; ++to) {
        const Words<8> tile = ((const Words<8>*)triangle.tiles[Triangle::tile(to, from)])[lane];
        sums[to] = ptx::mma_tf32(operand, {{tile.word[0], tile.word[1]}}, sums[to]);
      }
    }
  }

  // Decays S, and chooses units in which both S and `peak` are below 2^10. A chunk's 32 updates of
  // that size then cannot overflow float16.
  DEVICE void decay_and_rescale(float decay, ValuePair peak) {
    constexpr u32 kExponent = 0x7f800000;
    constexpr float kTiny = 0x1p-60f;  // It keeps the factors finite where all is zero.
    SumFragment largest = {{kTiny, kTiny, kTiny, kTiny}};
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      largest.value[i % 4] = fmaxf(largest.value[i % 4], fabsf(strip.sums[i / 4].value[i % 4]));
    ValuePair factor;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float decayed = decay * unit.of[i];
      float bound = decayed * fmaxf(largest.value[2 * i], largest.value[2 * i + 1]);
      bound = fmaxf(fmaxf(bound, kTiny), peak.of[i]);
      bound = fmaxf(bound, __shfl_xor_sync(~0u, bound, 1));
      bound = fmaxf(bound, __shfl_xor_sync(~0u, bound, 2));
      unit.of[i] = __uint_as_float(__float_as_uint(bound) & kExponent) * 0x1p-9f;
      factor.of[i] = decayed * reciprocal_of_power(unit.of[i]);
    }
    scale_strip(factor);
  }

  DEVICE void scale_strip(ValuePair factor) {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) strip.sums[i / 4].value[i % 4] *= factor.of[i / 2 % 2];
  }

  DEVICE void load_values(ChunkWords& v, int first) const {
    for_each_word(
        first, [&](int n8, int i, const u32* word, bool exists) { v[n8][i] = exists ? *word : 0; });
  }

  DEVICE void store_reads(const Chunk& read, int first) const {
    for_each_word(first, [&](int n8, int i, u32* word, bool exists) {
      ptx::store_if(exists, (u8*)word, BF16::round(read[n8].value[i], read[n8].value[2 + i]));
    });
  }

  // `use` gets each of the lane's tokens, and its two values' place in y.
  template <class Use>
  DEVICE void for_each_word(int first, Use use) const {
    const int own = first + 2 * quad, row_words = sequence.net.value_heads * Sizes::kValues / 2;
    u32* const words = (u32*)(sequence.y(own, head) + strip.first_value);
#pragma unroll
    for (int i = 0; i < 2 * kChunkN8s; ++i) {
      const int further = i / 2 * 8 + i % 2;
      use(i / 2, i % 2, words + further * row_words, further < sequence.tokens - own);
    }
  }

  template <class Use>
  static DEVICE void for_each_element(Use use) {
#pragma unroll
    for (int i = 0; i < 4 * kChunkN8s; ++i) use(i / 4, i % 4);
  }

  DEVICE float of_token(const float* numbers, int n8, int i) const {
    return ((const ValuePair*)numbers)[4 * n8 + quad].of[i % 2];
  }

  static DEVICE WeightFragment in_float16(SumFragment low, SumFragment high) {
    return {{F16::round(low.value[0], low.value[1]), F16::round(low.value[2], low.value[3]),
             F16::round(high.value[0], high.value[1]), F16::round(high.value[2], high.value[3])}};
  }
};

template <class Sizes, int kConsumers, class Card>
__global__ void __launch_bounds__(kLanes*(kConsumers + 1), 1)
    scan_chunks(const __grid_constant__ ScanArguments arguments) {
  Card::pdl_launch_dependents();
  const ChunkArguments& chunked = arguments.chunked;
  const DeltaNet& net = chunked.net;
  const int warp = ptx::keep_uniform(threadIdx.x / kLanes), first_strip = blockIdx.x * kConsumers;
  const int all_heads = first_strip / Sizes::kStrips, head = all_heads % net.value_heads;
  const DeltaSequence<Sizes> sequence{net, all_heads / net.value_heads};
  if (!sequence.tokens) return Card::pdl_wait();  // This kernel must not end before that one.
  Pipeline stage(arguments.stages);
  stage.init(Card::kFetchArrivals, kConsumers);
  Card::publish_barriers();
  __syncthreads();  // Every barrier is ready.
  if (warp < kConsumers) {
    StripScan<Sizes> scan{
        sequence, head, {sequence.heads[head], first_strip % Sizes::kStrips + warp}};
    return scan.template run<Card>(stage);
  }
  const ChunkKeys<Sizes>* const keys = chunked.keys_of<Sizes>(sequence.index, net.key_head(head));
  const ChunkFactors* const factors = chunked.factors_of(sequence.index, head);
  Card::pdl_wait();  // The previous kernel writes the chunks.
#pragma unroll 1
  for (int chunk = 0; chunk * kChunkTokens < sequence.tokens; ++chunk, stage.advance()) {
    stage.wait_until_free();
    const TileSource source = {(const u8*)(keys + chunk), (const u8*)(factors + chunk)};
    Card::template fetch_tiles<ScanStage<Sizes>>(stage, threadIdx.x % kLanes, 1, source, false);
  }
  ptx::wait_for_copies();  // A warp must not end while its copies are in flight.
}
