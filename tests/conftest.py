import gc
import os
from operator import itemgetter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from cuqmv._models.runner import GpuRunner, Runner
from cuqmv._runtime.device import CPU, NoGpuError
from cuqmv._runtime.imitation import as_asked
from cuqmv._runtime.lookup import find_gpu
from tests.emulator import Emulator

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the GPU.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
EMULATOR = Emulator()
EMULATOR.facts = as_asked(EMULATOR.facts)
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "pre-hopper")]


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="ignore the marker take_turns")


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "take_turns(among, offset=0): on the emulator, where each case builds a kernel, "
        "runs only the cases whose parameters' positions add up to a multiple of `among`",
    )


def has_its_turn(item):
    """The cases that stay form a Latin square, so each value still meets many of the others."""
    marker = item.get_closest_marker("take_turns")
    if marker is None or "emulator" not in map(str, item.callspec.params.values()):
        return True
    total = 0
    for mark in item.iter_markers("parametrize"):
        names, values = mark.args
        value_in = itemgetter(names) if isinstance(names, str) else itemgetter(*names)
        total += list(values).index(value_in(item.callspec.params))
    return (total + marker.kwargs.get("offset", 0)) % marker.kwargs["among"] == 0


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-case"):
        config.hook.pytest_deselected(items=[item for item in items if not has_its_turn(item)])
        items[:] = filter(has_its_turn, items)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Later collections then skip the million objects of torch and transformers.


def open_device(name, monkeypatch):
    if name in ("numpy", "emulator"):
        return CPU if name == "numpy" else EMULATOR
    try:
        gpu = find_gpu()
    except NoGpuError as error:
        if os.environ.get("CUQMV_TEST_NEEDS_GPU"):
            raise
        pytest.skip(f"no GPU: {error}")
    if name == "pre-hopper":  # The facts select the kernels' branches too: see Facts.macros.
        monkeypatch.setattr(gpu, "facts", gpu.facts._replace(capability=80))
    return gpu


@pytest.fixture(params=["numpy", "emulator", *GPUS])
def device(request, monkeypatch):
    """Everything that can multiply."""
    return open_device(request.param, monkeypatch)


@pytest.fixture(params=["emulator", *GPUS])
def kernels(request, monkeypatch):
    """Everything that runs the kernels."""
    return open_device(request.param, monkeypatch)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    return open_device(request.param, monkeypatch)


@pytest.fixture(params=["numpy", GPUS[0]])
def library(request, monkeypatch):
    """A device for each array library."""
    return open_device(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def prepare_later(monkeypatch):
    """The real method. Tests do without it, or every tiny model would compile for all prompts."""
    method = GpuRunner.prepare_later
    monkeypatch.setattr(GpuRunner, "prepare_later", Runner.prepare_later)
    return method


@pytest.fixture
def data():
    folder = os.environ.get("CUQMV_TEST_DATA")
    if not folder:
        pytest.skip("CUQMV_TEST_DATA does not name the folder of checkpoints/ and the like")
    return Path(folder)


@pytest.fixture(scope="session")
def language_model():
    """The folder of SmolLM2-135M-Instruct (Hugging Face, Apache-2.0)."""
    if folder := os.environ.get("CUQMV_TEST_MODEL"):
        return Path(folder)
    hub = pytest.importorskip("huggingface_hub")
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    try:
        return Path(hub.snapshot_download(name, allow_patterns=files))
    except OSError as error:
        pytest.skip(f"CUQMV_TEST_MODEL is not set, and {name} cannot be fetched: {error}")
