"""RMS norms that a model spells out in a handful of operations.

Such a module still gives its real result, from one kernel. Under torch.compile a product that reads
it is given the norm's input instead, and applies the norm itself. If nothing else reads the result,
the compiler then drops it.
"""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from cuqmv._torch import handover, reading, tracing
from cuqmv._torch.classes import mix_in


class _Formula(NamedTuple):
    gain: str  # `gain` and `eps` are names of the module's attributes.
    eps: str
    adds_one: bool  # Whether it multiplies by 1 + gain, as Gemma does.


class Norm(torch.nn.Module):
    _formula: _Formula
    _feeds_product: bool

    def forward(self, *arguments: Any, **options: Any) -> Any:
        x = arguments[0] if len(arguments) == 1 and not options else None
        gain, eps = getattr(self, self._formula.gain), getattr(self, self._formula.eps)
        # Models differ in the result's dtype when x and the gain have different ones.
        if x is None or x.dtype != gain.dtype or torch.is_autocast_enabled(x.device.type):
            return super().forward(*arguments, **options)
        y = apply(self._formula, x, gain, eps)
        if self._feeds_product and tracing.is_compiling():
            handover.offer(y, x, gain, eps)
        return y


def fuse_norm(module: torch.nn.Module, formula: _Formula, reader: Any) -> None:
    """`reader` is the packed layer that reads the norm's result, or None."""
    module._formula, module._feeds_product = formula, False
    if reader is not None and not formula.adds_one:  # Adding one to the gain would take a kernel.
        module._feeds_product = reader._follows_norm = True
    mix_in(module, Norm)


def apply(formula: _Formula, x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    if not formula.adds_one:
        return functional.rms_norm(x, gain.shape, gain, eps)
    y = functional.rms_norm(x, gain.shape, None, eps)
    return torch.addcmul(y, y, gain)


def find_formula(module: torch.nn.Module) -> _Formula | None:
    """None unless the module is an RMS norm.

    Its code must have no branch, and read only a gain and an epsilon. A few samples then show what
    it computes on any input.
    """
    gains = [name for name, p in module._parameters.items() if p is not None]
    if len(gains) != 1 or getattr(module, gains[0]).ndim != 1 or module._modules or module._buffers:
        return None
    names = reading.straight_names(module)
    if names is None:
        return None
    settings = names & vars(module).keys() - {"normalized_shape"}
    if len(settings) != 1 or type(getattr(module, eps := settings.pop())) is not float:
        return None
    formulas = (_Formula(gains[0], eps, adds_one) for adds_one in (False, True))
    return next((formula for formula in formulas if _fits(module, formula)), None)


def _fits(module: torch.nn.Module, formula: _Formula) -> bool:
    own, eps = module._parameters[formula.gain], getattr(module, formula.eps)
    random = torch.Generator().manual_seed(0)
    # The scales show where the epsilon goes, and the shapes which axis is meant.
    samples = [((3,), eps**0.5, torch.float32), ((2, 3), 1e3, torch.float32)]
    samples += [((2, 1, 3), 1, torch.float32), ((3,), 1, torch.bfloat16)]
    try:
        for shape, scale, dtype in samples:
            x = torch.randn(*shape, len(own), generator=random, device="cpu") + 0.5
            gain = torch.randn(len(own), generator=random, device="cpu")
            x, gain = (x * scale).to(dtype), gain.to(dtype)
            module._parameters[formula.gain], given = gain, x.clone()
            found, tolerance = module.forward(given), 1e-5 if dtype == torch.float32 else 0.05
            torch.testing.assert_close(
                (found, given), (apply(formula, x, gain, eps), x), rtol=tolerance, atol=tolerance
            )
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    finally:
        module._parameters[formula.gain] = own
    return True
