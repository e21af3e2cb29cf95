"""A pass over some tokens: all that a layer talks to. It lends buffers, and lists operations."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT32, Array, DType, Shape, named_dtype
from cuqmv._backends.call import Call
from cuqmv._models import attention
from cuqmv._models.attention import STEP_TOKENS, Attend
from cuqmv._models.attention_launches import cache_shape
from cuqmv._models.layers.records import Heads, KvState, Norm, Projection
from cuqmv._models.layers.rope import Rope, cos_sin
from cuqmv._runtime.device import Device, Gpu
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight


class Memory:
    """The arrays that all passes of a model share. A pass has at most `rows` tokens."""

    def __init__(self, states: Iterable[KvState], context: int, rows: int, device: Device) -> None:
        self.context, self.rows, self.device = context, rows, device
        self.caches = {s: device.empty(*cache_layout(s, context, device)) for s in states}
        self.input = device.empty((1 + rows,), np.int32)  # The first position, and then the ids.
        self._made: dict[Hashable, Array] = {}

    def once(self, key: Hashable, make: Callable[[], Array]) -> Array:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


class Pass:
    def __init__(self, memory: Memory, tokens: int) -> None:
        self._memory, self._device, self._tokens = memory, memory.device, tokens
        self.operations: list[Call | Attend] = []

    def buffer(self, name: str, width: int, dtype: DType | None = None) -> Array:
        """(rows, width). A dtype of None is the residual stream's, which would overflow float16."""
        if dtype is None:
            dtype = named_dtype("bfloat16") if isinstance(self._device, Gpu) else FLOAT32
        shape = self._memory.rows, width
        whole = self._memory.once((name, width, dtype), lambda: self._device.empty(shape, dtype))
        return whole[: self._tokens]

    def embed(self, weight: QuantizedWeight, out: Array) -> None:
        ids = self._memory.input[1 : 1 + self._tokens]
        self.operations.append(Call((handle(weight).stored,), None, (out,), ids=ids))

    def linear(
        self,
        x: Array,
        projection: Projection,
        *outs: Array,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> None:
        self._product(x, projection, outs, norm, residual=residual)

    def glu(
        self,
        x: Array,
        projection: Projection,
        out: Array,
        activation: str,
        norm: Norm | None = None,
    ) -> None:
        self._product(x, projection, (out,), norm, activation=activation, is_gated=True)

    def route(
        self,
        x: Array,
        router: Array,
        ids: Array,
        expert_weights: Array,
        normalize: bool,
        norm: Norm | None = None,
    ) -> None:
        gain, eps = norm or (None, 0)
        call = Call((), x, (ids, expert_weights), (None,), activation="softmax", gain=gain, eps=eps)
        self.operations.append(call._replace(router=router, normalizes=normalize))

    def moe(
        self,
        x: Array,
        gate_up: Projection,
        down: Projection,
        ids: Array,
        expert_weights: Array,
        out: Array,
        activation: str,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> None:
        experts = Projection(gate_up.parts + down.parts, gate_up.biases + down.biases)
        routes = {"ids": ids, "mix": expert_weights, "activation": activation, "is_gated": True}
        self._product(x, experts, (out,), norm, residual=residual, **routes)

    def attend(
        self,
        state: KvState,
        qkv: Array,
        out: Array,
        heads: Heads,
        rope: Rope,
        norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        """`qkv` is float32: the heads of Q, then K, then V. `norms` are those of Q's and of K's."""
        memory, upload = self._memory, self._device.upload
        group = heads.q_heads // heads.kv_heads
        operation = Attend(
            attention.Heads(heads.kv_heads, group, heads.size, rope.interleaved),
            qkv,
            out,
            memory.input[:1],
            memory.caches[state],
            memory.once(rope, lambda: upload(cos_sin(rope, memory.context))),
            min(state.window or memory.context, memory.context),
            (norms[0].gain, norms[1].gain) if norms else None,
            norms[0].eps if norms else 0,
            memory.once(heads, lambda: upload(np.zeros(heads.q_heads, np.int32))),
        )
        self.operations.append(operation)

    def _product(
        self, x: Array, w: Projection, outs: tuple[Array, ...], norm: Norm | None, **options: Any
    ) -> None:
        gain, eps = norm or (None, 0)
        call = Call(
            tuple(handle(part).stored for part in w.parts),
            x,
            outs,
            w.biases,
            gain=gain,
            eps=eps,
            invariant_up_to=STEP_TOKENS if len(x) <= STEP_TOKENS else None,
            **options,
        )
        self.operations.append(call)


def cache_layout(state: KvState, context: int, device: Device) -> tuple[Shape, DType]:
    if isinstance(device, Gpu):
        heads = attention.Heads(state.kv_heads, 1, state.head_size, False)
        return cache_shape(heads, context), np.dtype(np.uint8)
    return (2, state.kv_heads, context, state.head_size), FLOAT32
