// What differs between generations of cards: how tiles reach shared memory, and whether
// consecutive kernels overlap.
//
// fetch_tiles() is called by a whole warp. It fills the ring's slot with `count` tiles, one after
// another, where lane i names tile i. `once` says that no other block
// will read them.
#pragma once
#include "format/format.cuh"
#include "pipeline/pipeline.cuh"

// sm_80 and later.
struct Ampere {
  static constexpr bool kClusters = false, kBoxes = false;
  static constexpr int kFetchArrivals = kLanes;

  static DEVICE void publish_barriers() {}
  static DEVICE void let_next_kernel_start() {}
  static DEVICE void wait_for_previous_kernel() {}

  template <class Format>
  static DEVICE void fetch_tiles(const Ring& ring, int lane, int count, TileSource tile,
                                 bool once) {
    for (int i = 0; i < count; ++i) {
      const Shared to = ring.data() + i * Format::kTileBytes;
      const u8* codes = (const u8*)__shfl_sync(~0u, (u64)tile.codes, i);
      if constexpr (Format::kSharedFields) {
        const u8* fields = (const u8*)__shfl_sync(~0u, (u64)tile.fields, i);
        copy<Format::kCodeBytes>(to, codes, lane);
        copy<Format::kFieldBytes>(to + Format::kCodeBytes, fields, lane);
      } else {
        copy<Format::kTileBytes>(to, codes, lane);
      }
    }
    ptx::arrive_after_copies(ring.full());
  }

  template <int kBytes>
  static DEVICE void copy(Shared to, const u8* from, int lane) {
#pragma unroll
    for (int at = 0; at < kBytes; at += 16 * kLanes)
      if (at + 16 * kLanes <= kBytes || at + 16 * lane < kBytes)
        ptx::copy_async(to + 16 * lane + at, from + 16 * lane + at);
  }
};

// sm_90 and later.
struct Hopper {
  static constexpr bool kClusters = true, kBoxes = true;
  static constexpr int kFetchArrivals = 1;

  static DEVICE void publish_barriers() { ptx::fence_async(); }
  static DEVICE void let_next_kernel_start() { ptx::let_next_kernel_start(); }
  static DEVICE void wait_for_previous_kernel() { ptx::wait_for_previous_kernel(); }

  template <class Format>
  static DEVICE void fetch_tiles(const Ring& ring, int lane, int count, TileSource tile,
                                 bool once) {
    if (lane == 0) ptx::arrive_expecting(ring.full(), count * Format::kTileBytes);
    __syncwarp();
    if (lane >= count) return;
    const Shared to = ring.data() + lane * Format::kTileBytes;
    if constexpr (Format::kSharedFields) {
      ptx::copy_bulk(to, tile.codes, Format::kCodeBytes, ring.full(), once);
      ptx::copy_bulk(to + Format::kCodeBytes, tile.fields, Format::kFieldBytes, ring.full(), once);
    } else {
      ptx::copy_bulk(to, tile.codes, Format::kTileBytes, ring.full(), once);
    }
  }
};
