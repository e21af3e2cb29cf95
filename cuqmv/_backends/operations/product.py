"""Products with packed weights. On the CPU, only a slice of a weight is dense at any time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._arrays import Array, row_slices
from cuqmv._backends.operations.activations import ACTIVATIONS, GATES
from cuqmv._backends.operations.base import Operation, rms_normed
from cuqmv._formats.plain import Plain

_INPUTS = {"x": "x", "ids": "ids", "residual": "residual", "gain": "the norm's gain"}


@dataclass(frozen=True, kw_only=True)
class Multiplying(Operation):
    """The fields that Product and Mixture share."""

    ALIGNED = "x", "gain"
    TUPLES = ("biases",)

    x: Any
    biases: tuple[Any, ...] = ()  # One for each weight.
    residual: Any = None
    gain: Any = None  # With a gain, x first goes through an RMS norm.
    eps: float = 0
    is_settled: bool = False  # Whether the gain is one that no kernel writes.
    activation: str | None = None
    invariant_up_to: int | None = None  # A row gets the same bits in any call of so many or fewer.

    def _sums(
        self, x: Array, weights: Sequence[Plain], biases: Sequence[Any], ids: Array | None = None
    ) -> list[Array]:
        sums = [_multiply(x, w, ids, self.invariant_up_to is not None) for w in weights]
        for total, bias in zip(sums, biases, strict=False):
            if bias is not None:
                total += bias.astype(np.float32, copy=False)
        return sums

    def _store(self, sums: list[Array]) -> None:
        """This comes last, since the results may overlap the inputs."""
        if self.residual is not None:
            sums[0] += self.residual.astype(np.float32, copy=False)
        for out, result in zip(self.results, sums, strict=True):
            out[...] = result


@dataclass(frozen=True, kw_only=True)
class Product(Multiplying):
    """`results[i] = activation(norm(x) @ weights[i].T + biases[i]) + residual`"""

    INPUTS: ClassVar = _INPUTS | {"biases": "bias"}
    REUSABLE = ("residual",)  # One thread reads a residual's element and then writes the result's.

    ids: Any = None  # With ids, each row of the result takes the expert that its id names.
    is_gated: bool = False  # The one result is the activation of the first sum, times the second.

    def compute(self) -> None:
        x = rms_normed(self.x, self.gain, self.eps)
        sums = self._sums(x, self.weights, self.biases, self.ids)
        if self.is_gated:
            sums = [GATES[str(self.activation)](*sums)]
        elif self.activation:
            sums = list(map(ACTIVATIONS[self.activation], sums))
        self._store(sums)


@dataclass(frozen=True, kw_only=True)
class Mixture(Multiplying):
    """A layer of experts, whose `weights` are gate, up and down. With `e = ids[t, j]`:

    y[t] = residual[t] + sum over j of expert_weights[t, j] * down[e](glu(norm(x[t]), e))
    """

    INPUTS: ClassVar = _INPUTS | {"biases": "bias", "expert_weights": "weights"}
    REUSABLE = "residual", "x"  # The products are done with x before the result is written.

    ids: Any
    expert_weights: Any

    def compute(self) -> None:
        """An expert at a time, so that each is dequantized once."""
        x, choices = rms_normed(self.x, self.gain, self.eps), self.ids.shape[-1]
        ids, shares = self.ids.reshape(-1, choices), self.expert_weights.reshape(-1, choices)
        tokens, n = x.reshape(len(ids), -1), self.weights[2].shape[1]
        terms = np.zeros((*ids.shape, n), np.float32)
        for expert in np.unique(ids[ids >= 0]):
            chosen, own = np.nonzero(ids == expert), [w.expert(int(expert)) for w in self.weights]
            biases = [bias if bias is None else bias[expert] for bias in self.biases]
            hidden = GATES[str(self.activation)](*self._sums(tokens[chosen[0]], own[:2], biases))
            (rows,) = self._sums(hidden, own[2:], biases[2:])
            terms[chosen] = shares[chosen].astype(np.float32)[:, None] * rows
        self._store([functools.reduce(np.add, terms.swapaxes(0, 1)).reshape(*x.shape[:-1], n)])


def _multiply(x: Array, w: Plain, ids: Array | None, row_by_row: bool) -> Array:
    """BLAS orders its sums by the shapes, so a row's bits are its own only `row_by_row`."""
    n, k = w.shape[-2], x.shape[-1]
    if ids is not None:
        x = np.broadcast_to(x[:, None] if x.ndim == 2 else x, (*ids.shape, k))
        sums = np.empty((*ids.shape, n), np.float32)
        for expert in np.unique(ids):
            chosen = ids == expert
            sums[chosen] = _multiply(x[chosen], w.expert(int(expert)), None, row_by_row)
        return sums
    tokens = np.asarray(x).reshape(-1, k).astype(np.float32, copy=False)
    flat = np.empty((len(tokens), n), np.float32)
    for rows in row_slices(n, k, np):
        dense = w.dense_rows(rows).T
        flat[:, rows] = [token.copy() @ dense for token in tokens] if row_by_row else tokens @ dense
    return flat.reshape(*x.shape[:-1], n)
