"""Whole language models: Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE, for one stream."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from cuqmv._arrays import FLOAT32, Array
from cuqmv._checkpoints import loading
from cuqmv._checkpoints.checkpoint import contents
from cuqmv._checkpoints.end_tokens import end_tokens
from cuqmv._checkpoints.hub import locate
from cuqmv._interop.memory import making_room
from cuqmv._models import opening
from cuqmv._models.arguments import check_ids, check_integer, check_sampling
from cuqmv._models.config import MOST_CONTEXT
from cuqmv._models.sampling import Sampling
from cuqmv._models.text import Text
from cuqmv._models.tokenizer import Tokenizer
from cuqmv._runtime.device import Device, Gpu
from cuqmv._runtime.lookup import DeviceLike

__all__ = ["Model", "Tokenizer", "load"]


def load(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    device: DeviceLike = None,
    context: int | None = 4096,
    progress: Callable[[str, int, int], object] | None = None,
) -> "Model":
    """Open a model from anything that `cuqmv.load` reads, or by its Hugging Face name.

    Float matrices are quantized to `format`, or else kept in 16 bits. `context` is the most tokens
    that the cache holds. `progress(what, done, total)` is called while loading, and whenever
    kernels are compiled. Another architecture, or a setting that would be ignored, raises
    CheckpointError.
    """
    if context is not None:
        context = check_integer(context, "context", 1, MOST_CONTEXT)
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress is {progress!r}; it must be a function, or None")
    path = locate(path)
    checkpoint = loading.load(path, device=device, format=format)
    source = opening.describe(checkpoint, Path(path).absolute(), context)
    text = opening.start(checkpoint, source, progress or (lambda *_: None))
    tokenizer = Tokenizer(source.settings, source.folder, text.vocabulary)
    ends = end_tokens(source.settings, source.folder)
    return Model(text, contents(checkpoint).device, tokenizer, ends)


class Model:
    """A decoder with its cache, for one thread at a time. It comes from `load`."""

    def __init__(
        self, text: Text, device: Device, tokenizer: Tokenizer, ends: frozenset[int]
    ) -> None:
        self._text, self._device, self._tokenizer, self._end_tokens = text, device, tokenizer, ends
        self._writer: object = None  # The generator whose text the cache holds.

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def context(self) -> int:
        return self._text.context

    @property
    def device(self) -> str:
        return self._device.name

    @making_room
    def forward(self, ids: Sequence[int] | Array) -> Array:
        """The float32 logits after each token, as a NumPy or CuPy array of (T, vocabulary).

        The tokens join the cache. After `generate`, that holds all of its text but the last token.
        """
        ids = check_ids(ids, "ids", self._text.vocabulary)
        self._check_room(self._text.length, len(ids))
        logits = self._device.empty((len(ids), self._text.vocabulary), FLOAT32)
        if isinstance(self._device, Gpu):
            self._device.synchronize()  # The caller's stream may still be using that memory.
        self._writer = None
        self._text.forward(ids, logits)
        return logits

    def reset(self) -> None:
        """Empty the cache."""
        self._writer, self._text.length = None, 0

    def generate(
        self,
        ids: Sequence[int] | Array,
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        stop: Iterable[int] | None = None,
        speculate: int = 0,
    ) -> Iterator[int]:
        """Yield the tokens that follow `ids`. They depend on the arguments alone.

        At a temperature of 0 each is the likeliest. Otherwise it is drawn from the `top_k`
        likeliest, and of those from the fewest that hold `top_p` of their probability. The text
        ends before a token in `stop`; None means the model's end tokens. If it outgrows the
        context, a ValueError follows the last token that fits.

        `speculate` guesses up to so many tokens, and at most three, from the text so far, and
        checks them in one step. That changes only the speed.
        """
        size = self._text.vocabulary
        prompt = check_ids(ids, "ids", size)
        if not prompt:
            raise ValueError("ids is empty; a model needs at least one token to go on from")
        self._check_room(0, len(prompt))
        return self._generate(
            prompt,
            check_integer(max_tokens, "max_tokens", 0),
            check_sampling(temperature, top_k, top_p, seed, size),
            self._end_tokens if stop is None else frozenset(check_ids(stop, "stop", size)),
            check_integer(speculate, "speculate", 0),
        )

    def _generate(
        self, prompt: list[int], wanted: int, sampling: Sampling, stop: frozenset[int], guesses: int
    ) -> Iterator[int]:
        count, done = min(wanted, self.context + 1 - len(prompt)), 0
        while done < count:
            # If the model is used between two tokens, the text is written again from its start.
            self._writer = turn = object()
            for token in islice(self._text.write(prompt, count, sampling, guesses), done, None):
                if token in stop:
                    return
                done += 1
                yield token
                if self._writer is not turn:
                    break
        if count < wanted:
            self._check_room(self.context, 1)

    def _check_room(self, used: int, more: int) -> None:
        if used + more > self.context:
            raise ValueError(
                f"the context is full: the text needs {used + more} tokens, but the model was "
                f"loaded with context={self.context}; shorten the text, or give a longer context"
            )

    def __repr__(self) -> str:
        return f"<Model on {self.device} with a context of {self.context}>"
