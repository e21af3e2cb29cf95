"""The gated MLP: down(activation(gate(x)) * up(x))."""

from cuqmv._arrays import Array
from cuqmv._models.config import Config
from cuqmv._models.layers.records import Norm, Projection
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
        self._norm, self._hidden, self._activation = norm, hidden, activation
        self._gate_up, self._down = read_gate_up_down(t, hidden, len(norm.gain), bias)

    def __call__(self, p: Pass, x: Array, out: Array | None = None) -> None:
        """Adds its result to x, or else writes it to `out`."""
        out, residual = (x, x) if out is None else (out, None)
        hidden = p.buffer("hidden", self._hidden)
        p.glu(x, self._gate_up, hidden, self._activation, norm=self._norm)
        p.linear(hidden, self._down, out, residual=residual)


def read_gate_up_down(
    t: Tensors, hidden: int, width: int, bias: bool = False
) -> tuple[Projection, Projection]:
    gate_up = t.projection({"gate_proj": hidden, "up_proj": hidden}, width, bias, "gate_up_proj")
    return gate_up, t.projection({"down_proj": width}, hidden, bias)


def read_activation(c: Config, key: str = "hidden_act") -> str:
    return _ACTIVATIONS[c.choice(key, _ACTIVATIONS)]
