"""Running another card's code on this one, as CUQMV_IMITATE and CUQMV_PRE_HOPPER ask."""

import os

from cuqmv._runtime.facts import Facts

# The most shared memory that one block may have.
_SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}


def imitate(facts: Facts, card: str) -> Facts:
    """The SMs and the memory's speed remain those of the real card."""
    if card not in _SHARED_KB:
        raise ValueError(f"CUQMV_IMITATE is {card!r}; it must be one of {', '.join(_SHARED_KB)}")
    shared_bytes = min(facts.shared_bytes, _SHARED_KB[card] << 10)
    other = facts._replace(capability=int(card[3:]), shared_bytes=shared_bytes, wgmma=False)
    if other.is_hopper_or_later and not facts.is_hopper_or_later:
        raise ValueError(
            f"CUQMV_IMITATE is {card!r}, whose code needs sm_90 or later, "
            f"but this card is sm_{facts.capability}"
        )
    return other if other.is_hopper_or_later else other._replace(clusters=())


def as_asked(facts: Facts) -> Facts:
    if card := os.environ.get("CUQMV_IMITATE"):
        facts = imitate(facts, card)
    if os.environ.get("CUQMV_PRE_HOPPER") == "1":  # It leaves the card all its shared memory.
        facts = imitate(facts, "sm_80")._replace(shared_bytes=facts.shared_bytes)
    return facts
