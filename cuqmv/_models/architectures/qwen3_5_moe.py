"""Qwen3.5-MoE: a Qwen3.5 with experts in place of each MLP, one of which all tokens share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._models.architectures.qwen3_5 import Qwen35
from cuqmv._models.config import Config
from cuqmv._models.layers.experts import Experts, ExpertsWithShared, read_routing
from cuqmv._models.layers.records import Norm
from cuqmv._models.tensors import Tensors


class Qwen35Moe(Qwen35):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **{key: value for key, value in Qwen35.DEFAULTS.items() if key != "intermediate_size"},
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }

    def read_mlp(self, c: Config) -> None:
        self.routing = read_routing(c, normalize=True)
        self.hidden = c.count("moe_intermediate_size")
        self.shared_hidden: int = c.count("shared_expert_intermediate_size")

    def mlp(self, t: Tensors, norm: Norm) -> Experts:
        return ExpertsWithShared(t, norm, self.hidden, self.shared_hidden, "silu", self.routing)
