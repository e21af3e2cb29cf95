"""Qwen3-MoE: a Qwen3 with experts in place of most MLPs, or of all."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._models.architectures.llama import Llama
from cuqmv._models.architectures.qwen3 import Qwen3
from cuqmv._models.config import Config
from cuqmv._models.layers.experts import Experts, read_routing
from cuqmv._models.layers.mlp import GatedMlp
from cuqmv._models.layers.records import Norm
from cuqmv._models.tensors import Tensors


class Qwen3Moe(Qwen3):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.routing = read_routing(c, normalize=c.get("norm_topk_prob", bool))
        self.expert_hidden: int = c.count("moe_intermediate_size")
        step, listed = c.count("decoder_sparse_step"), c.get("mlp_only_layers", list, [])
        self.dense_layers = {i for i in range(self.layers) if (i + 1) % step or i in listed}

    def read_windows(self, c: Config, sliding: list[bool]) -> list[int | None]:
        """All layers have the same, whatever `layer_types` and `max_window_layers` say."""
        return [self.read_window(c)] * self.layers

    def mlp(self, t: Tensors, norm: Norm, index: int) -> GatedMlp | Experts:
        if index in self.dense_layers:
            return super().mlp(t, norm, index)
        return Experts(t, norm, self.expert_hidden, self.activation, self.routing)
