"""The gated MLP: down(activation(gate(x)) * up(x))."""

from cuqmv._arrays import Array
from cuqmv._models.config import Config
from cuqmv._models.layers.records import Norm
from cuqmv._models.passes import Pass
from cuqmv._models.tensors import Tensors

# By their names in transformers.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class GatedMlp:
    def __init__(
        self, t: Tensors, norm: Norm, hidden: int, activation: str, *, bias: bool = False
    ) -> None:
        """`norm` is that of the input."""
        self._norm, self._hidden, self._activation, width = norm, hidden, activation, len(norm.gain)
        rows = {"gate_proj": hidden, "up_proj": hidden}
        self._gate_up = t.projection(rows, width, bias, group="gate_up_proj")
        self._down = t.projection({"down_proj": width}, hidden, bias)

    def __call__(self, p: Pass, x: Array) -> None:
        """Adds its result to x."""
        hidden = p.buffer("hidden", self._hidden)
        p.glu(x, self._gate_up, hidden, self._activation, norm=self._norm)
        p.linear(hidden, self._down, x, residual=x)


def read_activation(c: Config) -> str:
    return _ACTIVATIONS[c.choice("hidden_act", _ACTIVATIONS)]
