"""The gated delta net, against a recurrence in float64."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cuqmv._plan.delta import STEP_TOKENS, TENTATIVE_TOKENS, DeltaLayout, why_unsupported
from cuqmv._runtime.device import CPU
from cuqmv._runtime.imitation import imitate
from tests.emulator import Emulator
from tests.support.delta import Net, columns, random_text, random_weights, reference

SMALL = DeltaLayout(2, 4, 32, 32, 4, is_tiled=True)
REAL = DeltaLayout(1, 2, 128, 128, 4, is_tiled=True)


def check(y, expected, device):
    """Each row by itself. Rounding to bfloat16 once leaves 55 dB, and a prompt rounds thrice."""
    signal, noise = (np.sum(a**2, axis=-1) for a in (expected, y - expected))
    decibels = 10 * np.log10(signal / noise)
    assert decibels.min() > (80 if device is CPU else 42)
    assert np.median(decibels) > (100 if device is CPU else 48)


@settings(max_examples=12)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 3, 4, 5, 31, 32, 33, 64, 65]), min_size=1, max_size=5),
    padding=st.sampled_from([0, 1, 3, 40]),
    rates=st.sampled_from([(1e-3, 3), (1e-9, 1e-5), (10, 1e6)]),
    is_tiled=st.booleans(),
)
@example(lengths=[3, 4, 3, 161, 1, 5], padding=3, rates=(1e-3, 3), is_tiled=False)
def test_passes_of_any_length(device, lengths, padding, rates, is_tiled):
    layout = SMALL._replace(is_tiled=is_tiled)
    net, text = (
        Net(device, layout, random_weights(layout, rates)),
        random_text(layout, sum(lengths)),
    )
    check(net.read_in_passes(text, lengths, padding), reference(layout, net.weights, text), device)


@pytest.mark.parametrize("layout", [REAL, DeltaLayout(1, 3, 64, 96, 4, is_tiled=False)], ids=str)
def test_other_sizes(device, layout):
    net, text = Net(device, layout), random_text(layout, 52)
    y = net.read_in_passes(text, [2, 4, 3, 38, 1, 4])
    check(y, reference(layout, net.weights, text), device)


def test_a_card_with_pdl_and_little_shared_memory():
    """There a step needs more than half of an SM's."""
    emulator = Emulator()
    emulator.facts = imitate(emulator.facts, "sm_120")
    net, text = Net(emulator, REAL), random_text(REAL, 3)
    check(net.read_in_passes(text, [3]), reference(REAL, net.weights, text), emulator)


def repeated_keys(text, weights):
    """Each token then undoes most of the last one's update."""
    keys = slice(2 * SMALL.key_heads * SMALL.key_size)
    text[:, keys] = text[0, keys]
    text[:, columns(SMALL)[2]] += 4


def huge_values(text, weights):
    weights["conv"][-SMALL.value_heads * SMALL.value_size :] *= 1e9


def values_of_all_sizes(text, weights):
    values = weights["conv"][-SMALL.value_heads * SMALL.value_size :]
    values *= np.resize([1e-30, 1e6, 1], (len(values), 1))
    weights["gain"] /= np.resize([1, 1e3], SMALL.value_size)


def a_huge_state_that_is_forgotten(text, weights):
    text[:20, 2 * SMALL.key_heads * SMALL.key_size : SMALL.channels] *= 1e12
    text[40, columns(SMALL)[3]] = 1e30


def zeros_at_first(text, weights):
    text[:40, : SMALL.channels] = 0


@pytest.mark.parametrize(
    "change",
    [
        repeated_keys,
        huge_values,
        values_of_all_sizes,
        a_huge_state_that_is_forgotten,
        zeros_at_first,
    ],
)
def test_hard_inputs(device, change):
    text, weights = random_text(SMALL, 110), random_weights(SMALL, (1e-6, 0.1))
    change(text, weights)
    y = Net(device, SMALL, weights).read_in_passes(text, [70, 4, 1, 35])
    expected = reference(SMALL, weights, text)
    live = expected.any(axis=1)
    assert not y[~live].any()
    check(y[live], expected[live], device)


@settings(max_examples=8)
@given(data=st.data(), prompt=st.sampled_from([0, 6]))
def test_going_back_leaves_the_bits_of_plain_steps(device, data, prompt):
    text, wrong = random_text(SMALL, 70), random_text(SMALL, STEP_TOKENS, seed=1)
    plain, net = Net(device, SMALL), Net(device, SMALL)
    if prompt:
        plain.read(text[:prompt]), net.read(text[:prompt])
    earliest = right = prompt  # The net can go back to the first, and is right up to the second.
    found = []
    for _ in range(10):
        start = right - data.draw(st.integers(0, right - earliest))
        tokens = data.draw(st.integers(1, STEP_TOKENS))
        kept, rows = data.draw(st.integers(0, tokens)), data.draw(st.integers(tokens, STEP_TOKENS))
        is_tentative = data.draw(st.booleans()) and start + tokens <= earliest + TENTATIVE_TOKENS
        guessed = np.concatenate([text[start : start + kept], wrong[kept:tokens]])
        found += enumerate(net.read(guessed, start, rows, is_tentative=is_tentative)[:kept], start)
        earliest, right = earliest if is_tentative else start, start + kept
    end = max([right, *(position + 1 for position, _ in found)])
    expected = {}
    for position in range(prompt, end + 1):
        if position == right:
            plain.ask("keep", 0, right)
        expected[position] = plain.read(text[position : position + 1], position)[0]
    for position, row in found:
        np.testing.assert_array_equal(row, expected[position])
    plain.ask("resume", 0, right)
    np.testing.assert_array_equal(*(each.read(text[right:][:9], right) for each in (plain, net)))


