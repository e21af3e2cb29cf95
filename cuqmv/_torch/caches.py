"""A KvCache as a traced graph can pass it: one tensor that shares its memory, and its sizes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from cuqmv._ops.kv_cache import CacheMemory
from cuqmv._plan.attention import CacheLayout
from cuqmv._runtime.device import CPU
from cuqmv._runtime.lookup import find_gpu
from cuqmv._weights.weight import OPERAND_MAKERS


def _as_tensor(memory: CacheMemory) -> torch.Tensor:
    """A CUDA graph of torch.compile may write only a parameter, whose address is fixed."""
    with memory.device.current(), torch.inference_mode(False):
        return torch.nn.Parameter(torch.from_dlpack(memory.data), False)


OPERAND_MAKERS["torch cache"] = _as_tensor


def put_cache_together(data: torch.Tensor, sizes: Sequence[Any]) -> CacheMemory:
    if data.is_cuda:
        return _on_gpu(data.device.index, data.data_ptr(), data.numel(), *sizes)
    return CacheMemory(CacheLayout(*sizes[1:]), sizes[0], CPU, data.numpy())


@lru_cache(maxsize=1 << 12)  # It keeps the replays. It owns no memory, and so is never stale.
def _on_gpu(index: int, address: int, size: int, sequences: int, *layout: Any) -> CacheMemory:
    gpu = find_gpu(index)
    data = gpu.wrap(address, (1, size), np.dtype(np.uint8), (size, 1), owner=gpu)
    return CacheMemory(CacheLayout(*layout), sequences, gpu, data)
