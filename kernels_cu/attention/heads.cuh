// The way from a head of Q, K or V, through its norm and RoPE, to the 16-bit operands of an mma.
#pragma once
#include "attention/sequence.cuh"

// A few lanes hold one head, as pairs of columns: first those that RoPE turns together, and then
// the neighbours among the rest. The gain, RoPE and the scale are one 2 x 2 matrix for each pair.
// Those matrices do not depend on the head's values, so they can be ready before these exist, and
// can serve several heads at one position.
template <class V>
class Head {
 public:
  static constexpr int kHeadLanes = math::max(V::kHead / 16, 8), kWarpHeads = kLanes / kHeadLanes;

  // A whole warp calls this.
  DEVICE Head(const Attention& a, Role role, int position)
      : a(a),
        role(role),
        stride(a.inputs[role].stride),
        is_normed(a.norms[role].is_applied),
        eps(a.norms[role].eps) {
    const int turned = role == kValue ? 0 : a.rotation.pairs;
    const int apart = a.rotation.interleaved ? 0 : turned;
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      columns[i] = pair(i) < apart ? pair(i) : 2 * pair(i);
      columns[i + 1] = columns[i] + (pair(i) < apart ? apart : 1);
    }
    float cos_sin[kValues];
    find_angles(cos_sin, position);
    const float scale = role == kQuery ? a.scale * kLog2E : 1;
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      to_own[i] = to_own[i + 1] = pair(i) < turned ? scale * cos_sin[i] : scale;
      to_mate[i] = pair(i) < turned ? scale * cos_sin[i + 1] : 0, to_mate[i + 1] = -to_mate[i];
    }
    if (is_normed && role != kValue) apply_gain(a.norms[role].gain);
  }

  // A whole warp calls this. `place` gives the offset at which write() is to put a column. With
  // kEarly, all offsets are worked out now, which the compiler would put off until they are used.
  template <bool kEarly, class Place>
  DEVICE void aim(const u8* source, Place place) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      sources[i] = (is_in_head(i) ? columns[i] : 0) * stride, targets[i] = place(columns[i]);
      if (kEarly) sources[i] = ptx::keep(sources[i]), targets[i] = ptx::keep(targets[i]);
    }
    from = kEarly ? ptx::keep(source) : source;
  }

  // A whole warp calls this.
  DEVICE void read() {
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {  // With no branch, so that all loads go out at once.
      const auto* at = (const typename V::Input::Storage*)(from + sources[i]);
      values[i] = V::Input::widen(is_in_head(i) ? *at : 0);
    }
    if (a.norms[kQuery].is_applied | a.norms[kKey].is_applied | a.norms[kValue].is_applied)
      normalize(values);
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float first = mix(values, i), second = mix(values, i + 1);
      words[i / 2] = role == kValue ? BF16::round(first, second) : F16::round(first, second);
    }
  }

  DEVICE void write(u8* to) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) *(u16*)(to + targets[i]) = words[i / 2] >> 16 * (i % 2);
  }

 private:
  static constexpr int kValues = V::kHead / kHeadLanes;  // Values 2 * j and 2 * j + 1 are a pair.

  const Attention& a;
  const Role role;
  // The compiler would otherwise hoist every address of an angle or a gain out of a loop, and
  // spill.
  const int lane = ptx::keep(threadIdx.x) % kHeadLanes;
  const u8* from;
  const int stride;
  const bool is_normed;
  const float eps;
  int columns[kValues], sources[kValues];
  u32 targets[kValues];
  float to_own[kValues], to_mate[kValues];  // What a value adds to its column, and to its mate's.
  u32 words[kValues / 2];

  DEVICE int pair(int i) const { return i / 2 * kHeadLanes + lane; }
  DEVICE bool is_in_head(int i) const { return pair(i) < a.head / 2; }

  DEVICE float mix(const float (&values)[kValues], int i) const {
    return ptx::fma(values[i], to_own[i], ptx::mul(values[i ^ 1], to_mate[i ^ 1]));
  }

  DEVICE void find_angles(float (&cos_sin)[kValues], u32 position) const {
    const Rotation& r = a.rotation;
    const auto own = [&](int i) { return math::min<u32>(pair(i), r.pairs - 1); };
    if (r.frequencies) {
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        // Whole turns overflow and drop out, which leaves an exact angle from -pi to pi.
        const float angle = int(r.frequencies[own(i)] * position >> 32) * 0x1.921fb6p-30f;
        cos_sin[i] = r.magnitude * __cosf(angle), cos_sin[i + 1] = r.magnitude * __sinf(angle);
      }
    } else if (r.pairs) {
      const i64 row = position * r.position_stride;
      r.cos_sin.read(cos_sin,
                     [&](int i) { return r.cos_sin.at(own(i)) + (row + i % 2 * r.sin_offset); });
    }
  }

  DEVICE void apply_gain(const FloatVector gain) {
    float gains[kValues];
    gain.read(gains, [&](int i) { return gain.at(is_in_head(i) ? columns[i] : 0); });
#pragma unroll
    for (int i = 0; i < kValues; ++i) to_own[i] *= gains[i], to_mate[i] *= gains[i];
  }

  DEVICE void normalize(float (&values)[kValues]) const {
    float squares = 0;
#pragma unroll
    for (float value : values) squares += value * value;
#pragma unroll
    for (int distance = 1; distance < kHeadLanes; distance *= 2)
      squares += __shfl_xor_sync(~0u, squares, distance);
    const float factor = is_normed ? rsqrtf(__fdividef(squares, a.head) + eps) : 1;
#pragma unroll
    for (float& value : values) value = ptx::mul(value, factor);
  }
};
