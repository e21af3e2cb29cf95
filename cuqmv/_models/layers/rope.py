"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array
from cuqmv._checkpoints.gguf_config import ROPE_DIVISORS, yarn_magnitude
from cuqmv._models.config import NEUTRAL, Config, Section

_LONGEST, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "factor", "finetuned", _ORIGINAL}
_KEYS = {
    "default": set(),
    "linear": set(),
    "dynamic": set(),
    "proportional": {_SHARE},
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"}
    | {"attention_factor", "attn_factor"},
    "longrope": {"short_factor", "long_factor", "attention_factor"},
}
# Real models are far inside these ranges. Outside them, angles or keys could overflow.
_FACTORS, _MAGNITUDES, _MSCALES = (1e-6, 1e9), (1e-3, 100), (0, 100)


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # In radians for each position, one for each pair that turns.
    magnitude: float = 1  # It multiplies cos and sin.
    interleaved: bool = False  # Whether a pair is (2i, 2i + 1), or else (i, i + pairs).


class RopeSection(NamedTuple):
    """The settings of one RoPE."""

    settings: Section
    base: float

    @classmethod
    def of(cls, own: Section, outer: Section, key: str = "rope_theta") -> "RopeSection":
        """Without a base of its own, it has the one that `outer` gives under that key."""
        if "rope_theta" in own:
            return cls(own, own.positive("rope_theta", above=1))
        return cls(own, outer.positive(key, above=1))


def plain(size: int, base: float) -> Array:
    """The frequencies with no scaling."""
    return base ** (-np.arange(0, size, 2) / size)


def llama3(size: int, base: float, factor: float, trained: int, laps: tuple[float, float]) -> Array:
    """Pairs that go round only a few times in the trained length are slowed by `factor`."""
    usual = plain(size, base)
    return usual * np.interp(usual * trained / math.tau, laps, (1 / factor, 1))


