// What differs between generations of cards: how tiles reach shared memory, and whether
// there is PDL.
//
// fetch_tiles() is called by a whole warp. It fills the pipeline's stage with `count` tiles, one
// after another, where lane i gives the source of tile i. `once` says that no other block will read
// them.
#pragma once
#include "format/format.cuh"
#include "pipeline/pipeline.cuh"

// sm_80 and later.
struct Ampere {
  static constexpr bool kClusters = false;
  static constexpr int kFetchArrivals = kLanes;

  static DEVICE void publish_barriers() {}
  static DEVICE void pdl_launch_dependents() {}
  static DEVICE void pdl_wait() {}
  static DEVICE void acquire_settled() {}

  template <class Format>
  static DEVICE void fetch_tiles(const Pipeline& pipeline, int lane, int count, TileSource tile,
                                 bool once) {
    for (int i = 0; i < count; ++i) {
      const Shared to = pipeline.data() + i * Format::kTileBytes;
      const u8* codes = (const u8*)__shfl_sync(~0u, (u64)tile.codes, i);
      if constexpr (Format::kSharedFields) {
        const u8* fields = (const u8*)__shfl_sync(~0u, (u64)tile.fields, i);
        copy<Format::kCodeBytes>(to, codes, lane);
        copy<Format::kFieldBytes>(to + Format::kCodeBytes, fields, lane);
      } else {
        copy<Format::kTileBytes>(to, codes, lane);
      }
    }
    ptx::arrive_after_copies(pipeline.full());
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
  static constexpr bool kClusters = true;
  static constexpr int kFetchArrivals = 1;

  static DEVICE void publish_barriers() { ptx::fence_async(); }
  static DEVICE void pdl_launch_dependents() { ptx::pdl_launch_dependents(); }
  static DEVICE void pdl_wait() { ptx::pdl_wait(); }

  // A kernel that waits before it lets the next one start settles all earlier kernels' writes: they
  // are performed by the time that the next one runs. But CUDA promises to make them visible only
  // to a grid that has waited. So a kernel that reads them before its own wait first drops what its
  // SM may have cached, with this fence.
  static DEVICE void acquire_settled() { __threadfence(); }

  template <class Format>
  static DEVICE void fetch_tiles(const Pipeline& pipeline, int lane, int count, TileSource tile,
                                 bool once) {
    // A release does not wait for the consumer's loads. Later loads and stores stay behind them,
    // but TMA would overtake them without this fence.
    ptx::fence_async();
    if (lane == 0) ptx::arrive_expecting(pipeline.full(), count * Format::kTileBytes);
    __syncwarp();  // The barrier must expect the bytes before any lane's copy brings them.
    if (lane >= count) return;
    const Shared to = pipeline.data() + lane * Format::kTileBytes;
    if constexpr (Format::kSharedFields) {
      ptx::tma_load_bulk(to, tile.codes, Format::kCodeBytes, pipeline.full(), once);
      ptx::tma_load_bulk(to + Format::kCodeBytes, tile.fields, Format::kFieldBytes, pipeline.full(),
                         once);
    } else {
      ptx::tma_load_bulk(to, tile.codes, Format::kTileBytes, pipeline.full(), once);
    }
  }
};
