"""From a `device` argument to a Device."""

import re
import sys
from typing import TYPE_CHECKING, TypeAlias, Union

from cuqmv._runtime.device import CPU, Device, Gpu, NoGpuError

if TYPE_CHECKING:
    import cupy
    import torch

DeviceLike: TypeAlias = Union[str, "torch.device", "cupy.cuda.Device", None]


def find_gpu(index: int | None = None) -> Gpu:
    """The GPU of this number, or the current one."""
    try:
        from cuqmv._runtime import cuda
    except ImportError as error:
        raise NoGpuError(
            f"GPU work needs CuPy and cuda-bindings, but importing them failed ({error}); "
            "install cuqmv with the extra that fits the driver, cuqmv[cuda12] or cuqmv[cuda13]"
        ) from error
    return cuda.find(index)


def open_gpus() -> list[Gpu]:
    cuda = sys.modules.get("cuqmv._runtime.cuda")
    return list(cuda.OPEN.values()) if cuda else []


def resolve(device: "DeviceLike | Device") -> Device:
    if isinstance(device, Device):
        return device
    if device is None:
        try:
            return find_gpu()
        except NoGpuError:
            return CPU
    name = _name(device)
    rule = "it must be 'cpu', 'cuda', a numbered GPU such as 'cuda:1', or torch's or CuPy's device"
    if name is None:
        raise TypeError(f"device is {device!r}; {rule}")
    if name == "cpu":
        return CPU
    if not re.fullmatch(r"cuda(:[0-9]+)?", name):
        raise ValueError(f"device is {device!r}; {rule}")
    return find_gpu(int(name[5:]) if ":" in name else None)


def _name(device: object) -> str | None:
    if isinstance(device, str):
        return device
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(device, torch.device):
        return "cpu" if device.type == "cpu" else str(device)
    if cupy and isinstance(device, cupy.cuda.Device):
        return f"cuda:{device.id}"
    return None
