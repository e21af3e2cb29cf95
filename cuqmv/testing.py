"""Accuracy checks, for tests of code that uses cuqmv."""

import math as _math

import numpy as _np

from cuqmv import _arrays
from cuqmv._interop import caller as _caller

__all__ = ["assert_snr", "snr_db"]


def snr_db(actual: _arrays.Array, expected: _arrays.Array) -> float:
    """`20 * log10(norm(expected) / norm(actual - expected))`, computed in float64 on the host.

    Equal arrays give infinity. A NaN or an infinity in either gives NaN, which is neither above
    nor below any bound. Shapes that differ raise ValueError.
    """
    actual, expected = (a.astype(_np.float64) for a in _on_host(actual, expected))
    if actual.shape != expected.shape:
        raise ValueError(_mismatch(actual, expected))
    if not (_np.isfinite(actual).all() and _np.isfinite(expected).all()):
        return _math.nan
    noise = _log_norm(actual - expected)
    return _math.inf if noise == -_math.inf else 20 * (_log_norm(expected) - noise)


def assert_snr(actual: _arrays.Array, expected: _arrays.Array, min_db: float = 50.0) -> None:
    """Raise AssertionError unless the shapes are equal and `snr_db` is at least `min_db`."""
    actual, expected = _on_host(actual, expected)
    if actual.shape != expected.shape:
        raise AssertionError(_mismatch(actual, expected))
    snr = snr_db(actual, expected)
    if _math.isnan(snr):
        raise AssertionError("the SNR is undefined: actual or expected holds a NaN or an infinity")
    if not snr >= min_db:
        raise AssertionError(f"the SNR is {snr:.2f} dB; it must be at least {min_db} dB")


def _on_host(actual: _arrays.Array, expected: _arrays.Array) -> tuple[_arrays.Array, ...]:
    return _caller.on_host(actual, "actual"), _caller.on_host(expected, "expected")


def _mismatch(actual: _arrays.Array, expected: _arrays.Array) -> str:
    return f"actual has shape {actual.shape} and expected {expected.shape}; they must be equal"


def _log_norm(values: _arrays.Array) -> float:
    """Scaled first, so that squares neither overflow nor vanish."""
    peak = float(_np.abs(values).max(initial=0))
    if peak == 0:
        return -_math.inf
    return _math.log10(peak) + _math.log10(_np.linalg.norm((values / peak).ravel()))
