"""Calls into the CUDA driver, for what CuPy does not offer."""

import ctypes
from functools import lru_cache
from typing import Any

from cuda.bindings import driver

from cuqmv._arrays import Shape
from cuqmv._runtime.jit import Launch

_exchange_capture_mode = driver.cuThreadExchangeStreamCaptureMode
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def call(function: Any, *arguments: Any) -> Any:
    """The result of a driver function, or its error raised."""
    error, *results = function(*arguments)
    check(error, function)
    return results[0] if results else None


def check(error: Any, function: Any) -> None:
    if error == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"the GPU is out of memory ({function.__name__})")
    if error:
        raise RuntimeError(f"{function.__name__} failed with {error.name}")


def attribute(index: int, name: str) -> int:
    """Of a GPU, or 0 if the driver does not know it."""
    error, value = driver.cuDeviceGetAttribute(
        getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), index
    )
    return 0 if error else int(value)


class despite_capture:  # noqa: N801
    """For calls that do a graph no harm, but would be refused and spoil its capture."""

    def __enter__(self) -> None:
        _, self._before = _exchange_capture_mode(_RELAXED)

    def __exit__(self, *_: object) -> None:
        _exchange_capture_mode(self._before)


def configure(launch: Launch) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX = launch.blocks, launch.threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = launch.shared_bytes
    kinds, attributes = driver.CUlaunchAttributeID, []
    if launch.pdl:
        attributes.append(pdl := driver.CUlaunchAttribute())
        pdl.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
    if launch.cluster > 1:
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = launch.cluster
        cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@lru_cache(maxsize=1024)
def encode_tensor_map(address: int, stride: int, shape: Shape, box_rows: int) -> bytes:
    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    encoded = call(
        driver.cuTensorMapEncodeTiled,
        *(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, address),
        *([wide(shape[1]), wide(shape[0])], [wide(stride)]),
        *([narrow(64), narrow(box_rows)], [narrow(1), narrow(1)]),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def create_pool(index: int) -> Any:
    """A stream-ordered pool, or None where there are none, as on virtual GPUs or under TCC."""
    if not attribute(index, "MEMORY_POOLS_SUPPORTED"):
        return None
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    error, pool = driver.cuMemPoolCreate(properties)
    return None if error else pool
