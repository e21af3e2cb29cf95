"""How a norm hands its input to the product after it, while torch.compile traces."""

from typing import Any

import torch

from cuqmv._torch import tracing

_MOST_TOKENS = 4  # With more, a product may need a kernel and scratch memory for its norm.


class _Latest:
    norm: Any = None  # The result, input, gain and epsilon of the last norm that was traced.


_latest = _Latest()


def offer(y: torch.Tensor, x: torch.Tensor, gain: torch.Tensor, eps: float) -> None:
    """Notes that y is the RMS norm of x, so that the next product can read x in its place."""
    is_small = x.numel() <= _MOST_TOKENS * x.shape[-1]
    if torch.fx.experimental.symbolic_shapes.statically_known_true(is_small):
        _latest.norm = y, x, gain, eps
        for tensor in y, x, gain:
            tracing.watch(tensor, _latest)


def take(y: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """What a product reads in place of y, and the gain and epsilon that it applies, or None."""
    if not torch.compiler.is_dynamo_compiling() or not tracing.is_unchanged(y, _latest):
        return y, None
    norm, _latest.norm = _latest.norm, None
    if norm is None or norm[0] is not y:
        return y, None
    _, x, gain, eps = norm
    if tracing.is_unchanged(x, _latest) and tracing.is_unchanged(gain, _latest):
        return x, (gain, eps)
    return y, None
