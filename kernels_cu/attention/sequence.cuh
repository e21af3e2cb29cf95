// One sequence's part of a launch, for one KV head: where its rows, its tiles and its results are.
//
// The queries of a KV head are numbered by token, and then by their place in its group.
#pragma once
#include "attention/arguments.cuh"
#include "common/strided.cuh"

template <class V>
class Sequence {
 public:
  using Storage = typename V::Result::Storage;

  int start;   // The position of the first token.
  int tokens;  // The launch's last so many rows. Those before them are idle.

  DEVICE Sequence(const Attention& a, int index, int kv_head)
      : a(a), index(index), kv_head(kv_head), slot(a.seats ? a.seats[2 * index] : index) {
    const i64 given = read_id(a.starts + index * a.start_stride, a.start_bytes);
    const int padding = a.seats ? a.seats[2 * index + 1] : 0;
    const bool fits = given >= 0 && given <= a.context - (a.call_tokens - padding);
    start = fits ? given + math::max(a.first_token - padding, 0) : 0;
    is_lost = fits && a.pages.oldest && a.first_seen(start) < oldest();
    is_bad = is_lost || (!fits && given != -1);
    const int rows = math::min(a.first_token + a.tokens - padding, a.tokens);
    tokens = fits && !is_lost ? math::max(rows, 0) : 0;
  }

  DEVICE int end() const { return start + tokens; }
  DEVICE int queries() const { return tokens * a.group.value; }
  DEVICE int position(int query) const { return start + a.group.divide(query); }
  DEVICE int query_head(int query) const {
    return query + (kv_head - int(a.group.divide(query))) * a.group.value;
  }

  DEVICE u8* tile(int number) const {
    const i64 page = a.pages.offsets[(i64)slot * a.pages.slot_pages + u32(number) / kPageTiles];
    const i64 in_page = (i64)kv_head * a.pages.head_tiles + u32(number) % kPageTiles;
    return a.pages.base + page + in_page * V::Tile::kTileBytes;
  }

  // `number` counts queries for Q and the gate, and tokens for K and V.
  DEVICE const u8* find(const HeadArray& array, bool is_query, int number) const {
    const int token = first_row() + (is_query ? a.group.divide(number) : number);
    return array.data + index * array.sequence_stride + token * array.token_stride +
           (is_query ? query_head(number) : kv_head) * array.head_stride;
  }

  // Stores some of a query's result, given its sums: pairs of columns that lie kApart, from
  // `column` on. All loads of the gate come before the stores, which the compiler would not move
  // them past.
  template <int kApart, int kPairs>
  DEVICE void store(int query, int column, float (&sums)[kPairs][2], float total,
                    float peak) const {
    const float factor = __fdividef(1, total + sink_weight(query, peak));
    const u8* const gate = V::kGated ? find(a.gate, true, query) : nullptr;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int own = math::min(column + i / 2 * kApart, a.head - 2) + i % 2;
      sums[i / 2][i % 2] *= V::kGated ? factor * read_gate(gate + own * a.gate.stride) : factor;
    }
    Storage* const y = result(first_row(), query) + column;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (column + i * kApart >= a.head) continue;
      const auto [low, high] = sums[i];
      if constexpr (sizeof(Storage) == 2) *(u32*)(y + i * kApart) = V::Result::round(low, high);
      else *(Words<8>*)(y + i * kApart) = {{F32::round(low), F32::round(high)}};
    }
  }

  // A whole block calls this. Idle rows get zeros, or NaN if the start is bad. Here `first` counts
  // all of the launch's queries, the idle ones too.
  DEVICE void fill_idle_rows(int first, int count) const {
    const int end = math::min(first + count, (a.tokens - tokens) * a.group.value);
#pragma unroll 1
    for (int query = first + threadIdx.x / kLanes; query < end; query += blockDim.x / kLanes)
#pragma unroll 1
      for (int column = threadIdx.x % kLanes; column < a.head; column += kLanes)
        result(a.first_token, query)[column] = V::Result::round(is_bad ? not_a_number() : 0);
  }

  // One thread of each sequence calls this. Other blocks may read the old value or the new one:
  // both lead them to the same `is_lost`. A lost sequence stays so until it starts again from
  // position 0.
  DEVICE void note_oldest() const {
    if (!a.pages.oldest || !(is_lost || tokens)) return;
    const int kept = math::max(oldest(), end() - a.pages.ring_tokens);
    a.pages.oldest[slot] = is_lost ? a.context : kept;
  }

 private:
  const Attention& a;
  const int index, kv_head, slot;
  bool is_lost;  // Whether it has gone back to keys that its ring no longer holds.
  bool is_bad;

  DEVICE int oldest() const { return math::min(+*(volatile int*)(a.pages.oldest + slot), start); }
  DEVICE int first_row() const { return a.first_token + a.tokens - tokens; }

  // A sink is one more score in the softmax's total, with no value.
  DEVICE float sink_weight(int query, float peak) const {
    if (a.sinks.type == kAbsent) return 0;
    float sink[1];
    a.sinks.read(sink, [&](int) { return a.sinks.at(query_head(query)); });
    return exp2f(sink[0] * kLog2E - peak);
  }

  static DEVICE float read_gate(const u8* gate) {
    return sigmoid(V::Input::widen(*(const typename V::Input::Storage*)gate));
  }

  DEVICE Storage* result(int from_row, int query) const {
    const u32 row = index * a.call_tokens + from_row + a.group.divide(query);
    const u32 head =
        row * a.kv_heads * a.group.value + query_head(query);  // There are 2^30 at most.
    return (Storage*)a.y + (u64)head * u32(a.head);
  }
};
