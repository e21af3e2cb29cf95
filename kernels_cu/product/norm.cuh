// Several warps of a block together compute the RMS norm of x, as the 16-bit operands of a product.
//
// The norm's factor commutes with the product. So a matvec can defer it: x times the gain becomes
// the operand as soon as it arrives, the squares are summed on the side, and the factor scales the
// results. That needs bfloat16 operands, since float16 could not hold x times the gain.
#pragma once
#include "common/numbers.cuh"

struct Norm {
  const u8* gain;  // The gain and x's rows are aligned to 16 bytes, and padded to 8 values.
  NumberType gain_type;
  int k;
  float eps;
  int is_settled;  // Whether no kernel in flight writes the gain, which may then be read early.
  float* factors;  // If a kernel before the matvec defers the factors, it leaves them here.

  // A row of bfloat16 or float32 may be so large or so small that its squares, or its product,
  // would leave the range of a float. It is then scaled by powers of two until it is moderate.
  static constexpr int kMostSteps = 3;
  static DEVICE float next_step(float mean) {
    return mean > 0x1p40f ? 0x1p-40f : mean < 0x1p-40f ? 0x1p40f : 1;
  }
  // The mean square with its epsilon, of a row that was multiplied by `scale`.
  DEVICE float mean(float squares, float scale) const {
    return ptx::add(__fdividef(squares, k), eps * scale * scale);
  }

  // The first `threads` threads call this, for the columns from `first` on. A prefetch gives no
  // value, so it may precede the PDL wait.
  DEVICE void prefetch_gain(int threads, int first = 0) const {
    const int size = gain_type == kF32 ? 4 : 2;
#pragma unroll 1
    for (int at = first * size + 128 * threadIdx.x; at < k * size; at += 128 * threads)
      ptx::prefetch(gain + at);
  }
};

// Norms up to kTokens rows of x. A thread takes pieces of 8 columns, the same ones of every row.
// kRagged allows rows that end within a piece. Most matvecs do without that code, since merely
// jumping over it misses the instruction cache on the critical path.
template <class Number, int kTokens, bool kRagged = false>
class Normalizer {
 public:
  static constexpr bool kCanDefer = !kSame<Number, F16>;

  // The first `threads` threads take part, in whole warps. `partials` has room for kTokens floats
  // from each warp. The constructor may precede the PDL wait.
  DEVICE Normalizer(const Norm& norm, const u8* x, i64 x_stride, int tokens, int threads,
                    float* partials)
      : norm(norm), x(x), x_stride(x_stride), tokens(tokens), threads(threads), partials(partials) {
#pragma unroll
    for (float& scale : scales) scale = 1;
    if (norm.is_settled) load_gains(8 * threadIdx.x);
    norm.prefetch_gain(threads, norm.is_settled ? batch_k() : 0);
  }

  // `sync` is a barrier of these threads. `emit` gets each piece's first column, and the operands
  // of every row there, which are zeros past the end of a row.
  //
  // With kDefers, the operands are complete at the last `sync`, and lane t gets the factor that
  // token t's results still need. Otherwise the operands are the norm itself.
  template <bool kDefers, class Sync, class Emit>
  DEVICE float run(Sync sync, Emit emit) {
    float scale = 1, mean;
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      sweep<true, kDefers>(attempt == 0, emit);
      sync();  // Every warp's partial sums are written.
      mean = norm.mean(total(), scale);
      const float step = Norm::next_step(mean);
      if (!kCanDefer || attempt == Norm::kMostSteps || __all_sync(~0u, step == 1)) break;
      spread(scale *= step);
      sync();  // Every warp has read the partial sums.
    }
    if constexpr (kDefers) return rsqrtf(mean);
    spread(ptx::mul(rsqrtf(mean), scale));
    sweep<false, true>(false, emit);
    return 1;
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
  float scales[kTokens];
  Piece values[kPieces][kTokens];
  Words<32> gains[kPieces];  // They are float32, whatever their type in memory.

  DEVICE int batch_k() const { return 8 * threads * kPieces; }
  DEVICE int start(int first, int piece) const { return first + 8 * threads * piece; }
  // In place of a piece past the row's end, a thread loads its first piece again. If all threads
  // loaded the row's last piece, L2 would serve them one at a time.
  DEVICE u32 loaded_start(int first, int piece) const {
    return start(first, piece) < norm.k ? start(first, piece) : first < norm.k ? first : 0;
  }

