"""Causal self-attention with RoPE, in which groups of Q's heads share a head of K and V."""

from cuqmv._arrays import FLOAT32, Array
from cuqmv._checkpoints.files import quoted
from cuqmv._models.config import Config
from cuqmv._models.layers.records import Heads, Norm
from cuqmv._models.layers.rope import Rope
from cuqmv._models.passes import Pass
from cuqmv._models.state import KvState
from cuqmv._models.tensors import Tensors
from cuqmv._plan.attention import MOST_HEAD

_SLIDES = {"full_attention": False, "sliding_attention": True}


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
        head_norms: bool = False,
    ) -> None:
        """`norm` is that of the input. With `head_norms`, each head of Q and of K gets one too."""
        self.state = KvState(heads.kv_heads, heads.size, window)
        self._norm, self._heads, self._rope, width = norm, heads, rope, len(norm.gain)
        rows = dict(zip(("q_proj", "k_proj", "v_proj"), heads.widths, strict=True))
        self._qkv = t.projection(rows, width, qkv_bias, group="qkv_proj")
        self._head_norms = None
        if head_norms:
            q, k = (t.norm(name, heads.size, norm.eps) for name in ("q_norm", "k_norm"))
            self._head_norms = q, k
        self._o = t.projection({"o_proj": width}, heads.widths[0], o_bias)

    def __call__(self, p: Pass, x: Array) -> None:
        """Adds its result to x."""
        q_width, kv_width, _ = widths = self._heads.widths
        qkv, attended = p.buffer("qkv", sum(widths), FLOAT32), p.buffer("attended", q_width)
        q, k, v = qkv[:, :q_width], qkv[:, q_width:-kv_width], qkv[:, -kv_width:]
        p.linear(x, self._qkv, q, k, v, norm=self._norm)
        p.attend(self.state, qkv, attended, self._heads, self._rope, self._head_norms)
        p.linear(attended, self._o, x, residual=x)


def read_heads(c: Config) -> Heads:
    keys = "num_attention_heads", "num_key_value_heads", "head_dim"
    q_key, kv_key, size_key = map(c.name, keys)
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


def read_sliding(c: Config, layers: int) -> list[bool]:
    """Whether each layer has a window, by `layer_types`. It is empty without that setting."""
    kinds = c.names("layer_types")
    if kinds and (len(kinds) != layers or not _SLIDES.keys() >= set(kinds)):
        raise c.unsupported(
            f"layer_types is {quoted(kinds)}; each of the {layers} must be one of {list(_SLIDES)}"
        )
    return [_SLIDES[kind] for kind in kinds]
