"""Mixtral: a Mistral with experts in place of each MLP."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._models.architectures.mistral import Mistral
from cuqmv._models.config import Config
from cuqmv._models.layers.experts import Experts, read_routing
from cuqmv._models.layers.records import Norm
from cuqmv._models.tensors import Tensors


class Mixtral(Mistral):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    RENAMED: ClassVar[Mapping[str, str]] = {".block_sparse_moe.": ".mlp."}

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.routing = read_routing(c, normalize=True)

    def read_windows(self, c: Config, sliding: list[bool]) -> list[int | None]:
        """All layers have the same, whatever `layer_types` says."""
        return [c.count("sliding_window", None)] * self.layers

    def mlp(self, t: Tensors, norm: Norm, index: int) -> Experts:
        return Experts(t, norm, self.hidden, self.activation, self.routing)
