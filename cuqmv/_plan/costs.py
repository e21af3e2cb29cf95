"""The constants of the cost model, which predicts a plan's time in nanoseconds.

They are fitted to an H100: `python -m benchmarks.fit` refits them. Only the order of a problem's
plans matters. Other cards bring their own memory bandwidth and SMs, and borrow the rest.
"""

from typing import NamedTuple

from cuqmv._runtime.facts import Facts

_USABLE_SHARE_OF_PEAK = 0.93966  # An H100 reads 3150 of its 3352 bytes in a nanosecond.
_SOFTNESS = 6


class FewRowsCosts(NamedTuple):
    """A matvec of up to 8 rows."""

    tile_ns: float = 40  # A tile's share of the SM's instruction slots,
    shift_ns: float = 0.34  # and more for each row and group, if the format has a shift.
    table_share: float = 1.35  # A table of integers takes so much longer,
    float_table_share: float = 1.8  # and one of floats.
    round_ns: float = 290  # A round's latency,
    round_tiles: float = 4  # and so many tiles' shares more.
    in_flight_bytes: float = 2750  # With so many on their way, the memory idles half of the time.
    sm_bytes_per_ns: float = 38  # The most that one SM fetches.
    x_phase_ns: float = 2200  # Once round the pipeline of x.
    x_stall_ns: float = 22  # A wait for x, for each k tile over the strips that share it,
    x_stall_row_ns: float = 1.3  # and more for each row.
    start_ns: float = 60  # Setting up a block that takes no turns,
    consumer_ns: float = 290  # and more for each consumer,
    routed_consumer_ns: float = 110  # or so much, if the block has to wait for its ids anyway.
    split_in_turn_ns: float = 90  # Split-K, in a kernel that takes turns,
    split_with_pdl_ns: float = 250  # in another with PDL,
    split_ns: float = 1000  # and in one without.
    strip_ns: float = 27  # Finishing a strip,
    split_strip_ns: float = 51  # and the same with split-K.
    paired_share: float = 0.97  # Of their time, what routed blocks take when two share an SM.
    grouping_ns: float = 6000  # Sorting a few rows by expert, and the overlap that it loses.
    grouped_tile_ns: float = 48  # In the grouped matvec: a tile,
    grouped_start_ns: float = 1500  # and the first and the last round.


class ManyRowsCosts(NamedTuple):
    """A matvec of 9 to 16 rows. A name means what it does for few rows."""

    tile_ns: float = 82
    round_ns: float = 150
    shift_round_ns: float = 220  # More for a round, if the format has a shift.
    refill_ns: float = 1350  # Filling a stage of weights again.
    sm_bytes_per_ns: float = 51
    x_phase_ns: float = 2000
    x_stall_ns: float = 40
    consumer_ns: float = 170
    split_in_turn_ns: float = 75
    split_with_pdl_ns: float = 575
    split_ns: float = 915
    strip_ns: float = 120


class GemmCosts(NamedTuple):
    pairs_instructions: float = 368  # A warp's, to dequantize a tile in 16-bit pairs,
    floats_instructions: float = 488  # or in float32,
    wide_instructions: float = 76.8  # and more for codes of over 4 bits,
    group_instructions: float = 7.07  # and for each group.
    bare_instructions: float = 254  # The first two, for codes that stay bare.
    factored_instructions: float = 287  # The same with a factor left out,
    offset_instructions: float = 152  # and more for an offset.
    float_format_instructions: float = 150  # All of them, for a tile of 16-bit floats.
    instruction_ns: float = 0.164
    half_speed_warps_squared: float = 11.2  # Few consumers cannot hide their latencies.
    bare_warps_squared: float = 27.5  # That loop waits for each group.
    routed_share: float = 1.27  # Of that time, with experts.
    wgmma_row_ns: float = 1.03  # A tile's wgmma, for each row,
    wgmma_stolen_row_ns: float = 0.536  # and what it takes from the dequantizing beside it.
    mma_row_ns: float = 1.35  # A tile's mma.sync, for each row,
    mma_load_row_ns: float = 0.693  # and loading that row, which a warp's strips share.
    k_tile_ns: float = 69.3  # The barriers of a k tile.
    refill_ns: float = 500  # Filling a warp's only stage of weights again.
    cp_async_bytes_per_ns: float = 34.4  # The most that one SM's threads fetch.
    tma_bytes_per_ns: float = 129  # L2's bandwidth, over the number of SMs.
    slice_saving: float = 0.73  # Of the time of the strips that a slice leaves out.
    store_ns: float = 1.13  # For each strip and row, from registers.
    reduction_ns: float = 669  # Meeting in a reduction,
    reduced_ns: float = 2.63  # and more for each strip, row and warp that shares it,
    local_saving_ns: float = 2.03  # less this for the share that stays in its block.
    cluster_block_ns: float = 244  # Placing each further block of a cluster, without PDL.
    adding_ns: float = 2500  # With no clusters: the kernel that adds the partial sums,
    partial_ns: float = 3.04  # and more for each strip and row.
    new_block_ns: float = 1810  # With split-K, each further wave has blocks of its own to start.
    handover_ns: float = 334  # If the next kernel does not find room for all its blocks,
    late_ns: float = 1090  # and more, times the share of them that start late.


class Costs(NamedTuple):
    few_rows: FewRowsCosts = FewRowsCosts()
    many_rows: ManyRowsCosts = ManyRowsCosts()
    gemm: GemmCosts = GemmCosts()


COSTS = Costs()


def reading_time(size: float, facts: Facts) -> float:
    return size / round(_USABLE_SHARE_OF_PEAK * facts.peak_bytes_per_ns)


def at_once(*times: float) -> float:
    """Things that happen at once take a little longer than the slowest."""
    return float(sum(time**_SOFTNESS for time in times) ** (1 / _SOFTNESS))
