"""Causal self-attention with RoPE, in which groups of Q's heads share a head of K and V."""

from cuqmv._arrays import FLOAT32, Array
from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.gguf_layers import FULL, every
from cuqmv._models.config import Config, Section
from cuqmv._models.layers.records import Heads, Norm
from cuqmv._models.layers.rope import Rope
from cuqmv._models.passes import Pass
from cuqmv._models.state import KvState
from cuqmv._models.tensors import Tensors
from cuqmv._plan.attention import MOST_HEAD


class Attention:
    def __init__(
        self,
        t: Tensors,
        norm: Norm,
        heads: Heads,
        rope: Rope,
        window: int | None,
        *,
        qkv_bias: bool = False,
        o_bias: bool | None = False,
        head_norms: bool = False,  # Each head of Q and of K gets a norm.
        norms_values: bool = False,  # Each head of V gets one, without a gain.
        keys_are_values: bool = False,  # V is K before its norm and RoPE.
        is_gated: bool = False,  # A gate follows each head of Q; its sigmoid scales the output.
        has_sinks: bool = False,
        scale: float | None = None,  # Of the scores. None is 1 / sqrt(size).
    ) -> None:
        """`norm` is that of the input."""
        self.state = KvState(heads.kv_heads, heads.size, window)
        self._norm, self._heads, self._rope, width = norm, heads, rope, len(norm.gain)
        self._is_gated, self._scale = is_gated, scale
        self._value_eps = norm.eps if norms_values else None
        q_width, kv_width = heads.q_heads * heads.size, heads.kv_heads * heads.size
        rows = {"q_proj": q_width * (1 + is_gated), "k_proj": kv_width}
        rows |= {} if keys_are_values else {"v_proj": kv_width}
        self._qkv = t.projection(rows, width, qkv_bias, group="qkv_proj")
        self._head_norms = None
        if head_norms:
            q, k = (t.norm(name, heads.size, norm.eps) for name in ("q_norm", "k_norm"))
            self._head_norms = q, k
        self._sinks = t.upload(t.floats("sinks", heads.q_heads)) if has_sinks else None
        self._o = t.projection({"o_proj": width}, q_width, o_bias)

    def __call__(self, p: Pass, x: Array, out: Array | None = None) -> None:
        """Adds its result to x, or else writes it to `out`."""
        out, residual = (x, x) if out is None else (out, None)
        heads, qkv = self._heads, p.buffer("qkv", self._qkv.rows, FLOAT32)
        parts = self._qkv.results_in(qkv)
        q, k, v = (parts[i].reshape(len(x), -1, heads.size) for i in (0, 1, -1))
        q, gate = (q[:, ::2], q[:, 1::2]) if self._is_gated else (q, None)
        attended = p.buffer("attended", heads.q_heads * heads.size)
        p.linear(x, self._qkv, *parts, norm=self._norm)
        p.attend(
            self.state,
            q,
            k,
            v,
            attended,
            heads,
            self._rope,
            norms=self._head_norms,
            scale=self._scale,
            sinks=self._sinks,
            gate=gate,
            value_eps=self._value_eps,
        )
        p.linear(attended, self._o, out, residual=residual)


def read_heads(
    c: Section, kv_key: str = "num_key_value_heads", size_key: str = "head_dim"
) -> Heads:
    q_key, kv_key, size_key = map(c.name, ("num_attention_heads", kv_key, size_key))
    q_heads = c.count(q_key)
    kv_heads = c.count(kv_key, q_heads)
    size = c.count(size_key, c.count("hidden_size") // q_heads)
    if q_heads % kv_heads:
        raise c.file.error(f"{kv_key} is {kv_heads}; it must divide {q_key}, {q_heads}")
    if size % 2 or not 0 < size <= MOST_HEAD:
        raise c.unsupported(
            f"{size_key}, the size of a head, is {size}; it must be even, and at most {MOST_HEAD}"
        )
    return Heads(q_heads, kv_heads, size)


def read_layer_types(c: Config, layers: int, other: str, period: int | None = None) -> list[bool]:
    """Whether each layer is of the `other` kind, and not full attention.

    Without `layer_types`, the last layer of each period is full. With no period, the list is empty.
    """
    kinds = c.names("layer_types") or (every(period, layers, other) if period else [])
    if kinds and (len(kinds) != layers or not {FULL, other} >= set(kinds)):
        raise c.unsupported(
            f"layer_types is {quoted(kinds)}; each of the {layers} must be one of {[FULL, other]}"
        )
    return [kind == other for kind in kinds]
