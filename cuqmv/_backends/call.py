"""The one description of a call, whatever the operation and the device."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Call(NamedTuple):
    """`results[i] = activation(x @ weights[i].T + biases[i]) + residual`, with these variations:

    - With a `gain`, x first goes through an RMS norm.
    - With `ids`, each row of the result takes the expert that its id names.
    - If it `is_gated` there is one result, the activation of the first sum times the second.
    - With a `mix`, the third weight multiplies that gated result, and each token's rows are added
      up with those weights. The residual comes last.
    - With a `router` in place of weights, the results are the ids of each token's largest sums, and
      their `activation`, which it `normalizes` or not.
    - With no x, the result is the weight itself, or its rows that `ids` names.

    On its way a call holds the caller's arrays, then views of them, and then only their layouts.
    """

    weights: tuple[Any, ...]
    x: Any
    results: tuple[Any, ...]
    biases: tuple[Any, ...] = ()
    residual: Any = None
    ids: Any = None
    activation: str | None = None
    is_gated: bool = False
    gain: Any = None
    eps: float = 0
    invariant_up_to: int | None = None  # A row gets the same bits in any call of so many or fewer.
    mix: Any = None
    router: Any = None
    normalizes: bool = False

    @property
    def inputs(self) -> dict[str, Any]:
        biases = {f"bias {i}": bias for i, bias in enumerate(self.biases)}
        usual = {"x": self.x, "ids": self.ids, "residual": self.residual, "gain": self.gain}
        rare = {"weights": self.mix, "router": self.router}
        return usual | biases | {name: array for name, array in rare.items() if array is not None}

    @property
    def outputs(self) -> dict[str, Any]:
        return {f"out {i}": result for i, result in enumerate(self.results)}

    @property
    def arrays(self) -> dict[str, Any]:
        """By the names of their slots, with None for those that are absent."""
        return self.inputs | self.outputs

    def with_inputs(self, convert: Callable[[Any, str], Any]) -> "Call":
        """`convert` is given each input that is there, and the name of its argument."""

        def each(array: Any, name: str) -> Any:
            return None if array is None else convert(array, name)

        return self._replace(
            x=each(self.x, "x"),
            ids=each(self.ids, "ids"),
            biases=tuple(each(bias, "bias") for bias in self.biases),
            residual=each(self.residual, "residual"),
            gain=each(self.gain, "the norm's gain"),
            mix=each(self.mix, "weights"),
            router=each(self.router, "router"),
        )
