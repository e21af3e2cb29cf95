import pytest

from tests.conftest import open_device
from tests.support.frameworks import torch_on


@pytest.fixture
def one_gpu(monkeypatch):
    """For tests of torch's side, which is the same for every card."""
    torch_on(gpu := open_device("gpu", monkeypatch))
    return gpu
