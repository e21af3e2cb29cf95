"""Whole language models: Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from cuqmv._models.engine import Engine, Request
from cuqmv._models.tokenizer import Tokenizer
from cuqmv._runtime.device import Device, Gpu
from cuqmv._runtime.lookup import DeviceLike

__all__ = ["Model", "Tokenizer", "load"]


def load(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    device: DeviceLike = None,
    context: int | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> "Model":
    """Open a model from anything that `cuqmv.load` reads, or by its Hugging Face name.

    Float matrices are quantized to `format`, or else kept in 16 bits. `context` is the most tokens
    of a text, and defaults to the length that the model was trained for. The cache takes memory as
    the text grows. `progress(what, done, total)` is called while loading, and whenever a call has
    to wait for kernels. Another architecture, or a setting that would be ignored, raises
    CheckpointError.
    """
    if context is not None:
        context = check_integer(context, "context", 1, MOST_CONTEXT)
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress is {progress!r}; it must be a function, or None")
    path = locate(path)
    checkpoint = loading.load(path, device=device, format=format)
    source = opening.describe(checkpoint, Path(path).absolute(), context)
    engine = opening.start(checkpoint, source, progress or (lambda *_: None))
    tokenizer = Tokenizer(source.settings, source.folder, engine.vocabulary)
    ends = end_tokens(source.settings, source.folder)
    return Model(engine, contents(checkpoint).device, tokenizer, ends)


class Model:
    """A decoder with its cache, from `load`. Threads and generators are served in turn."""

    def __init__(
        self, engine: Engine, device: Device, tokenizer: Tokenizer, ends: frozenset[int]
    ) -> None:
        self._engine, self._device = engine, device
        self._tokenizer, self._end_tokens = tokenizer, ends

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a text, unless `generate` is given others."""
        return self._end_tokens

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def context(self) -> int:
        return self._engine.context

    @property
    def device(self) -> str:
        return self._device.name

    @making_room
    def forward(self, ids: Sequence[int] | Array) -> Array:
        """The float32 logits after each token, as a NumPy or CuPy array of (T, vocabulary).

        The tokens join the cache. After `generate`, that holds all of its text but the last token.
        """
        ids = check_ids(ids, "ids", self._engine.vocabulary)
        with self._engine.lock:
            self._check_room(self._engine.length, len(ids))
            logits = self._device.empty((len(ids), self._engine.vocabulary), FLOAT32)
            if isinstance(self._device, Gpu):
                self._device.synchronize()  # The caller's stream may still be using that memory.
            self._engine.forward(ids, logits)
        return logits

    def reset(self) -> None:
        """Let the next `forward` start a new text."""
        self._engine.reset()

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
        size = self._engine.vocabulary
        prompt = check_ids(ids, "ids", size)
        if not prompt:
            raise ValueError("ids is empty; a model needs at least one token to go on from")
        self._check_room(0, len(prompt))
        wanted = check_integer(max_tokens, "max_tokens", 0)
        request = Request(
            prompt,
            min(wanted, self.context + 1 - len(prompt)),
            check_sampling(temperature, top_k, top_p, seed, size),
            self._end_tokens if stop is None else frozenset(check_ids(stop, "stop", size)),
            check_integer(speculate, "speculate", 0),
        )
        return self._generate(request, wanted)

    def _generate(self, request: Request, wanted: int) -> Iterator[int]:
        done = 0
        for done, token in enumerate(self._engine.generate(request), 1):  # noqa: B007
            yield token
        if done == request.max_tokens < wanted:
            self._check_room(self.context, 1)

    def _check_room(self, used: int, more: int) -> None:
        if used + more > self.context:
            raise ValueError(
                f"the context is full: the text needs {used + more} tokens, but the model has "
                f"context={self.context}; shorten the text, or give a longer context"
            )

    def __repr__(self) -> str:
        return f"<Model on {self.device} with a context of {self.context}>"
