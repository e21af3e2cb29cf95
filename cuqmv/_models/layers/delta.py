"""The gated delta net: linear attention, whose state has one size however long the text is."""

import numpy as np

from cuqmv._arrays import FLOAT32, Array, ceil_div
from cuqmv._models.config import Config
from cuqmv._models.layers.records import Norm, Projection
from cuqmv._models.passes import Pass
from cuqmv._models.recurrent import DeltaState
from cuqmv._models.tensors import Tensors
from cuqmv._plan.delta import DeltaLayout, why_unsupported


class DeltaNet:
    def __init__(self, t: Tensors, norm: Norm, layout: DeltaLayout) -> None:
        """`norm` is that of the input."""
        self.state, self._norm, width = DeltaState(layout), norm, len(norm.gain)
        heads, self._inner = layout.value_heads, layout.value_heads * layout.value_size
        channels = layout.channels

        rows = {"in_proj_qkv": channels, "in_proj_z": self._inner}
        wide = t.projection(rows, width, False, group="in_proj_qkv_z")
        rows = {"in_proj_b": heads, "in_proj_a": heads}
        narrow = t.projection(rows, width, False, group="in_proj_b_a")
        self._in = Projection(wide.parts + narrow.parts, wide.biases + narrow.biases)
        self._conv = t.upload(t.floats("conv1d", channels, layout.taps))
        rates = t.floats("A_log", heads)
        self._rates = t.upload(rates if t.is_gguf else -np.exp(rates))
        self._dt_bias = t.upload(t.floats("dt_bias", heads))
        # Unlike the other gains of its model, this one is stored as it multiplies.
        self._head_norm = Norm(t.upload(t.floats("norm", layout.value_size)), norm.eps)
        self._out = t.projection({"out_proj": width}, self._inner, False)

    def __call__(self, p: Pass, x: Array) -> None:
        """Adds its result to x."""
        inputs = p.buffer("delta inputs", 4 * ceil_div(self._in.rows, 4), FLOAT32)
        qkv, gate, beta, alpha = self._in.results_in(inputs)
        attended = p.buffer("attended", self._inner)
        p.linear(x, self._in, qkv, gate, beta, alpha, norm=self._norm)
        p.delta(
            self.state,
            qkv,
            gate,
            beta,
            alpha,
            attended,
            conv=self._conv,
            rates=self._rates,
            dt_bias=self._dt_bias,
            norm=self._head_norm,
        )
        p.linear(attended, self._out, x, residual=x)


def read_delta_layout(c: Config) -> DeltaLayout:
    layout = DeltaLayout(
        key_heads=c.count("linear_num_key_heads"),
        value_heads=c.count("linear_num_value_heads"),
        key_size=c.count("linear_key_head_dim"),
        value_size=c.count("linear_value_head_dim"),
        taps=c.count("linear_conv_kernel_dim"),
        is_tiled=c.is_gguf,  # llama.cpp's converter reorders the value heads.
    )
    if problem := why_unsupported(layout):
        raise c.unsupported(problem)
    return layout
