// One sequence's part of a launch, for one KV head: where its rows, its tiles and its results are.
//
// The queries of a KV head are numbered by token, and then by their place in its group.
#pragma once
#include "attention/arguments.cuh"
#include "common/strided.cuh"

template <class V>
class Sequence {
 public:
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

  // A sink is one more score in the softmax's total, with no value.
  DEVICE float with_sink(float total, float peak, int query) const {
    if (a.sinks.type == kAbsent) return total;
    float sink[1];
    a.sinks.read(sink, [&](int) { return a.sinks.at(query_head(query)); });
    return total + exp2f(sink[0] * kLog2E - peak);
  }

  // Where one query's result goes, in pairs of columns.
  struct Output {
    using Storage = typename V::Result::Storage;
    Storage* y;
    const u8* gate;
    int gate_stride;

    DEVICE void store(int column, float first, float second) const {
      if constexpr (V::kGated) first *= sigmoid(column), second *= sigmoid(column + 1);
      if constexpr (sizeof(Storage) == 2) *(u32*)(y + column) = V::Result::round(first, second);
      else *(Words<8>*)(y + column) = {{F32::round(first), F32::round(second)}};
    }

    DEVICE float sigmoid(int column) const {
      const auto bits = *(const typename V::Input::Storage*)(gate + column * gate_stride);
      return __fdividef(1, 1 + __expf(-V::Input::widen(bits)));
    }
  };

  DEVICE Output output(int query) const {
    return {result(first_row(), query), V::kGated ? find(a.gate, true, query) : nullptr,
            a.gate.stride};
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
    const int kept = math::max(oldest(), start + tokens - a.pages.ring_tokens);
    a.pages.oldest[slot] = is_lost ? a.context : kept;
  }

 private:
  const Attention& a;
  const int index, kv_head, slot;
  bool is_lost;  // Whether it has gone back to keys that its ring no longer holds.
  bool is_bad;

  DEVICE int oldest() const { return math::min(+*(volatile int*)(a.pages.oldest + slot), start); }
  DEVICE int first_row() const { return a.first_token + a.tokens - tokens; }

  DEVICE typename Output::Storage* result(int from_row, int query) const {
    const u32 row = index * a.call_tokens + from_row + a.group.divide(query);
    const u32 head =
        row * a.kv_heads * a.group.value + query_head(query);  // There are 2^30 at most.
    return (typename Output::Storage*)a.y + (u64)head * u32(a.head);
  }
};
