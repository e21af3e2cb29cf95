"""Packed experts, for the modules in which transformers holds them as 3-D parameters.

Such a module takes `(hidden_states, top_k_index, top_k_weights)`. Its flags give the layout of its
parameters, and its `_apply_gate` is all that it does between its two products.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from cuqmv._backends.operations.activations import GATES
from cuqmv._checkpoints.experts import gate_and_up_rows
from cuqmv._torch import activations, operator
from cuqmv._torch.classes import mix_in
from cuqmv._torch.operations import gather_linear, moe
from cuqmv._torch.packed import Packed, is_traced
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight

MATRICES = "gate_up_proj", "down_proj"
_FLAGS = "is_transposed", "is_concatenated", "has_bias", "_apply_gate"


class Experts(Packed):
    """`gate_up_proj` is a FusedWeight. Each part, and `down_proj`, is (E, N, K)."""

    @property
    def gate_up_proj(self) -> FusedWeight:
        return self._weights["gate_up_proj"]  # type: ignore[no-any-return]

    @property
    def down_proj(self) -> QuantizedWeight:
        return self._weights["down_proj"]  # type: ignore[no-any-return]

    def forward(self, hidden_states: Any, *routes: Any, **named_routes: Any) -> Any:
        names = self._route_names[len(routes) :]
        x, routes = hidden_states, (*routes, *(named_routes[name] for name in names))
        ids, weights = routes or self._routes_by_place(x)
        if self._activation is None:
            return self._step_by_step(x, ids, weights)
        biases = None
        if self.has_bias:
            gate, up = (self.gate_up_proj_bias[:, rows] for rows in halves(self))
            biases = gate, up, self.down_proj_bias
        if not is_traced():
            gate_up, down = self._weights.values()
            return moe(x, gate_up, down, ids, weights, activation=self._activation, biases=biases)
        operator.refuse_gradient(x, "x")
        options = operator.options(x.dtype, biases or (), activation=self._activation)
        return torch.ops.cuqmv._moe(x, *self._operands(), ids, weights, *options)

    def extra_repr(self) -> str:
        return f"{self.gate_up_proj!r}, {self.down_proj!r}"

    def _routes_by_place(self, x: Any) -> tuple[Any, Any]:
        """Llama 4 gives each expert in turn a row for every token: zeros, if it is not chosen."""
        ids = torch.arange(len(x), device=x.device)[:, None] * self.num_experts // len(x)
        return ids.where(x.any(1, keepdim=True), -1), torch.ones_like(x[:, :1])

    def _step_by_step(self, x: Any, ids: Any, weights: Any) -> Any:
        """Runs the module's own gate between `gather_linear` calls, when `moe` lacks that gate."""
        gate_up = join(self, *(gather_linear(x, part, ids) for part in self.gate_up_proj.parts))
        if self.has_bias:
            gate_up = gate_up + self.gate_up_proj_bias[ids]
        y = gather_linear(
            self._apply_gate(gate_up.flatten(0, 1)).unflatten(0, ids.shape), self.down_proj, ids
        )
        if self.has_bias:
            y = y + self.down_proj_bias[ids]
        return (y * weights.unsqueeze(-1)).sum(1).to(x.dtype)


def add_flags(model: torch.nn.Module) -> None:
    """Llama 4's experts lack the flags that transformers gives to those of other models."""
    for module in model.modules():
        if type(module).__name__ == "Llama4TextExperts":
            module.is_transposed, module.is_concatenated, module.has_bias = True, True, False
            module._apply_gate = partial(_gate_halves, module.act_fn)


def _gate_halves(activate: Any, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    return activate(gate) * up


def is_experts(module: torch.nn.Module) -> bool:
    if isinstance(module, Experts) or not all(hasattr(module, flag) for flag in _FLAGS):
        return False
    biases = [f"{name}_bias" for name in MATRICES] if module.has_bias else []
    return {name for name, _ in module.named_parameters()} == {*MATRICES, *biases} and not (
        getattr(module, "has_post_expert_norm", False) or getattr(module, "_is_expert_parallel", 0)
    )


def halves(module: Any) -> tuple[slice, slice]:
    """The rows of `gate_up_proj` that belong to the gate, and those that belong to up."""
    return gate_and_up_rows(shape_of(module, "down_proj")[-1], not module.is_concatenated)


def shape_of(module: Any, name: str) -> tuple[int, int, int]:
    """The named parameter's shape as (E, N, K), however the module stores it."""
    count, n, k = getattr(module, name).shape
    return (
        (count, k, n) if module.is_transposed and not isinstance(module, Experts) else (count, n, k)
    )


def dense_parts(module: Any, name: str, dense: torch.Tensor) -> list[torch.Tensor]:
    """(E, N, K) views of a value of this parameter: the gate and up, or down."""
    dense = dense.mT if module.is_transposed else dense
    return [dense] if name == "down_proj" else [dense[:, rows] for rows in halves(module)]


def dense_parameter(module: Any, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """A parameter in the module's own layout, which undoes dense_parts().

    `parts` are (E, N, K) matrices or (E, N) biases: either one, or those of the gate and up.
    """
    turned = [part.transpose(1, -1) for part in parts]
    whole = join(module, *turned) if len(parts) > 1 else turned[0]
    return whole if module.is_transposed else whole.transpose(1, -1)


def pack_in_place(module: Any, gate_up: FusedWeight, down: QuantizedWeight) -> None:
    dtype, activation = module.down_proj.dtype, _find_activation(module)
    module._activation = activation
    module._route_names = tuple(inspect.signature(module.forward).parameters)[1:3]
    mix_in(module, Experts)
    module.requires_grad_(False)
    module._start({"gate_up_proj": gate_up, "down_proj": down}, dtype)


def join(module: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if module.is_concatenated:
        return torch.cat([gate, up], -1)
    return torch.stack([gate, up], -1).flatten(-2)


@np.errstate(over="ignore")
def _find_activation(module: Any) -> str | None:
    """The activation of `moe` that matches the module's gate on samples, or None."""
    if any(True for _ in module.buffers()):
        return None
    gate, up = torch.meshgrid([torch.tensor(activations.SAMPLES, device="cpu")] * 2, indexing="ij")
    found = module._apply_gate(join(module, gate, up))
    if activations.agree(found, GATES["swiglu_oai"](gate.numpy(), up.numpy())):
        return "swiglu_oai"

    def activate(x: torch.Tensor) -> torch.Tensor:
        return module._apply_gate(join(module, x[None], torch.ones_like(x[None])))[0]

    is_product = activations.agree(found, activate(gate[:, 0])[:, None] * up)
    return activations.name_of(activate) if is_product else None
