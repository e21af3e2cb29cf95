"""Recognizing a model's activation function as one that cuqmv's kernels have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from cuqmv._backends.operations.activations import ACTIVATIONS

IN_TORCH: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
# The large samples expose an activation that clips. The two GELUs differ by only 5e-4.
SAMPLES = np.concatenate([np.linspace(-12, 12, 97), [-80, 80, 1e4]]).astype(np.float32)


def agree(found: Any, expected: Any) -> bool:
    return found.shape == expected.shape and np.allclose(found, expected, rtol=2e-5, atol=2e-5)


@np.errstate(over="ignore")
def name_of(activation: Callable[[torch.Tensor], torch.Tensor]) -> str | None:
    """The name of the activation that gives the same values on the samples, or None."""
    if isinstance(activation, torch.nn.Module) and activation.state_dict():
        return None
    try:
        found = activation(torch.tensor(SAMPLES, device="cpu")).numpy()
    except (RuntimeError, ValueError):  # A kernel of the model's own may run only on a GPU.
        return None
    return next((name for name, own in ACTIVATIONS.items() if agree(found, own(SAMPLES))), None)
