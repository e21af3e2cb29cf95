"""A pass over some tokens: all that a layer talks to. It lends buffers, and lists operations."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT32, Array, DType, named_dtype
from cuqmv._backends.operations.attend import Attend
from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.blend import Blend
from cuqmv._backends.operations.delta import Delta
from cuqmv._backends.operations.logits import Cap
from cuqmv._backends.operations.product import Mixture, Product
from cuqmv._backends.operations.route import Route
from cuqmv._backends.operations.rows import Rows
from cuqmv._models.layers.records import Heads, Norm, Projection
from cuqmv._models.layers.rope import Rope
from cuqmv._models.memory import STEP_TOKENS, Memory
from cuqmv._models.recurrent import DeltaState
from cuqmv._models.state import KvState
from cuqmv._runtime.device import Gpu
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight


class Pass:
    """A step's rows are the tokens of each of its sequences in turn. A prompt has one sequence."""

    def __init__(
        self,
        memory: Memory,
        tokens: int,
        sequences: int = 1,
        *,
        is_tentative: bool = False,
        is_skewed: bool = False,
    ) -> None:
        """See Delta for `is_tentative`, and Attend for `is_skewed`."""
        self._memory, self._device, self._is_tentative = memory, memory.device, is_tentative
        self._shape, self._rows = (sequences, tokens), sequences * tokens
        self._input = memory.input.of(sequences, tokens)
        self._is_step, self._is_skewed = tokens <= STEP_TOKENS, is_skewed
        self.operations: list[Operation] = []

    def buffer(self, name: str, width: int, dtype: DType | None = None) -> Array:
        """(rows, width). A dtype of None is the residual stream's, which would overflow float16."""
        if dtype is None:
            dtype = named_dtype("bfloat16") if isinstance(self._device, Gpu) else FLOAT32
        return self._memory.buffer(name, width, dtype)[: self._rows]

    def embed(self, weight: QuantizedWeight, out: Array) -> None:
        stored = handle(weight).stored
        self.operations.append(Rows(weights=(stored,), ids=self._input.ids, results=(out,)))

    def blend(
        self,
        out: Array,
        *terms: tuple[Array, Norm | None],
        norm: Norm | None = None,
        residual: Array | None = None,
        scale: float = 1,
        pads: bool = False,
    ) -> None:
        """`scale * (residual + norm(sum of one or two terms, each with its norm))`.

        With `pads`, the first term lacks this pass's padding, and so starts with the first token.
        """
        gains, eps = zip(
            *(each or (None, 0) for each in (*(n for _, n in terms), norm)), strict=True
        )
        blend = Blend(
            terms=tuple(x for x, _ in terms),
            gains=gains,
            eps=eps,
            residual=residual,
            scale=scale,
            seats=self._input.seats if pads else None,
            results=(out,),
        )
        self.operations.append(blend)

    def cap(self, logits: Array, limit: float) -> None:
        self.operations.append(Cap(limit=limit, results=(logits,)))

    def linear(
        self,
        x: Array,
        w: Projection,
        *outs: Array,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> None:
        self.operations.append(
            Product(**self._operands(x, w, norm), results=outs, residual=residual)
        )

    def glu(
        self, x: Array, w: Projection, out: Array, activation: str, norm: Norm | None = None
    ) -> None:
        gated = Product(
            **self._operands(x, w, norm), results=(out,), activation=activation, is_gated=True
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
        bias: Array | None = None,
        scales: Array | None = None,
        shared_ids: range = range(0),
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
                bias=bias,
                scales=scales,
                shared_ids=shared_ids,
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
            **self._operands(x, experts, norm),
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
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        heads: Heads,
        rope: Rope,
        *,
        norms: tuple[Norm, Norm] | None = None,
        scale: float | None = None,
        sinks: Array | None = None,
        gate: Array | None = None,
        value_eps: float | None = None,
    ) -> None:
        """q, k, v and the gate are (rows, heads, size). `norms` are those of Q's heads and of K's.

        With `value_eps`, V's heads get a norm without a gain.
        """
        memory = self._memory
        layout, arrays = memory.stores[state.kind].caches[state]
        (q_gain, q_eps), (k_gain, k_eps) = norms or [(None, 0)] * 2
        attention = Attend(
            cache=layout,
            state=arrays,
            q=self._by_sequence(q),
            k=self._by_sequence(k),
            v=self._by_sequence(v),
            gate=None if gate is None else self._by_sequence(gate),
            results=(out.reshape(*self._shape, -1, heads.size),),
            starts=self._input.starts,
            seats=self._input.seats,
            scale=heads.size**-0.5 if scale is None else scale,
            sinks=sinks,
            q_gain=q_gain,
            q_eps=q_eps,
            k_gain=k_gain,
            k_eps=k_eps,
            v_eps=value_eps,
            frequencies=memory.once(rope, lambda: self._device.upload(_in_fixed_point(rope))),
            magnitude=rope.magnitude,
            interleaved=rope.interleaved,
            planned_sequences=memory.sequences if self._is_step else None,
            is_skewed=self._is_skewed,
            is_settled=True,  # Only earlier passes have written this layer's cache.
        )
        self.operations.append(attention)

    def delta(
        self,
        state: DeltaState,
        qkv: Array,
        gate: Array,
        beta: Array,
        alpha: Array,
        out: Array,
        *,
        conv: Array,
        rates: Array,
        dt_bias: Array,
        norm: Norm,
    ) -> None:
        delta = Delta(
            layout=state.layout,
            state=self._memory.stores[state.kind].arrays[state],
            qkv=self._by_sequence(qkv),
            gate=self._by_sequence(gate),
            beta=self._by_sequence(beta),
            alpha=self._by_sequence(alpha),
            results=(self._by_sequence(out),),
            conv=conv,
            rates=rates,
            dt_bias=dt_bias,
            gain=norm.gain,
            eps=norm.eps,
            starts=self._input.starts,
            seats=self._input.seats,
            is_tentative=self._is_tentative,
        )
        self.operations.append(delta)

    def _by_sequence(self, rows: Array) -> Array:
        """A view, since splitting one axis never takes a copy."""
        return rows.reshape(*self._shape, *rows.shape[1:])

    def _norm_in_blend(self, x: Array, norm: Norm) -> Array | None:
        """If a blend has just written x, it writes the normed x too, which is then given."""
        last = self.operations[-1] if self.operations else None
        if not (isinstance(last, Blend) and last.results[0] is x):
            return None
        normed = self.buffer("normed", x.shape[1])[: len(x)]
        self.operations[-1] = replace(
            last, results=(x, normed), next_gain=norm.gain, next_eps=norm.eps
        )
        return normed

    def _operands(self, x: Array, w: Projection, norm: Norm | None) -> dict[str, Any]:
        if norm and (normed := self._norm_in_blend(x, norm)) is not None:
            x, norm = normed, None
        gain, eps = norm or (None, 0)
        return {
            "x": x,
            "weights": tuple(handle(part).stored for part in w.parts),
            "biases": w.biases,
            "gain": gain,
            "eps": eps,
            "is_settled": True,
            # A token must get the same bits whatever drafts or other sequences come with it.
            "invariant_up_to": self._memory.step_rows if self._is_step else None,
        }


def _in_fixed_point(rope: Rope) -> Array:
    return np.array([int(f / math.tau % 1 * 2**64) for f in rope.frequencies], np.uint64)
