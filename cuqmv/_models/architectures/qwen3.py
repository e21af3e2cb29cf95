"""Qwen3: a Qwen2 with a norm on each head of Q and K, and usually with no biases."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._models.architectures.qwen2 import Qwen2
from cuqmv._models.config import Config


class Qwen3(Qwen2):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {**Qwen2.DEFAULTS, "head_dim": 128}
    HEAD_NORMS = True

    def read_biases(self, c: Config) -> tuple[bool, bool, bool]:
        in_attention = c.get("attention_bias", bool, False)
        return in_attention, in_attention, False