def test_tentative_steps_go_back_from_their_limit(device):
    text, wrong, net = random_text(SMALL, 20), random_text(SMALL, 4, seed=1), Net(device, SMALL)
    expected = Net(device, SMALL).read_in_passes(text, [4] * 5)
    for start in range(12):  # The matrix is written back at some of these.
        np.testing.assert_array_equal(net.read(text[start : start + 1], start)[0], expected[start])
        net.read(wrong[:3], start + 1, is_tentative=True)
        net.read(wrong, start + TENTATIVE_TOKENS - 4, is_tentative=True)


@pytest.mark.parametrize("rows", [4, 40])
def test_sequences_of_a_batch_are_independent(device, rows):
    texts = {slot: random_text(SMALL, 50, seed=slot) for slot in (5, 0, 63, 2)}
    together, alone = Net(device, SMALL), Net(device, SMALL)
    starts = dict.fromkeys(texts, 0)
    for lengths in (rows, 0, 1, 3), (1, 2, 0, rows), (2, 2, 2, 2):
        sequences = {
            slot: (starts[slot], text[starts[slot] :][:length]) if length else (-1, text[:1])
            for (slot, text), length in zip(texts.items(), lengths, strict=True)
        }
        results = together.read_many(sequences, rows)
        for (slot, (start, text)), y in zip(sequences.items(), results, strict=True):
            if start != -1:
                np.testing.assert_array_equal(y, alone.read(text, start, rows, slot))
                starts[slot] += len(text)
                check(y, reference(SMALL, alone.weights, texts[slot])[start:][: len(y)], device)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("start", [5, 12])
def test_a_start_that_cannot_be_reached(device, start, rows):
    net, text = Net(device, SMALL), random_text(SMALL, 11)
    net.read_in_passes(text, [9, 2])
    if device is CPU:
        with pytest.raises(
            ValueError, match=f"the start is {start}; it must be 0, or from 9 to 11"
        ):
            net.read(text[:rows], start)
    else:
        assert np.isnan(net.read(text[:rows], start)).all()
    check(net.read(text[:rows]), reference(SMALL, net.weights, text[:rows]), device)


def test_a_snapshot_lasts_until_its_text_is_replaced(device):
    net, text = Net(device, SMALL), random_text(SMALL, 30)
    net.read_in_passes(text, [9, 2])
    net.ask("keep", 0, 11)
    expected = net.read(text[11:], 11)
    assert [p for p in range(31) if net.ask("can_resume", 0, p)] == [0, 11]
    assert not net.ask("can_resume", 1, 11)
    for _ in range(2):
        net.ask("resume", 0, 11)
        np.testing.assert_array_equal(net.read(text[11:], 11), expected)
    net.read(text[1:])
    assert not net.ask("can_resume", 0, 11)
    net.ask("keep", 0, 29)
    net.ask("release", 0)
    assert not net.ask("can_resume", 0, 29)


def test_a_long_text_does_not_drift(library):
    layout, tokens = DeltaLayout(1, 2, 32, 32, 4, is_tiled=True), 20_000
    text, weights = random_text(layout, tokens), random_weights(layout, (1e-6, 1e-2))
    text[:, columns(layout)[2]] -= 6  # The state then remembers thousands of tokens.
    y = Net(library, layout, weights).read_in_passes(text, [1000] * 10 + [4] * 2250 + [1000])
    expected = reference(layout, weights, text)
    for end in 10_000, 19_000, tokens:
        check(y[end - 1000 : end], expected[end - 1000 : end], library)


@pytest.mark.parametrize(
    ("old", "new"),
    [("strip.replay(log, pending)", "strip.replay(log, pending - 1)"), ("* 0x1p-9f", "* 0x1p-17f")],
)
def test_a_planted_fault_is_noticed(old, new):
    with pytest.raises(AssertionError, match="> 42"):
        test_hard_inputs(Emulator(lambda text: text.replace(old, new)), huge_values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_size": 256}, "key heads have size 256"),
        ({"value_size": 40}, "value heads have size 40"),
        ({"taps": 3}, "has 3 taps"),
        ({"value_heads": 5}, "each of its 2 key heads"),
        ({"value_heads": 18}, "from 1 to 8"),
        ({"key_heads": 0}, "each of its 0 key heads"),
    ],
)
def test_unsupported_layouts_say_why(changes, message):
    assert why_unsupported(SMALL) is None
    assert message in why_unsupported(SMALL._replace(**changes))
