"""`cuqmv info`: what is installed, and what is missing."""

import platform
from collections.abc import Callable
from importlib import import_module

import cuqmv
from cuqmv._cli.gpu import current_gpu

_INSTALL = "install cuqmv with the extra that fits the driver, cuqmv[cuda12] or cuqmv[cuda13]"


def run() -> None:
    checks: dict[str, tuple[Callable[[], str], str]] = {
        "CuPy": (lambda: import_module("cupy").__version__, _INSTALL),
        "cuda-bindings": (lambda: import_module("cuda.bindings").__version__, _INSTALL),
        "NVRTC": (_nvrtc, _INSTALL),
        "Driver": (_driver, "check that nvidia-smi works"),
        "GPU": (_gpus, "weights stay on the CPU, where NumPy multiplies them"),
    }
    print(f"{'cuqmv':15}{cuqmv.__version__}, on Python {platform.python_version()}")
    for name, (find, mend) in checks.items():
        try:
            found = find()
        except Exception as error:  # Broken installations fail in every way.
            found = f"missing ({' '.join(str(error).split())[:200]}); {mend}"
        print(f"{name:15}{found}")


def _nvrtc() -> str:
    major, minor = import_module("cupy").cuda.nvrtc.getVersion()
    advice = "; on Hopper, 12.9 gives a faster GEMM" if (major, minor) < (12, 9) else ""
    return f"{major}.{minor}{advice}"


def _driver() -> str:
    version = import_module("cupy").cuda.runtime.driverGetVersion()
    if not version:
        raise RuntimeError("no NVIDIA driver is loaded")
    return f"for CUDA {version // 1000}.{version % 1000 // 10}"


def _gpus() -> str:
    runtime, cards = import_module("cupy").cuda.runtime, []
    for index in range(runtime.getDeviceCount()):
        card = runtime.getDeviceProperties(index)
        text = f"cuda:{index} {card['name'].decode()}, sm_{card['major']}{card['minor']}"
        cards.append(f"{text}, {card['totalGlobalMem'] / 2**30:.0f} GiB")
    current_gpu()
    return f"\n{'':15}".join(cards)
