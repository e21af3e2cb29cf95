"""A small GGUF writer that does as it is told, right or wrong."""

import struct

import numpy as np

U16, U32, I32, FLOAT, BOOL, STRING, ARRAY = 2, 4, 5, 6, 7, 8, 9
F32, Q8_0, Q8_K, NVFP4 = 0, 8, 15, 40


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def number(type, value):
    return struct.pack("<I" + {U16: "H", U32: "I", I32: "i", FLOAT: "f"}[type], type, value)


def words(*texts):
    return struct.pack("<IIQ", ARRAY, STRING, len(texts)) + b"".join(map(string, texts))


def typed(metadata):
    """Keys with text, numbers or lists of integers, each in its usual type."""

    def encoded(value):
        if isinstance(value, str):
            return struct.pack("<I", STRING) + string(value)
        if isinstance(value, list):
            type, letter = (BOOL, "?") if isinstance(value[0], bool) else (I32, "i")
            return struct.pack(f"<IIQ{len(value)}{letter}", ARRAY, type, len(value), *value)
        return number(FLOAT if isinstance(value, float) else U32, value)

    return [(key, encoded(value)) for key, value in metadata.items()]


def q8_0(name, n=2, k=64, scale=0.5):
    """A tensor, and its dense form."""
    codes = (np.arange(n * k).reshape(-1, 32) % 255 - 127).astype(np.int8)
    data = b"".join(np.float16(scale).tobytes() + block.tobytes() for block in codes)
    return (name, (n, k), Q8_0, data), scale * codes.reshape(n, k)


def gguf(tensors=(), keys=(), version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join(string(key) + value for key, value in keys)
    body = b""
    for name, shape, type, data, *offset in tensors:
        body += bytes(-len(body) % alignment)
        header += string(name) + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        header += struct.pack("<IQ", type, *offset or [len(body)])
        body += data
    return header + (bytes(-len(header) % alignment) + body if tensors else b"")


def write_split(folder, parts, stem="model", total=None):
    paths = [folder / f"{stem}-{i + 1:05}-of-{len(parts):05}.gguf" for i in range(len(parts))]
    for index, (path, tensors) in enumerate(zip(paths, parts, strict=True)):
        keys = [("split.no", number(U16, index)), ("split.count", number(U16, len(parts)))]
        keys.append(("split.tensors.count", number(I32, total or sum(map(len, parts)))))
        if index == 0:
            keys.append(("tokens", words("a", "é")))
        path.write_bytes(gguf(tensors, keys))
    return paths
