"""The constants of the cost model, which predicts a plan's time in nanoseconds.

They are fitted to an H100: `python -m benchmarks.fit` refits them. Only the order of a problem's
plans matters. On other cards the model takes their own memory bandwidth and number of SMs, and the
H100's other constants.
"""

from typing import NamedTuple

from cuqmv._runtime.facts import Facts

_USABLE_SHARE_OF_PEAK = 0.93966  # An H100 reads 3150 of its 3352 bytes in a nanosecond.
_SOFTNESS = 6


class FewRowsCosts(NamedTuple):
    """The costs of a matvec of up to 8 rows."""

    tile_ns: float = 40  # A tile takes this much of the SM's issue slots.
    shift_ns: float = 0.34  # A format with a shift adds this for each row and group of a tile.
    table_share: float = 1.35  # A table of integers multiplies a tile's time by this.
    float_table_share: float = 1.8  # A table of floats multiplies it by this.
    round_ns: float = 290  # This is the fixed part of a round's latency.
    round_tiles: float = 4  # A round's latency also includes the time of this many tiles.
    in_flight_bytes: float = 2750  # With this many in flight per SM, DRAM is idle half the time.
    sm_bytes_per_ns: float = 38  # One SM cannot fetch faster than this.
    x_phase_ns: float = 2200  # One trip round the pipeline of x takes at least this long.
    x_stall_ns: float = 22  # Waiting for x costs this, times a block's k tiles over its strips.
    x_stall_row_ns: float = 1.3  # Each row of x adds this to x_stall_ns.
    start_ns: float = 60  # A block that takes no turns needs this long to set itself up.
    consumer_ns: float = 290  # Each consumer warp adds this to the set-up.
    routed_consumer_ns: float = 110  # It adds only this if the block must wait for its ids anyway.
    split_in_turn_ns: float = 90  # Split-K costs this in a kernel that takes turns.
    split_with_pdl_ns: float = 250  # It costs this in any other kernel with PDL.
    split_ns: float = 1000  # It costs this without PDL.
    strip_ns: float = 27  # The epilogue costs this for each strip.
    split_strip_ns: float = 51  # It costs this for each strip with split-K.
    paired_share: float = 0.97  # Two blocks on one SM take this share of their working times' sum.
    grouping_ns: float = 6000  # Sorting a few rows by expert costs this, lost overlap included.
    grouped_tile_ns: float = 48  # This is the grouped matvec's tile_ns.
    grouped_start_ns: float = 1500  # Its first and last rounds add this.


class ManyRowsCosts(NamedTuple):
    """The costs of a matvec of 9 to 16 rows. The names mean what they do in FewRowsCosts."""

    tile_ns: float = 82
    round_ns: float = 150
    shift_round_ns: float = 220  # A format with a shift adds this to each round.
    refill_ns: float = 1350  # Refilling a stage of weights takes this long.
    sm_bytes_per_ns: float = 51
    x_phase_ns: float = 2000
    x_stall_ns: float = 40
    consumer_ns: float = 170
    split_in_turn_ns: float = 75
    split_with_pdl_ns: float = 575
    split_ns: float = 915
    strip_ns: float = 120


class GemmCosts(NamedTuple):
    pairs_instructions: float = 368  # A warp needs this many to dequantize a tile in 16-bit pairs.
    floats_instructions: float = 488  # It needs this many to do so in float32.
    wide_instructions: float = 76.8  # Codes of over 4 bits add this many.
    group_instructions: float = 7.07  # Each group of a tile adds this many.
    bare_instructions: float = 254  # This replaces the first two in gemm/bare_loop.cuh.
    factored_instructions: float = 287  # This replaces them in gemm/factored.cuh.
    offset_instructions: float = 152  # There, an offset adds this many.
    float_format_instructions: float = 150  # This is the total for a tile of 16-bit floats.
    instruction_ns: float = 0.164
    # Few consumers hide latency badly: dequantizing slows by this over their number squared.
    half_speed_warps_squared: float = 11.2
    bare_warps_squared: float = 27.5  # The bare loop slows more, since it waits for each group.
    routed_share: float = 1.27  # With experts, dequantizing takes this many times as long.
    wgmma_row_ns: float = 1.03  # A tile's wgmmas take this long for each row of x.
    wgmma_stolen_row_ns: float = 0.536  # They also delay the dequantizing by this for each row.
    mma_row_ns: float = 1.35  # With mma.sync, a tile takes this long for each row.
    mma_load_row_ns: float = 0.693  # Loading that row takes this long, shared by a warp's strips.
    k_tile_ns: float = 69.3  # The barriers of a k tile take this long.
    refill_ns: float = 500  # A warp with a single stage of weights waits this long for each refill.
    cp_async_bytes_per_ns: float = 34.4  # One SM's threads cannot fetch faster than this.
    tma_bytes_per_ns: float = 129  # This is L2's bandwidth, over the number of SMs.
    # A slice saves this share of the time of the strips that it leaves out.
    slice_saving: float = 0.73
    store_ns: float = 1.13  # Storing from registers costs this for each strip and row.
    reduction_ns: float = 669  # This is the fixed cost of a split-K reduction in shared memory.
    # The reduction adds this for each strip, row and warp that splits its K.
    reduced_ns: float = 2.63
    local_saving_ns: float = 2.03  # Sums that stay in their own block cost this much less.
    # Without PDL, placing each further block of a cluster costs this.
    cluster_block_ns: float = 244
    adding_ns: float = 2500  # Without clusters, the kernel that adds the partial sums costs this.
    partial_ns: float = 3.04  # That kernel adds this for each strip and row.
    # With split-K, each further wave needs this long to start its blocks.
    new_block_ns: float = 1810
    stream_k_ns: float = 2400  # This is the fixed cost of handing sums over in stream-K.
    handed_ns: float = 1  # It adds this for each strip and row.
    handover_ns: float = 334  # This is lost if some blocks of the next kernel cannot start early.
    late_ns: float = 1090  # This is lost too, times the share of those blocks that start late.


class Costs(NamedTuple):
    few_rows: FewRowsCosts = FewRowsCosts()
    many_rows: ManyRowsCosts = ManyRowsCosts()
    gemm: GemmCosts = GemmCosts()


COSTS = Costs()


def reading_time(size: float, facts: Facts) -> float:
    return size / round(_USABLE_SHARE_OF_PEAK * facts.peak_bytes_per_ns)


def at_once(*times: float) -> float:
    """A soft maximum: work that overlaps takes a little longer than its slowest part."""
    return float(sum(time**_SOFTNESS for time in times) ** (1 / _SOFTNESS))
