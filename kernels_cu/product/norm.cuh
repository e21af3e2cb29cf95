// Several warps of a block together compute the RMS norm of x, as the 16-bit operands of a product.
//
// x is normed before it is rounded, since float16 could not hold x times the gain.
#pragma once
#include "common/numbers.cuh"

struct Norm {
  const u8* gain;  // The gain and x's rows are aligned to 16 bytes, and padded to 8 values.
  NumberType gain_type;
  int k;
  float eps;

  // The first `threads` threads call this. A prefetch gives no value, so it may precede the PDL
  // wait.
  DEVICE void prefetch_gain(int threads) const {
    const int bytes = k * (gain_type == kF32 ? 4 : 2);
#pragma unroll 1
    for (int at = 128 * threadIdx.x; at < bytes; at += 128 * threads) ptx::prefetch(gain + at);
  }
};

// Norms up to kTokens rows of x. A thread takes pieces of 8 columns, the same ones of every row.
template <class Number, int kTokens>
class Normalizer {
 public:
  // The first `threads` threads take part, in whole warps. `partials` has room for kTokens floats
  // from each warp.
  DEVICE Normalizer(const Norm& norm, const u8* x, i64 x_stride, int tokens, int threads,
                    float* partials)
      : norm(norm),
        x(x),
        x_stride(x_stride),
        tokens(tokens),
        threads(threads),
        partials(partials) {}

  // `sync` is a barrier of these threads. `emit` gets each piece's first column, and the operands
  // of every row there. Past the end of a row those are zeros.
  template <class Sync, class Emit>
  DEVICE void run(Sync sync, Emit emit) {
    float factors[kTokens];
    const float own = find_factor(sync);
#pragma unroll
    for (int token = 0; token < kTokens; ++token)
      factors[token] = __uint_as_float(__shfl_sync(~0u, __float_as_uint(own), token));
#pragma unroll 1
    for (int first = 8 * threadIdx.x; first < norm.k; first += batch_k()) {
      if (norm.k > batch_k()) load(first);  // Otherwise the only batch is still in registers.
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (start(first, piece) >= norm.k) break;
        float gain[8];
        widen_gain(gain, piece, norm.k - start(first, piece));
        Words<16> rows[kRows];
#pragma unroll
        for (int token = 0; token < kTokens; ++token)
          round(rows + token * kTerms, values[piece][token], factors[token], gain);
        emit(start(first, piece), rows);
      }
    }
  }

 private:
  static constexpr int kSize = sizeof(typename Number::Storage), kTerms = Number::kTerms;
  static constexpr int kRows = kTokens * kTerms;
  // As many pieces are loaded at once as registers allow.
  static constexpr int kPieces = kRows <= 4 ? 2 : 1;
  using Piece = Words<8 * kSize>;

  const Norm& norm;
  const u8* x;
  i64 x_stride;
  int tokens, threads;
  float* partials;
  Piece values[kPieces][kTokens];
  Words<16> gains[kPieces][2];

  DEVICE int batch_k() const { return 8 * threads * kPieces; }
  DEVICE int start(int first, int piece) const { return first + 8 * threads * piece; }

  // All loads are issued before any is used. None is conditional, since the old value of a skipped
  // load would keep its registers live.
  DEVICE void load(int first) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const i64 at = math::min(start(first, piece), (norm.k - 1) & ~7);
      const u8* row = x + kSize * at;
#pragma unroll
      for (int token = 0; token < kTokens; row += ++token < tokens ? x_stride : 0)
        values[piece][token].read(row);
      gains[piece][0].read(norm.gain + at * (norm.gain_type == kF32 ? 4 : 2));
      gains[piece][1].read(norm.gain + (norm.gain_type == kF32 ? 4 * at + 16 : 2 * at));
    }
    if (norm.k % 8) clear_padding(first);
  }

  DEVICE void clear_padding(int first) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
#pragma unroll
      for (int word = 0; word < 2 * kSize; ++word) {
        const int bytes = (norm.k - start(first, piece)) * kSize - 4 * word;
#pragma unroll
        for (Piece& row : values[piece])
          row.word[word] &= bytes >= 4 ? ~0u : bytes > 0 ? 0xffff : 0;
      }
  }

  DEVICE void widen_gain(float (&gain)[8], int piece, int left) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 half = gains[piece][0].word[i / 2] >> 16 * (i % 2);
      const float narrow = norm.gain_type == kF16 ? F16::widen(half) : BF16::widen(half);
      const float wide = F32::widen(gains[piece][i / 4].word[i % 4]);
      gain[i] = i >= left ? 0 : norm.gain_type == kF32 ? wide : narrow;
    }
  }

  static DEVICE void round(Words<16>* operands, const Piece& piece, float factor,
                           const float (&gain)[8]) {
    using Operand = typename Number::Operand;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float low = ptx::mul(ptx::mul(widen_at<Number>(piece, i), factor), gain[i]);
      const float high = ptx::mul(ptx::mul(widen_at<Number>(piece, i + 1), factor), gain[i + 1]);
      const u32 rounded = operands[0].word[i / 2] = Operand::round(low, high);
      if constexpr (kTerms == 2)
        operands[1].word[i / 2] = Operand::round(ptx::add(low, -Operand::widen(rounded)),
                                                 ptx::add(high, -Operand::widen(rounded >> 16)));
    }
  }

  // Lane t gets 1 / sqrt(mean(x^2) + eps) for token t. Squares of bfloat16 and float32 can leave
  // the range of a float. Such a row is summed again after scaling it down, and if that fails too,
  // after scaling it up.
  template <class Sync>
  DEVICE float find_factor(Sync sync) {
    constexpr int kAttempts = kSame<Number, F16> ? 1 : 3;
    float factor = 0;
    bool is_found = false;
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      const float scale = attempt == 0 ? 1 : attempt == 1 ? 0x1p-76f : 0x1p76f;
      add_squares(scale);
      sync();  // Every warp's partial sums are written.
      const float mean = total() / norm.k + norm.eps * scale * scale;
      if (!is_found) factor = ptx::mul(rsqrtf(mean), scale);
      is_found |= mean >= 0x1p-80f && mean <= 0x1p120f;
      if (attempt == kAttempts - 1 || __all_sync(~0u, is_found)) return factor;
      sync();  // Every warp has read them.
    }
  }

  DEVICE void add_squares(float scale) {
    float sums[kTokens] = {};
#pragma unroll 1
    for (int first = 8 * threadIdx.x; first < norm.k; first += batch_k()) {
      load(first);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (start(first, piece) >= norm.k) break;
#pragma unroll
        for (int i = 0; i < 8 * kTokens; ++i) {
          float scaled = widen_at<Number>(values[piece][i % kTokens], i / kTokens);
          if constexpr (!kSame<Number, F16>) scaled = ptx::mul(scaled, scale);
          sums[i % kTokens] = ptx::fma(scaled, scaled, sums[i % kTokens]);
        }
      }
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2)
        sums[token] = ptx::add(sums[token], __shfl_xor_sync(~0u, sums[token], distance));
      if (threadIdx.x % kLanes == 0) partials[threadIdx.x / kLanes * kTokens + token] = sums[token];
    }
  }

  DEVICE float total() const {
    const float* own = partials + math::min<int>(threadIdx.x % kLanes, kTokens - 1);
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < threads / kLanes; ++warp) sum = ptx::add(sum, own[warp * kTokens]);
    return sum;
  }
};
