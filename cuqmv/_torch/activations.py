"""Telling which of cuqmv's activations a function of torch is."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cuqmv._backends.activations import ACTIVATIONS

# The large values show a clipped one. The two GELUs differ by 5e-4.
SAMPLES = np.concatenate([np.linspace(-12, 12, 97), [-80, 80, 1e4]]).astype(np.float32)


def agree(found: Any, expected: Any) -> bool:
    return found.shape == expected.shape and np.allclose(found, expected, rtol=2e-5, atol=2e-5)


@np.errstate(over="ignore")
def name_of(activation: Callable[[torch.Tensor], torch.Tensor]) -> str | None:
    if isinstance(activation, torch.nn.Module) and activation.state_dict():
        return None
    found = activation(torch.tensor(SAMPLES, device="cpu")).numpy()
    return next((name for name, own in ACTIVATIONS.items() if agree(found, own(SAMPLES))), None)
