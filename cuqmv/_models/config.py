"""A model's settings, under the keys of config.json and with its architecture's defaults."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.gguf_config import ContextLimit, Translation
from cuqmv._checkpoints.tools.settings import Settings

MOST_CONTEXT = 1 << 30

# Settings of related models, with the value at which they do nothing. An architecture that obeys
# one has it among its defaults, and all others refuse it.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), 0),
    **dict.fromkeys(("attention_chunk_size", "shared_expert_intermediate_size"), 0),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts", "num_local_experts"), 0),
    **dict.fromkeys(("rope_interleaved", "rope_traditional", "use_mrope", "alibi"), False),
    **dict.fromkeys(("use_bidirectional_attention", "parallel_attn"), False),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "logit_scale", "logits_scaling"), 1),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), 1),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "no_rope_layers")),
    **dict.fromkeys(("dual_chunk_attention_config", "llama_4_scaling")),
    "is_causal": True,
    "per_layer_config": {},
}
_SYNONYMS = {"num_experts": "num_local_experts"}
# For any other key, null is the same as absent.
_NULLABLE = "num_key_value_heads", "sliding_window"


class Section(Settings):
    """Settings that are asked for by one key, and that their file and messages call by another."""

    def __init__(self, file: File, values: Mapping[str, Any], origins: Mapping[str, str]) -> None:
        self._origins = origins
        super().__init__(file, {self.name(key): value for key, value in values.items()})

    def name(self, key: str) -> str:
        return self._origins.get(key, key)

    def __contains__(self, key: str) -> bool:
        return super().__contains__(self.name(key))

    def get(self, key: str, *rules: Any, **options: Any) -> Any:
        return super().get(self.name(key), *rules, **options)

    def count(self, key: str, *rules: Any, **options: Any) -> Any:
        return super().count(self.name(key), *rules, **options)

    def positive(self, key: str, *rules: Any, **options: Any) -> float:
        return super().positive(self.name(key), *rules, **options)

    def choice(self, key: str, supported: Collection[Any], *rules: Any, **options: Any) -> Any:
        return super().choice(self.name(key), supported, *rules, **options)

    def refuse(self, keys: Iterable[str], neutral: Mapping[str, Any]) -> None:
        super().refuse(map(self.name, keys), {self.name(key): v for key, v in neutral.items()})

    def section(self, key: str) -> "Section":
        return Section(self.file, self.get(key, dict, {}), self._origins)

    def changed(self, values: Mapping[str, Any]) -> "Section":
        return Section(self.file, {**self.as_written, **values}, self._origins)

    def within(self, key: str, least: float, most: float, *default: float) -> float:
        value: float = self.get(key, float, *default)
        if not least <= value <= most:
            raise self.file.error(
                f"{self.name(key)} is {value}; it must be from {least:g} to {most:g}"
            )
        return value

    def warn(self, problem: str, stacklevel: int = 1) -> None:
        warnings.warn(str(self.file.error(problem)), stacklevel=stacklevel + 1)


class Config(Section):
    def __init__(
        self, written: Settings, defaults: Mapping[str, Any], gguf: Translation | None = None
    ) -> None:
        """`written` has the keys of config.json, as they are or as `gguf` has translated them."""
        values = {key.lower(): value for key, value in written.as_written.items()}
        values = {key: v for key, v in values.items() if v is not None or key in _NULLABLE}
        origins = dict(gguf.origins) if gguf else {}
        for synonym, key in _SYNONYMS.items():
            if synonym in values and values.setdefault(key, values[synonym]) != values[synonym]:
                raise written.file.error(f"{synonym} and {key} differ; both give the same setting")
            if synonym in values:
                origins[key] = synonym
        super().__init__(written.file, {**defaults, **values}, origins)
        self.refuse(NEUTRAL.keys() - defaults.keys(), NEUTRAL)

        self.is_gguf = gguf is not None
        self.rope_divisors = gguf.rope_divisors if gguf else None
        self.defaulted = {} if gguf else {k: v for k, v in defaults.items() if k not in values}
        self._limits = list(gguf.limits) if gguf else []

    def limit_context(self, length: int, problem: str) -> None:
        """For a setting that is not supported, but changes nothing in a text of up to `length`."""
        self._limits.append(ContextLimit(length, problem))

    def choose_context(self, asked: int | None, trained: int) -> int:
        """None asks for the trained length, or for as much of it as is supported."""
        longest = min(self._limits, default=ContextLimit(MOST_CONTEXT, "it is too long"))
        if asked is None:
            return min(trained, longest.length)
        if asked > longest.length:
            raise self.unsupported(
                f"{longest.problem}; it does nothing up to {longest.length} tokens, so give a "
                f"context of at most that, not {asked}"
            )
        if asked > trained:
            self.warn(
                f"context is {asked}, but the model was trained for {trained} tokens; its text is "
                "likely to fall apart after those",
                stacklevel=4,  # The caller of `load`.
            )
        return asked