  // Every lane gets lane t's scale for token t.
  DEVICE void spread(float own) {
#pragma unroll
    for (int token = 0; token < kTokens; ++token)
      scales[token] = __uint_as_float(__shfl_sync(~0u, __float_as_uint(own), token));
  }

  // One pass over the rows. A row that is a single batch stays in registers after the first.
  template <bool kSquares, bool kEmits, class Emit>
  DEVICE void sweep(bool is_first, Emit emit) {
    float squares[kTokens] = {};
#pragma unroll 1
    for (int first = 8 * threadIdx.x; first < norm.k; first += batch_k()) {
      if (is_first || norm.k > batch_k())
        load(first, is_first && norm.is_settled && first < batch_k());
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (start(first, piece) >= norm.k) break;
        Words<16> rows[kRows];
#pragma unroll
        for (int i = 0; i < 4 * kTokens; ++i) {
          const int token = i / 4, word = i % 4;
          const float low =
              ptx::mul(widen_at<Number>(values[piece][token], 2 * word), scales[token]);
          const float high =
              ptx::mul(widen_at<Number>(values[piece][token], 2 * word + 1), scales[token]);
          if (kSquares) squares[token] = ptx::fma(high, high, ptx::fma(low, low, squares[token]));
          if (kEmits)
            round(rows + token * kTerms, word, ptx::mul(low, widen_at<F32>(gains[piece], 2 * word)),
                  ptx::mul(high, widen_at<F32>(gains[piece], 2 * word + 1)));
        }
        if (kEmits) emit(start(first, piece), rows);
      }
    }
    if (kSquares) store_partials(squares);
  }

  // All loads are issued before any is used. None of x's is conditional, since the old value of a
  // skipped load would keep its registers live.
  DEVICE void load(int first, bool has_gains) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const u8* row = x + (i64)kSize * loaded_start(first, piece);
#pragma unroll
      for (int token = 0; token < kTokens; row += ++token < tokens ? x_stride : 0)
        values[piece][token].read(row);
    }
    if (!has_gains) load_gains(first);
    if (kRagged && norm.k % 8) clear_padding(first);
  }

  DEVICE void load_gains(int first) {
    if (norm.gain_type == kF32) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        gains[piece].read(norm.gain + 4ll * loaded_start(first, piece));
      return;
    }
    Words<16> narrow[kPieces];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      narrow[piece].read(norm.gain + 2ll * loaded_start(first, piece));
#pragma unroll
    for (int i = 0; i < 8 * kPieces; ++i)
      gains[i / 8].word[i % 8] =
          __float_as_uint(norm.gain_type == kF16 ? widen_at<F16>(narrow[i / 8], i % 8)
                                                 : widen_at<BF16>(narrow[i / 8], i % 8));
  }

  DEVICE void clear_padding(int first) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int left = norm.k - start(first, piece);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (i >= left) gains[piece].word[i] = 0;
#pragma unroll
      for (int word = 0; word < 2 * kSize; ++word) {
        const int bytes = left * kSize - 4 * word;
#pragma unroll
        for (Piece& row : values[piece])
          row.word[word] &= bytes >= 4 ? ~0u : bytes > 0 ? 0xffff : 0;
      }
    }
  }

  static DEVICE void round(Words<16>* operands, int word, float low, float high) {
    using Operand = typename Number::Operand;
    const u32 rounded = operands[0].word[word] = Operand::round(low, high);
    if constexpr (kTerms == 2)
      operands[1].word[word] = Operand::round(ptx::add(low, -Operand::widen(rounded)),
                                              ptx::add(high, -Operand::widen(rounded >> 16)));
  }

  DEVICE void store_partials(float (&squares)[kTokens]) const {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      squares[token] = warp_sum(squares[token]);
      if (threadIdx.x % kLanes == 0)
        partials[threadIdx.x / kLanes * kTokens + token] = squares[token];
    }
  }

  // Lane t gets the sum of token t's squares.
  DEVICE float total() const {
    const float* own = partials + math::min<int>(threadIdx.x % kLanes, kTokens - 1);
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < threads / kLanes; first += 8)
#pragma unroll
      for (int warp = first; warp < first + 8; ++warp)
        sum = ptx::add(sum, warp < threads / kLanes ? own[warp * kTokens] : 0);
    return sum;
  }
};
