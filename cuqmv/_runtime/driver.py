"""Calls into the CUDA driver, for what CuPy does not offer."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from cuda.bindings import driver

from cuqmv._arrays import Shape
from cuqmv._runtime.device import Launch


def call(function: Any, *arguments: Any) -> Any:
    """The result of a driver function, or its error raised."""
    error, *results = function(*arguments)
    if error == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"the GPU is out of memory ({function.__name__})")
    if error:
        raise RuntimeError(f"{function.__name__} failed with {error.name}")
    return results[0] if results else None


@contextmanager
def despite_capture() -> Iterator[None]:
    """For calls that do a graph no harm, but would be refused and spoil its capture."""
    exchange = driver.cuThreadExchangeStreamCaptureMode
    before = call(exchange, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call(exchange, before)


def configure(launch: Launch) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX = launch.blocks, launch.threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = launch.shared_bytes
    kinds, attributes = driver.CUlaunchAttributeID, []
    if launch.overlap:
        attributes.append(overlap := driver.CUlaunchAttribute())
        overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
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


def create_pool(index: int, kept_bytes: int) -> Any:
    """A stream-ordered pool that gives back to the driver only what it has above `kept_bytes`."""
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    pool = call(driver.cuMemPoolCreate, properties)
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(kept_bytes))
    return pool
