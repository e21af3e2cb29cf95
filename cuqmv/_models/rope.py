"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math

import numpy as np

from cuqmv._arrays import Array
from cuqmv._models.architectures import Rope


def linear(size: int, base: float, factor: float = 1) -> Rope:
    return Rope(base ** (-np.arange(0, size, 2) / size) / factor)


def llama3(size: int, base: float, factor: float, trained: int, laps: tuple[float, float]) -> Rope:
    """Pairs that go round only a few times in the trained length are slowed by `factor`."""
    usual = linear(size, base).frequencies
    return Rope(usual * np.interp(usual * trained / math.tau, laps, (1 / factor, 1)))


def yarn(
    size: int,
    base: float,
    factor: float,
    trained: int,
    laps: tuple[float, float],
    whole_pairs: bool = True,
) -> Rope:
    """Like `llama3`, but the ramp is linear in the pair's number, and scores are scaled up."""
    slow, fast = (size * math.log(trained / (math.tau * n), base) / 2 for n in laps)
    if whole_pairs:
        slow, fast = math.ceil(slow), math.floor(fast)
    fast, slow = max(fast, 0), min(slow, size - 1)
    ramp = np.clip((np.arange(size // 2) - fast) / (slow - fast or 1e-3), 0, 1)
    return Rope(linear(size, base).frequencies * (1 - ramp + ramp / factor), yarn_magnitude(factor))


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def turns(rope: Rope, context: int) -> Array:
    """[position][pair][cos, sin]"""
    angles = np.outer(np.arange(context), rope.frequencies)
    return (rope.magnitude * np.stack([np.cos(angles), np.sin(angles)], -1)).astype(np.float32)