def yarn(
    size: int, base: float, factor: float, trained: int, laps: tuple[float, float], rounds: bool
) -> Array:
    """Like `llama3`, but the ramp is linear in the pair's number. It `rounds` the ramp's bounds."""
    slow, fast = (size * math.log(trained / (math.tau * n), base) / 2 for n in laps)
    if rounds:
        slow, fast = float(math.ceil(slow)), float(math.floor(fast))
    fast, slow = max(fast, 0), min(slow, size - 1)
    ramp = np.clip((np.arange(size // 2) - fast) / (slow - fast or 1e-3), 0, 1)
    return plain(size, base) * (1 - ramp + ramp / factor)


def read_partial_rope(c: Config, size: int, ignored: Iterable[str]) -> tuple[Rope, int]:
    """Like `read_rope`, for one that turns only the first values of a head."""
    section = _find_section(c)
    source = section.settings if _SHARE in section.settings else c
    turned = int(size * source.within(_SHARE, 0, 1))
    if turned % 2 or not turned:
        raise c.unsupported(
            f"{c.name(_SHARE)} makes RoPE turn {turned} of a head's {size} values; that number "
            "must be even, and above 0"
        )
    return read_rope(c, turned, section=section, ignored=[_SHARE, *ignored])


def read_rope(
    c: Config,
    size: int,
    *,
    interleaved: bool = False,
    section: RopeSection | None = None,
    ignored: Iterable[str] = (),
) -> tuple[Rope, int]:
    """The RoPE, and the length of text that it is meant for. Unknown keys are refused."""
    own, base = section or _find_section(c)
    key = "rope_type" if "rope_type" in own else "type"
    kind = own.choice(key, [k for k in _KEYS if k != "longrope" or _is_one_list(own)], "default")
    known = set(map(own.name, _COMMON_KEYS | _KEYS[kind] | set(ignored)))
    own.refuse(set(map(str.lower, own.as_written)) - known, NEUTRAL)
    frequencies, magnitude, length = plain(size, base), 1.0, c.count(_LONGEST)
    # In transformers, a value at the top overrules the section's.
    original = (c if _ORIGINAL in c else own).count(_ORIGINAL, length)

    if kind == "default":
        own.refuse(["factor"], {"factor": 1})
    elif kind == "dynamic":
        c.limit_context(length, "RoPE scaling is 'dynamic', which is not supported")
    elif kind == "linear":
        # Some models give the stretched length and some the original, so it is not multiplied.
        frequencies = frequencies / own.within("factor", *_FACTORS)
    elif kind == "proportional":
        frequencies = frequencies / own.within("factor", *_FACTORS, 1)
        frequencies[int(own.within(_SHARE, 0, 1, 1) * size // 2) :] = 0
    elif kind == "llama3":
        low = own.positive("low_freq_factor")
        laps = low, own.positive("high_freq_factor", above=low)
        frequencies = llama3(size, base, own.within("factor", *_FACTORS), original, laps)
    elif kind == "yarn":
        implied = [length / original] if "factor" in own.as_written else []  # It may be null.
        factor = own.within("factor", *_FACTORS, *implied)
        frequencies, magnitude = _read_yarn(own, size, base, factor, original)
        length = round(original * max(factor, 1))
    else:
        frequencies = frequencies / _read_divisors(own, size)
        magnitude = own.within("attention_factor", *_MAGNITUDES)

    if c.rope_divisors is not None:
        if c.rope_divisors.shape != frequencies.shape:
            raise c.file.error(
                f"tensor {ROPE_DIVISORS!r} has shape {c.rope_divisors.shape}, but the model's "
                f"settings call for {frequencies.shape}"
            )
        frequencies = frequencies / c.rope_divisors
    return Rope(tuple(frequencies.tolist()), magnitude, interleaved), length


def _find_section(c: Config) -> RopeSection:
    """The section that counts, and the base. `rope_scaling` replaces all of `rope_parameters`."""
    newer = c.section("rope_parameters")
    own = c.section("rope_scaling") if c.get("rope_scaling", dict, {}) else newer
    base = RopeSection.of(own, c).base
    if (replaced := newer.get("rope_theta", float, base)) != base:
        c.warn(
            f"rope_scaling replaces rope_parameters, as it does in transformers, so rope_theta is "
            f"{base}, and not {replaced}; give it in rope_scaling too"
        )
    return RopeSection(own, base)


def _read_yarn(
    own: Section, size: int, base: float, factor: float, original: int
) -> tuple[Array, float]:
    slow, fast = (
        own.within(key, *_FACTORS) if own.get(key, float, 0) else usual
        for key, usual in (("beta_slow", 1), ("beta_fast", 32))
    )
    rounds = own.get("truncate", bool, "truncate" not in own.as_written)  # Null means false.
    above, below = (own.within(key, *_MSCALES, 0) for key in ("mscale", "mscale_all_dim"))
    magnitude = yarn_magnitude(factor)
    if above and below:
        magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    if own.get("attn_factor", float, 1) != 1:
        own.warn("transformers ignores YaRN's attn_factor, and so does cuqmv")
    magnitude = own.within("attention_factor", *_MAGNITUDES, magnitude)
    return yarn(size, base, factor, original, (slow, fast), rounds), magnitude


def _is_one_list(own: Section) -> bool:
    """LongRoPE is supported only as cuqmv.transformers writes it, to keep a GGUF's divisors."""
    return "short_factor" in own and own.get("short_factor", list) == own.get("long_factor", list)


def _read_divisors(own: Section, size: int) -> Array:
    listed = own.get("short_factor", list)
    if len(listed) != size // 2 or not all(
        type(each) in (int, float) and _FACTORS[0] <= each < 1e38 for each in listed
    ):
        raise own.file.error(f"short_factor must list {size // 2} numbers above 0")
    return np.array(listed, np.float64)
