"""Whole language models: Llama, Mistral, Qwen, Gemma and gpt-oss."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from cuqmv._arrays import FLOAT32, Array
from cuqmv._backends.operations.sample import Sampling
from cuqmv._checkpoints.end_tokens import end_tokens
from cuqmv._checkpoints.sampling import read_sampling
from cuqmv._interop.memory import making_room
from cuqmv._models.arguments import check_ids, check_integer, check_sampling
from cuqmv._models.batch import Batch
from cuqmv._models.config import MOST_CONTEXT
from cuqmv._models.engine import Engine
from cuqmv._models.opening import Source, start
from cuqmv._models.state import SLOTS
from cuqmv._models.text import Request
from cuqmv._models.tokenizer import Tokenizer
from cuqmv._models.tokens import Tokens
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.lookup import DeviceLike

__all__ = ["Batch", "Model", "Tokenizer", "Tokens", "load"]


def load(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    device: DeviceLike = None,
    context: int | None = None,
    sequences: int = 1,
    draft: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> "Model":
    """Open a model from anything that `cuqmv.load` reads, or by its Hugging Face name.

    Float matrices are quantized to `format`, or else kept in 16 bits. `context` is the most tokens
    of a text, and defaults to the length that the model was trained for. The cache takes memory as
    the text grows. `sequences` is the most texts that `generate_many` runs at once, up to 64. Steps
    are planned for that many, so a single text is fastest with 1. `draft` is a smaller model with
    the same vocabulary, or a file with the model's MTP head.

    `progress(what, done, total)` is called while loading, and whenever a call has to wait for
    kernels. Another architecture, or a setting that would be ignored, raises CheckpointError.
    """
    if context is not None:
        context = check_integer(context, "context", 1, MOST_CONTEXT)
    sequences = check_integer(sequences, "sequences", 1, SLOTS)
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress is {progress!r}; it must be a function, or None")
    if not (draft is None or isinstance(draft, str | os.PathLike)):
        raise TypeError(f"draft is {draft!r:.80}; it must be a path, a name or None")
    source = Source(path, device=device, format=format)
    drafts = None if draft is None else Source(draft, device=device, format=format)
    return Model(start(source, drafts, context, sequences, progress or (lambda *_: None)), source)


class Model:
    """A decoder with its cache, from `load`. Threads and generators are served in turn."""

    def __init__(self, engine: Engine, source: Source) -> None:
        self._engine, self._device, self._source = engine, engine.room.device, source
        self._tokenizer = source.tokenizer(engine.decoder.vocabulary)
        self._end_tokens = end_tokens(source.settings, source.folder)

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings that the model's own files give, as arguments of `generate`."""
        return read_sampling(self._source.settings, self._source.folder)

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a text, unless `generate` is given others."""
        return self._end_tokens

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def context(self) -> int:
        return self._engine.room.context

    @property
    def device(self) -> str:
        return self._device.name

    @making_room
    def forward(self, ids: Sequence[int] | Array) -> Array:
        """The float32 logits after each token, as a NumPy or CuPy array of (T, vocabulary).

        The tokens join the cache. After `generate`, that holds all of its text but the last token.
        """
        ids = check_ids(ids, "ids", self._engine.decoder.vocabulary)
        with self._engine.lock:
            if (needed := self._engine.scored_length + len(ids)) > self.context:
                raise ValueError(self._is_full(needed))
            logits = self._device.empty((len(ids), self._engine.decoder.vocabulary), FLOAT32)
            if isinstance(self._device, Gpu):
                self._device.synchronize()  # The caller's stream may still be using that memory.
            self._engine.forward(ids, logits)
        return logits

    def reset(self) -> None:
        """Let the next `forward` start a new text."""
        self._engine.score_from(None)

    def generate(
        self,
        ids: Sequence[int] | Array,
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        seed: int = 0,
        stop: Iterable[int] | None = None,
        speculate: int | None = None,
    ) -> Tokens:
        """Yield the tokens that follow `ids`. They depend on the arguments alone.

        `repetition_penalty` divides the positive logits of all tokens in the text, and multiplies
        the negative ones. `presence_penalty` is subtracted for those that have been generated. At a
        temperature of 0 the likeliest token then follows. Otherwise it is drawn from the `top_k`
        likeliest, of those from the fewest that hold `top_p` of their probability, and of those
        from the ones with at least `min_p` of the likeliest's.

        The text ends before a token in `stop`; None means the model's end tokens. If it outgrows
        the context, a ValueError follows the last token that fits.

        `speculate` drafts so many tokens for each step, and at most three: with the draft model,
        or else the MTP head, or else by looking them up in the text. None drafts with a model or a
        head while that pays. It changes only the speed.
        """
        sampling = check_sampling(
            self._engine.decoder.vocabulary,
            seed=seed,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
        )
        request = self._request(ids, "ids", max_tokens, sampling, self._stop_tokens(stop))
        if speculate is not None:
            speculate = check_integer(speculate, "speculate", 0)
        overflow = self._is_full(self.context + 1) if request.max_tokens < max_tokens else None
        return Tokens(self._engine, request, speculate, overflow)

    def generate_many(
        self,
        prompts: Iterable[Sequence[int] | Array],
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        seed: int | Sequence[int] = 0,
        stop: Iterable[int] | None = None,
        speculate: int | None = None,
    ) -> Batch:
        """Yield (index, token) for the texts that `generate` would give for these prompts.

        Up to `load`'s `sequences` texts run at once, and the next starts as one ends. `seed` may
        have one for each prompt. All prompts are checked before any runs. A text that fills the
        context ends there, as at `max_tokens`. A batch never drafts, whatever `speculate` is.
        """
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts is a {type(prompts).__name__}; it must be a list of prompts")
        prompts, ends = list(prompts), self._stop_tokens(stop)
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise ValueError(f"seed lists {len(seeds)} for {len(prompts)} prompts; give one each")
        check_integer(0 if speculate is None else speculate, "speculate", 0)
        sampling = partial(
            check_sampling,
            self._engine.decoder.vocabulary,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
        )
        requests = [
            self._request(ids, f"prompt {index}", max_tokens, sampling(seed=own), ends)
            for index, (ids, own) in enumerate(zip(prompts, seeds, strict=True))
        ]
        return Batch(self._engine, requests)

    def _stop_tokens(self, stop: Iterable[int] | None) -> frozenset[int]:
        size = self._engine.decoder.vocabulary
        return self._end_tokens if stop is None else frozenset(check_ids(stop, "stop", size))

    def _request(
        self, ids: Any, name: str, max_tokens: int, sampling: Sampling, stop: frozenset[int]
    ) -> Request:
        if not (prompt := check_ids(ids, name, self._engine.decoder.vocabulary)):
            raise ValueError(f"{name} is empty; a model needs at least one token to go on from")
        if len(prompt) > self.context:
            raise ValueError(self._is_full(len(prompt), name))
        room = self.context + 1 - len(prompt)
        return Request(
            prompt, min(check_integer(max_tokens, "max_tokens", 0), room), sampling, stop
        )

    def _is_full(self, needed: int, what: str = "the text") -> str:
        return (
            f"the context is full: {what} needs {needed} tokens, but the model has "
            f"context={self.context}; shorten the text, or give a longer context"
        )

    def __repr__(self) -> str:
        return f"<Model on {self.device} with a context of {self.context}>"
