"""Choosing each token's experts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._backends.operations.base import Operation, rms_normed


@dataclass(frozen=True, kw_only=True)
class Route(Operation):
    """The results are the ids of the largest of `norm(x) @ router.T + bias`, and their scores."""

    INPUTS: ClassVar = {
        "x": "x",
        "router": "router",
        "gain": "the norm's gain",
        "bias": "bias",
        "scales": "scales",
    }
    ALIGNED = "x", "router", "gain"

    x: Any
    router: Any
    gain: Any = None
    eps: float = 0
    is_settled: bool = False  # Whether the router and the gain are ones that no kernel writes.
    bias: Any = None
    scoring: str = "softmax"  # Or "sigmoid".
    normalizes: bool = True  # Whether a token's scores are divided by their sum.
    scales: Any = None  # (E,) float32. Each weight is multiplied by its expert's, last of all.
    # If there are any, the router has one more row, the gate of a shared expert, which takes no
    # part in the choice. The results' last columns get these ids, and the sigmoid of that logit.
    shared_ids: range = range(0)

    @property
    def experts(self) -> int:
        return int(self.router.shape[0]) - bool(self.shared_ids)

    @property
    def choices(self) -> int:
        return int(self.results[0].shape[-1]) - len(self.shared_ids)

    def compute(self) -> None:
        """It works in float64, so that the order of BLAS's sums hardly ever shows."""
        (ids, weights), x = self.results, rms_normed(self.x, self.gain, self.eps)
        logits = x.astype(np.float64) @ self.router.astype(np.float64).T
        if self.shared_ids:
            ids[..., self.choices :] = self.shared_ids
            weights[..., self.choices :] = np.exp(-np.logaddexp(0, -logits[..., -1:]))
            ids, weights, logits = (
                ids[..., : self.choices],
                weights[..., : self.choices],
                logits[..., :-1],
            )
        if self.bias is not None:
            logits += self.bias.astype(np.float64)
        logits = logits.astype(np.float32)
        ids[...] = np.argsort(-np.fmin(logits, np.inf), kind="stable")[..., : ids.shape[-1]]
        # These are the logarithms of the scores, which cannot underflow.
        scores = -np.logaddexp(0, -logits) if self.scoring == "sigmoid" else logits
        chosen = np.take_along_axis(scores, ids, axis=-1).astype(np.float64)
        if self.normalizes or self.scoring == "softmax":
            among = chosen if self.normalizes else scores.astype(np.float64)
            chosen -= np.logaddexp.reduce(among, axis=-1, keepdims=True)
        weights[...] = np.exp(chosen) * (1 if self.scales is None else self.scales[ids])
