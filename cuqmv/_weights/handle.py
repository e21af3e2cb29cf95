"""The inside of a weight, which the library's other folders use and its users do not."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from cuqmv._backends.gpu.replay import Replays
from cuqmv._backends.gpu.tiled import Tiled
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import Device


@dataclass(eq=False)
class Handle:
    stored: Plain | Tiled
    device: Device
    replays: Replays = field(default_factory=dict)

    def plain(self) -> Plain:
        """The plain layout, on the weight's device."""
        return self.stored.to_plain() if isinstance(self.stored, Tiled) else self.stored

    def on_host(self) -> Plain:
        return self.plain().converted(self.device.download)


# Every call of an operation starts with one of these, and an attrgetter takes no Python frame.
handle: Callable[[Any], Handle] = attrgetter("_handle")  # It takes a QuantizedWeight.
fused_replays: Callable[[Any], Replays] = attrgetter("_replays")  # It takes a FusedWeight.
