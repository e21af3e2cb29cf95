"""A pass over some tokens: all that a layer talks to. It lends buffers, and lists operations."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT32, Array, DType, named_dtype
from cuqmv._backends.operations.attend import Attend
from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.product import Mixture, Product
from cuqmv._backends.operations.route import Route
from cuqmv._backends.operations.rows import Rows
from cuqmv._models.layers.records import Heads, Norm, Projection
from cuqmv._models.layers.rope import Rope
from cuqmv._models.state import KvState
from cuqmv._plan.attention import INVARIANT_TOKENS
from cuqmv._runtime.device import Device, Gpu
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight


class Memory:
    """The arrays that all passes of a model share. A pass has at most `rows` tokens."""

    def __init__(self, stores: dict[Hashable, Any], rows: int, device: Device) -> None:
        self.stores, self.rows, self.device = stores, rows, device
        # One copy fills all three. See Attend for what the first two mean.
        self.input = device.empty((3 + rows,), np.int32)
        self.starts, self.seats, self.ids = self.input[:1], self.input[None, 1:3], self.input[3:]
        self._made: dict[Hashable, Array] = {}

    def once(self, key: Hashable, make: Callable[[], Array]) -> Array:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


class Pass:
    def __init__(self, memory: Memory, tokens: int) -> None:
        self._memory, self._device, self._tokens = memory, memory.device, tokens
        self.operations: list[Operation] = []

    def buffer(self, name: str, width: int, dtype: DType | None = None) -> Array:
        """(rows, width). A dtype of None is the residual stream's, which would overflow float16."""
        if dtype is None:
            dtype = named_dtype("bfloat16") if isinstance(self._device, Gpu) else FLOAT32
        shape = self._memory.rows, width
        whole = self._memory.once((name, width, dtype), lambda: self._device.empty(shape, dtype))
        return whole[: self._tokens]

    def embed(self, weight: QuantizedWeight, out: Array) -> None:
        ids = self._memory.ids[: self._tokens]
        self.operations.append(Rows(weights=(handle(weight).stored,), ids=ids, results=(out,)))

    def linear(
        self,
        x: Array,
        w: Projection,
        *outs: Array,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> None:
        self.operations.append(Product(**_operands(x, w, norm), results=outs, residual=residual))

    def glu(
        self, x: Array, w: Projection, out: Array, activation: str, norm: Norm | None = None
    ) -> None:
        gated = Product(
            **_operands(x, w, norm), results=(out,), activation=activation, is_gated=True
        )
        self.operations.append(gated)

    def route(
        self,
        x: Array,
        router: Array,
        ids: Array,
        expert_weights: Array,
        normalize: bool,
        norm: Norm | None = None,
    ) -> None:
        (gain, eps), results = norm or (None, 0), (ids, expert_weights)
        self.operations.append(
            Route(
                x=x,
                router=router,
                gain=gain,
                eps=eps,
                is_settled=True,
                normalizes=normalize,
                results=results,
            )
        )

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
        mixture = Mixture(
            **_operands(x, experts, norm),
            ids=ids,
            expert_weights=expert_weights,
            activation=activation,
            residual=residual,
            results=(out,),
        )
        self.operations.append(mixture)

    def attend(
        self,
        state: KvState,
        qkv: Array,
        out: Array,
        heads: Heads,
        rope: Rope,
        norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        """`qkv` has the heads of Q, then K, then V. `norms` are those of Q's heads and of K's."""
        memory, by_head = self._memory, qkv.reshape(1, self._tokens, -1, heads.size)
        layout, arrays = memory.stores[state.kind].caches[state]
        (q_gain, q_eps), (k_gain, k_eps) = norms or [(None, 0)] * 2
        attention = Attend(
            cache=layout,
            state=arrays,
            q=by_head[:, :, : heads.q_heads],
            k=by_head[:, :, heads.q_heads : -heads.kv_heads],
            v=by_head[:, :, -heads.kv_heads :],
            results=(out.reshape(1, self._tokens, -1, heads.size),),
            starts=memory.starts,
            seats=memory.seats,
            scale=heads.size**-0.5,
            q_gain=q_gain,
            q_eps=q_eps,
            k_gain=k_gain,
            k_eps=k_eps,
            frequencies=memory.once(rope, lambda: self._device.upload(_in_fixed_point(rope))),
            magnitude=rope.magnitude,
            interleaved=rope.interleaved,
            is_settled=True,  # Only earlier passes have written this layer's cache.
        )
        self.operations.append(attention)


def _operands(x: Array, w: Projection, norm: Norm | None) -> dict[str, Any]:
    gain, eps = norm or (None, 0)
    return {
        "x": x,
        "weights": tuple(handle(part).stored for part in w.parts),
        "biases": w.biases,
        "gain": gain,
        "eps": eps,
        "is_settled": True,
        # A token must get the same bits whether or not guessed ones come with it.
        "invariant_up_to": INVARIANT_TOKENS if len(x) <= INVARIANT_TOKENS else None,
    }


def _in_fixed_point(rope: Rope) -> Array:
    return np.array([int(f / math.tau % 1 * 2**64) for f in rope.frequencies], np.uint64)
