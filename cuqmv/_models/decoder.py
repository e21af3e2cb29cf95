"""The one decoder: its arrays, and the operations of a pass over some tokens."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT32, Array, DType, Shape, named_dtype
from cuqmv._backends.call import Call
from cuqmv._models import rope
from cuqmv._models.architectures import Config
from cuqmv._models.attention import STEP_TOKENS, Attend
from cuqmv._models.attention_launches import cache_shape
from cuqmv._models.runner import Operation
from cuqmv._models.sampling import Pick, Sampling
from cuqmv._models.weights import Mlp, Projection, Weights
from cuqmv._runtime.device import Device, Gpu
from cuqmv._runtime.queue import Queue
from cuqmv._weights.handle import handle

PIECE_TOKENS = 1024  # The most in one pass. It bounds the memory, and fills the GEMM.


class Decoder:
    def __init__(
        self, config: Config, weights: Weights, context: int, device: Device, queue: Queue
    ) -> None:
        self._config, self._weights, self.context = config, weights, context
        self.vocabulary, widths = weights.embedding.shape[0], config.heads.widths
        self._cache = device.empty(*cache_layout(config, context, device))
        frequencies = config.rope.frequencies / weights.rope_divisors
        self._turns = device.upload(
            rope.turns(config.rope._replace(frequencies=frequencies), context)
        )

        # A real model's residual stream overflows float16.
        dtype = named_dtype("bfloat16") if isinstance(device, Gpu) else FLOAT32
        rows = min(context, PIECE_TOKENS)
        self._x = device.empty((rows, config.width), dtype)
        self._qkv = device.empty((rows, sum(widths)), FLOAT32)
        self._attended = device.empty((rows, widths[0]), dtype)
        self._hidden = device.empty((rows, config.hidden), dtype)
        routes = rows, config.experts.choices if config.experts else 1
        self._choices, self._mix = device.empty(routes, np.int32), device.empty(routes, FLOAT32)
        self.logits = device.empty((STEP_TOKENS, self.vocabulary), FLOAT32)

        self.input = device.empty((1 + rows,), np.int32)  # The first position, and then the ids.
        self.sampling = device.empty((ctypes.sizeof(Sampling),), np.uint8)
        self.picks = queue.mailbox(context + 1)
        self._attention_counters = device.upload(np.zeros(widths[0] // config.heads.size, np.int32))
        self._pick_counters = device.upload(np.zeros(STEP_TOKENS + 1, np.uint64))

    def layers(self, tokens: int) -> Iterator[Operation]:
        """From the ids to the residual stream after the last layer."""
        config, start = self._config, self.input[:1]
        x, qkv, attended = (array[:tokens] for array in (self._x, self._qkv, self._attended))
        first_k, kv, _ = config.heads.widths
        q, k, v = qkv[:, :first_k], qkv[:, first_k:-kv], qkv[:, -kv:]

        yield Call(
            (handle(self._weights.embedding).stored,), None, (x,), ids=self.input[1 : 1 + tokens]
        )
        for index, layer in enumerate(self._weights.layers):
            yield self._product(x, layer.qkv, q, k, v)
            yield Attend(
                config.heads,
                qkv,
                attended,
                start,
                self._cache[index],
                self._turns,
                min(config.windows[index] or self.context, self.context),
                layer.head_gains,
                config.eps,
                self._attention_counters,
            )
            yield self._product(attended, layer.o, x, residual=x)
            yield from self._mlp(x, layer.mlp)

    def _mlp(self, x: Array, mlp: Mlp) -> Iterator[Call]:
        config, gate_up, tokens = self._config, mlp.gate_up, len(x)
        gated = {"activation": config.activation, "is_gated": True}
        if mlp.router is None or not config.experts:
            yield self._product(x, gate_up, self._hidden[:tokens], **gated)
            yield self._product(self._hidden[:tokens], mlp.down, x, residual=x)
            return
        ids, mix = self._choices[:tokens], self._mix[:tokens]
        routing = Call((), x, (ids, mix), (None,), activation="softmax", gain=gate_up.gain)
        yield routing._replace(
            eps=config.eps, router=mlp.router, normalizes=config.experts.normalizes
        )
        experts = Projection(gate_up.parts + mlp.down.parts, (None,) * 3, gate_up.gain)
        yield self._product(x, experts, x, residual=x, ids=ids, mix=mix, **gated)

    def head(self, tokens: int, logits: Array) -> Call:
        """For as many of the last tokens as `logits` has rows."""
        return self._product(self._x[tokens - len(logits) : tokens], self._weights.head, logits)

    def pick(self, tokens: int, logits: Array, cuts_off: bool) -> Pick:
        start, ids = self.input[:1], self.input[1 : 1 + tokens]
        return Pick(logits, self.sampling, cuts_off, start, ids, self.picks, self._pick_counters)

    def _product(self, x: Array, w: Projection, *results: Array, **options: Any) -> Call:
        return Call(
            tuple(handle(part).stored for part in w.parts),
            x,
            results,
            w.biases,
            gain=w.gain,
            eps=self._config.eps,
            invariant_up_to=STEP_TOKENS if len(x) <= STEP_TOKENS else None,
            **options,
        )


def cache_layout(config: Config, context: int, device: Device) -> tuple[Shape, DType]:
    heads, layers = config.heads, len(config.windows)
    if isinstance(device, Gpu):
        return (layers, *cache_shape(heads, context)), np.dtype(np.uint8)
    return (layers, 2, heads.kv_heads, context, heads.size), FLOAT32
