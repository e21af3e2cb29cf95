"""Choosing each token's experts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._arrays import Array
from cuqmv._backends.operations.base import Operation, rms_normed


@dataclass(frozen=True, kw_only=True)
class Route(Operation):
    """The results are the ids of the largest of `norm(x) @ router.T + bias`, and their scores."""

    INPUTS: ClassVar = {
        "x": "x",
        "router": "router",
        "gain": "the norm's gain",
        "bias": "bias",
        "corrections": "correction_bias",
        "scales": "scales",
    }
    ALIGNED = "x", "router", "gain"

    x: Any
    router: Any = None  # Without it, the router is the one of `weights`, a matrix of 16-bit floats.
    gain: Any = None
    eps: float = 0
    is_settled: bool = False  # Whether the router and the gain are ones that no kernel writes.
    bias: Any = None
    scoring: str = "softmax"  # Or "sigmoid".
    corrections: Any = None  # With these, the choice goes by score + correction.
    groups: int = 1  # The experts form so many equal runs,
    top_groups: int = 1  # and only the best so many take part in the choice.
    normalizes: bool = True  # Whether a token's scores are divided by their sum.
    scale: float = 1  # Then they are multiplied by this,
    scales: Any = None  # and last of all by their expert's entry here.
    # If there are any, the router has one more row, the gate of a shared expert, which takes no
    # part in the choice. The results' last columns get these ids, and the sigmoid of that logit.
    shared_ids: range = range(0)

    @property
    def rows(self) -> int:
        return int((self.weights[0] if self.weights else self.router).shape[0])

    @property
    def experts(self) -> int:
        return self.rows - bool(self.shared_ids)

    @property
    def choices(self) -> int:
        return int(self.results[0].shape[-1]) - len(self.shared_ids)

    def compute(self) -> None:
        """It works in float64, so that the order of BLAS's sums hardly ever shows."""
        router = self.weights[0].dense_rows(slice(None)) if self.weights else self.router
        x = rms_normed(self.x, self.gain, self.eps)
        logits, gate = np.split(x.astype(float) @ router.astype(float).T, [self.experts], axis=-1)
        if self.bias is not None:
            logits += self.bias.astype(float)
        keys = logits.astype(np.float32)
        logs = self._log_scores(keys.astype(float))
        if self.corrections is not None:
            keys = np.exp(logs).astype(np.float32) + self.corrections.astype(np.float32)
        ids = self._choose(keys)
        chosen = np.take_along_axis(logs, ids, axis=-1)
        if self.normalizes:
            chosen -= np.logaddexp.reduce(chosen, axis=-1, keepdims=True)
        weights = np.exp(chosen) * self.scale * (1 if self.scales is None else self.scales[ids])

        # The results are written last, since they may overlap the inputs.
        self.results[0][..., : self.choices], self.results[1][..., : self.choices] = ids, weights
        if self.shared_ids:
            self.results[0][..., self.choices :] = self.shared_ids
            self.results[1][..., self.choices :] = np.exp(-np.logaddexp(0, -gate))

    def _log_scores(self, logits: Array) -> Array:
        """Unlike the scores, these cannot underflow."""
        if self.scoring == "sigmoid":
            return -np.logaddexp(0, -logits)
        logits = logits - logits.max(axis=-1, keepdims=True)
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    def _choose(self, keys: Array) -> Array:
        """A NaN is the largest, and among equals the lowest id comes first."""
        keys = np.fmin(keys, np.inf)
        grouped = np.sort(keys.reshape(*keys.shape[:-1], self.groups, -1))
        ratings = grouped[..., -1 if self.corrections is None else -2 :].sum(axis=-1)
        places = np.argsort(np.argsort(-ratings, kind="stable"))
        is_out = np.repeat(places >= self.top_groups, grouped.shape[-1], axis=-1)
        return np.lexsort((-keys, is_out))[..., : self.choices]
