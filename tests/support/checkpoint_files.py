"""Writers of safetensors checkpoints, one bit at a time, with their dense weights."""

import json

import ml_dtypes
import numpy as np

from cuqmv._formats.tables import FP4, NF4
from tests.support import BFLOAT16

TYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "int32": "I32", "int64": "I64"}
TYPES |= {"uint32": "U32", "uint8": "U8", "int8": "I8", "float8_e4m3fn": "F8_E4M3"}
TYPES |= {"float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"}


def safetensors(tensors, edit=lambda header: None):
    """Like MLX, it aligns nothing."""
    header, data = {}, bytearray()
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {
            "dtype": TYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": offsets,
        }
        data += array.tobytes()
    edit(header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def write(folder, tensors, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(safetensors(tensors))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def words(codes, bits):
    """Each row as a stream in int32."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -stream.shape[-1] % 32)]
    packed = np.packbits(np.pad(stream, padding).astype(np.uint8), axis=-1, bitorder="little")
    return np.ascontiguousarray(packed).view(np.int32)


def planar_words(codes, bits):
    if bits not in (5, 6):
        return words(codes, bits)
    blocks = codes.reshape(len(codes), -1, 32)
    planes = words(blocks & 15, 4), words(blocks >> 4, bits - 4)
    return np.concatenate(planes, axis=2).reshape(len(codes), -1)


def _random(n, k, bits, group_size, symmetric, shuffled, dtype, seed):
    random = np.random.default_rng(seed)
    groups = np.arange(k) // (k if group_size == -1 else group_size)
    shape = n, groups[-1] + 1
    if shuffled:
        groups = random.permutation(groups)
    codes, scales = (
        random.integers(0, 2**bits, (n, k)),
        random.uniform(0.01, 0.02, shape).astype(dtype),
    )
    zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else random.integers(0, 2**bits, shape)
    dense = (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups].astype(np.float32)
    return codes, scales, zeros, groups.astype(np.int32), dense


def _named(layer, **tensors):
    return {f"{layer}.{name}": array for name, array in tensors.items() if array is not None}


def gptq(
    layer="a",
    n=32,
    k=128,
    bits=4,
    group_size=32,
    sym=False,
    desc_act=False,
    variant="gptq",
    seed=0,
    quantizer="gptqmodel:7.7.0",
):
    codes, scales, zeros, groups, dense = _random(
        n, k, bits, group_size, sym, desc_act, np.float16, seed
    )
    qzeros = planar_words(zeros.T, bits)
    if variant == "gptq" and "gptqmodel" in quantizer and bits != 3:
        qzeros = qzeros - words(np.ones(32 // bits, int), bits)
    elif variant == "gptq":
        qzeros = words((zeros.T - 1) % 2**bits, bits)
    qweight = planar_words(codes, bits).T
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    config |= {
        "desc_act": desc_act,
        "checkpoint_format": variant,
        "meta": {"quantizer": [quantizer]},
    }
    tensors = _named(layer, qweight=qweight, qzeros=qzeros, scales=scales.T, g_idx=groups)
    return tensors, {"quantization_config": config}, dense


def awq(layer="a", n=24, k=128, group_size=64, symmetric=False):
    codes, scales, zeros, _, dense = _random(n, k, 4, group_size, symmetric, False, np.float16, 0)
    order = (np.arange(0, n, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    qweight, qzeros = words(codes[order].T, 4), words(zeros[order].T, 4)
    config = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group_size}
    tensors = _named(layer, qweight=qweight, qzeros=qzeros, scales=scales.T)
    return tensors, {"quantization_config": config | {"zero_point": not symmetric}}, dense


def quark(pack_method, signed):
    """AWQ's tensors, with codes that gather round the zero point as trained ones do."""
    random = np.random.default_rng(0)
    zeros, scales = random.integers(7, 9, (16, 1)), random.random((16, 1)).astype(np.float16)
    codes = np.rint(random.normal(zeros, 2.9, (16, 128))).clip(0, 15).astype(int)
    order = np.arange(16).reshape(2, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    order = order if pack_method == "reorder" else np.arange(16)
    qweight, qzeros = (words((a[order].T - 8 * signed) % 16, 4) for a in (codes, zeros))
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "pack_method": pack_method}
    dense = (codes - zeros).astype(np.float32) * scales
    tensors = _named("a", qweight=qweight, qzeros=qzeros, scales=scales.T)
    return tensors, {"quantization_config": config}, dense


def auto_round(layer="a", packing="auto_round", bits=4, group_size=32):
    sym = packing.endswith("auto_gptq")
    if "awq" in packing:
        tensors, _, dense = awq(layer, group_size=group_size)
    else:
        variant = "gptq" if sym else "gptq_v2"
        tensors, _, dense = gptq(layer, bits=bits, group_size=group_size, sym=sym, variant=variant)
        del tensors[f"{layer}.g_idx"]
    config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    config |= {"bits": bits, "group_size": group_size, "sym": sym}
    return tensors, {"quantization_config": config}, dense


def compressed(layer="a", n=21, k=100, bits=4, group_size=32, symmetric=False, shuffled=False):
    codes, scales, zeros, groups, dense = _random(
        n, k, bits, group_size, symmetric, shuffled, BFLOAT16, 0
    )
    tensors = _named(
        layer,
        weight_packed=words(codes, bits),
        weight_scale=scales,
        weight_shape=np.array([n, k]),
        weight_zero_point=None if symmetric else words(zeros.T, bits).T,
        weight_g_idx=groups if shuffled else None,
    )
    weights = {"num_bits": bits, "symmetric": symmetric, "group_size": group_size, "type": "int"}
    weights |= {"strategy": "channel" if group_size == -1 else "group"}
    weights |= {"actorder": "group" if shuffled else None}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["head"]}
    config["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return tensors, {"quantization_config": config}, dense


def mlx(layer="a", rows=(19,), k=128, bits=4, group_size=64):
    random = np.random.default_rng(0)
    codes = random.integers(0, 2**bits, (*rows, k))
    scales, biases = random.normal(0, 0.02, (2, *rows, k // group_size)).astype(BFLOAT16)
    scale, bias = (a.astype(np.float32).repeat(group_size, -1) for a in (scales, biases))
    tensors = _named(layer, weight=words(codes, bits).view(np.uint32), scales=scales, biases=biases)
    config = {"quantization": {"bits": bits, "group_size": group_size}}
    return tensors, config, codes.astype(np.float32) * scale + bias


def hqq(layer="a", n=6, k=96, group_size=32, axis=1):
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (n * k // group_size, group_size), np.uint8)
    scale, zero = random.uniform([[[0.01]], [[6]]], [[[0.02]], [[9]]], (2, len(codes), 1)).astype(
        "f2"
    )
    high, low = np.split(codes, 2)
    settings = {"nbits": np.int32(4), "group_size": np.int32(group_size), "axis": np.int32(axis)}
    settings |= {"shape": np.array([n, k]), "packing": np.frombuffer(b"4bit_u8", np.uint8)}
    tensors = _named(layer, W_q=high << 4 | low, scale=scale, zero=zero, **settings)
    return tensors, None, ((codes - zero.astype("f4")) * scale.astype("f4")).reshape(n, k)


def _e2m1(shape):
    """Rows of bytes, and their values."""
    codes = np.random.default_rng(0).integers(0, 16, shape, np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn).astype("f4")


def _nvfp4(n, k):
    scales = np.random.default_rng(1).integers(0, 0x7F, (n, k // 16), np.uint8)
    scales = scales.view(ml_dtypes.float8_e4m3fn)
    return *_e2m1((n, k)), scales, scales.astype(np.float32).repeat(16, axis=1)


def modelopt(layer="a", n=5, k=304):
    (packed, values, scales, by_column), factor = _nvfp4(n, k), np.float32(3e-4)
    tensors = _named(layer, weight=packed, weight_scale=scales, weight_scale_2=factor)
    tensors |= _named(layer, input_scale=factor, k_scale=factor)
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["head*"]}
    return tensors, {"quantization_config": config}, values * (by_column * factor)


def compressed_nvfp4(layer="a", n=5, k=304):
    (packed, values, scales, by_column), factor = _nvfp4(n, k), np.float32([2711.3])
    tensors = _named(layer, weight_packed=packed, weight_scale=scales, weight_global_scale=factor)
    fp4 = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
    group = {"targets": ["Linear"], "weights": fp4, "input_activations": fp4}
    config = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
    config["config_groups"] = {"group_0": group}
    tensors |= _named(layer, input_global_scale=factor)
    return tensors, {"quantization_config": config}, values * (by_column / factor)


def _mxfp4(shape):
    packed, values = _e2m1(shape)
    scales = np.random.default_rng(1).integers(120, 128, (*shape[:-1], shape[-1] // 32), np.uint8)
    return packed, scales, np.ldexp(values, scales.repeat(32, axis=-1).astype(np.int32) - 127)


def mlx_mxfp4(layer="a", shape=(2, 5, 96)):
    """In a model whose other layers are affine."""
    packed, scales, dense = _mxfp4(shape)
    config = {"bits": 8, "group_size": 64, layer: {"mode": "mxfp4"}}
    return (
        _named(layer, weight=packed.view(np.uint32), scales=scales),
        {"quantization": config},
        dense,
    )


def gpt_oss(name="a.weight", shape=(2, 5, 96)):
    packed, scales, dense = _mxfp4(shape)
    tensors = {f"{name}_blocks": packed.reshape(*scales.shape, 16), f"{name}_scales": scales}
    return tensors, {"quantization_config": {"quant_method": "mxfp4"}}, dense


def bitsandbytes(layer="a", kind="nf4", n=5, k=128, block=64, nested=0, storage=np.uint8):
    random, blocks = np.random.default_rng(0), -(-n * k // block)
    codes, absmax = random.integers(0, 16, n * k, np.uint8), random.random(blocks, np.float32)
    table = np.float32((NF4 if kind == "nf4" else FP4).entries)
    state, own = {"quant_type": kind, "blocksize": block, "shape": [n, k]}, {"absmax": absmax}
    if nested:
        state |= {"nested_blocksize": nested, "nested_offset": 0.625}
        own["absmax"] = random.integers(0, 256, blocks, np.uint8)
        own["nested_quant_map"] = np.linspace(-1, 1, 256, dtype=np.float32)
        own["nested_absmax"] = random.random(-(-blocks // nested), np.float32) / 2
        by_block = own["nested_absmax"].repeat(nested)[:blocks]
        absmax = own["nested_quant_map"][own["absmax"]] * by_block + np.float32(0.625)
    own[f"quant_state.bitsandbytes__{kind}"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    tensors = _named(f"{layer}.weight", quant_map=table, **own)
    tensors[f"{layer}.weight"] = (codes[::2] << 4 | codes[1::2]).view(storage)[:, None]
    dense = (table[codes] * absmax.repeat(block)[: n * k]).reshape(n, k)
    return tensors, {"quantization_config": {"quant_method": "bitsandbytes"}}, dense
