"""Attention against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuqmv._models.attention import Heads
from tests.emulator import Emulator
from tests.support import CARDS
from tests.support.attention import attend, check_attention


def near(*edges):
    return st.sampled_from([edge + step for edge in edges for step in (-3, -1, 0, 1)])


# A tile, a stage, a round of six warps, a block of queries, a chunk, and two chunks.
LENGTHS = near(4, 16, 32, 64, 96, 128, 192, 384)
HEADS = st.builds(
    Heads,
    st.integers(1, 2),
    st.sampled_from([1, 3, 4, 7]),
    st.sampled_from([64, 80, 128]),
    st.booleans(),
)


@settings(max_examples=25)
@given(
    heads=HEADS,
    first=LENGTHS,
    more=st.lists(st.integers(1, 5) | near(16), min_size=1, max_size=3),
    window=st.just(1 << 20) | near(4, 16, 64),
    normed=st.booleans(),
)
def test_lengths_round_every_edge(device, heads, first, more, window, normed):
    if device.name == "emulator" and first > 200:
        heads = heads._replace(kv_heads=1, group=1)
    check_attention(device, heads, [first, *more], window=window, normed=normed)


@pytest.mark.parametrize("window", [1 << 20, 500, 20])
def test_a_tokens_bits_do_not_depend_on_its_step(device, window):
    """Across the edge at which the context gets one more split."""
    heads = Heads(1, 1 if device.name == "emulator" else 7, 64, False)
    results = [attend(device, heads, [765, *steps], window) for steps in ([1] * 6, [4, 2])]
    assert results[0].tobytes() == results[1].tobytes()
    check_attention(device, heads, [765, 3, 3], window=window)


@pytest.mark.parametrize("size", [64, 128])
def test_a_context_that_goes_round_all_splits(gpu, size):
    check_attention(gpu, Heads(12, 1, size, True), [1024, 1024, 1024, 1200, 1, 4])


@pytest.mark.parametrize("card", [80, 86, 120])
def test_other_cards(card):
    emulator = Emulator()
    emulator.facts = CARDS[card]._replace(processors=2)
    check_attention(emulator, Heads(1, 1, 128, False), [530, 2])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (")) >= window)", ")) > window)"),
        ("if (first_query == 0) put(", "if (false) put("),
        ("const int left = kMasked ?", "const int left = false ?"),
    ],
)
def test_a_planted_fault_is_noticed(old, new):
    emulator = Emulator(lambda text: text.replace(old, new))
    with pytest.raises(AssertionError, match=r"0\.012"), np.errstate(invalid="ignore"):
        check_attention(emulator, Heads(1, 2, 64, False), [2, 3, 1], window=4)
