"""Makes the folders beside this file: python tests/checkpoints/fp8/make.py

It needs compressed-tensors (0.21), nvidia-modelopt (0.49) and mlx, which the tests do not. Each
tool quantizes a tiny Llama. A folder keeps the settings, the tensors of one projection and of the
cache, and in `digest` the SHA-256 of what the tool dequantizes that projection to in float32.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE, LAYER = Path(__file__).parent, "model.layers.0.self_attn.k_proj"
IDS = torch.arange(16)[None]


def llama(in_blocks, dtype=torch.bfloat16):
    """The projection has 160 columns, and for blocks 136 rows, so that both edges are ragged."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=32,
        hidden_size=160,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=4 if in_blocks else 1,
        head_dim=34 if in_blocks else 8,
    )
    model = transformers.LlamaForCausalLM(config).to(dtype).eval()
    with torch.no_grad():  # Weights this small become subnormal codes.
        model.get_submodule(LAYER).weight[:, ::7] *= 1e-4
    return model


def keep(name, source, dense):
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tensors = load_file(source / "model.safetensors")
    own = {n: t for n, t in tensors.items() if LAYER in n or n.endswith(("k_scale", "v_scale"))}
    save_file(own, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key.startswith("quantization")}
    kept["digest"] = hashlib.sha256((np.asarray(dense) + np.float32(0)).tobytes()).hexdigest()
    (folder / "config.json").write_text(json.dumps(kept) + "\n")


def compressed_tensors(name, preset, source):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.quantization.utils import calculate_qparams

    model = llama("BLOCK" in preset)
    cache = q.QuantizationArgs(num_bits=8, type="float") if preset == "FP8" else None
    config = q.QuantizationConfig(config_groups={preset: ["re:.*k_proj"]}, kv_cache_scheme=cache)
    q.apply_quantization_config(model, config)
    for key, parameter in model.named_parameters():
        if key.endswith("_scale"):
            parameter.data.fill_(1)
    module = model.get_submodule(LAYER)
    arguments, (n, k) = module.quantization_scheme.weights, module.weight.shape
    block = arguments.block_structure or (
        n if arguments.strategy == "tensor" else 1,
        arguments.group_size or k,
    )
    sizes = module.weight.abs().float()[None]
    largest = torch.nn.functional.max_pool2d(sizes, tuple(block), ceil_mode=True)
    largest = largest.reshape(module.weight_scale.shape).to(module.weight.dtype)
    module.weight_scale.data.copy_(calculate_qparams(-largest, largest, arguments)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(source)
    compressor.update_config(source)
    scales = module.weight_scale.data
    scales = decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales
    keep(name, source, q.dequantize(module.weight.data, scales.float(), args=arguments))


def modelopt(name, preset, source):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor

    model, config = llama("BLOCKWISE" in preset), getattr(mtq, preset)
    if preset == "FP8_DEFAULT_CFG":
        config = config | {"quant_cfg": config["quant_cfg"] + mtq.FP8_KV_CFG["quant_cfg"]}
    if "MX" in preset:  # Running it would take a GPU, and its scales need no calibration.
        config = config | {"algorithm": None}
    mtq.quantize(model, config, lambda model: model(IDS))
    export_hf_checkpoint(model, export_dir=source)
    tensors = load_file(source / "model.safetensors")
    codes, scales = tensors[f"{LAYER}.weight"], tensors[f"{LAYER}.weight_scale"]
    options = {"block_sizes": {-1: 128, -2: 128}} if scales.ndim == 4 else {}
    scales = scales[:, None] if scales.ndim == 1 else scales.squeeze()
    packed = (MXFP8QTensor if "MX" in preset else FP8QTensor)(codes.shape, torch.float32, codes)
    keep(name, source, packed.dequantize(scale=scales, **options))


def mlx(name, mode, source):
    import mlx.core as mx

    weight = mx.array(llama(False, torch.float32).get_submodule(LAYER).weight.detach().numpy())
    codes, scales = mx.quantize(weight, mode=mode)
    tensors = {f"{LAYER}.weight": codes, f"{LAYER}.scales": scales}
    mx.save_safetensors(str(source / "model.safetensors"), tensors)
    config = {"quantization": {"group_size": 32, "bits": 8, "mode": mode}}
    (source / "config.json").write_text(json.dumps(config))
    keep(name, source, mx.dequantize(codes, scales, mode=mode, dtype=mx.float32))


FOLDERS = {
    "compressed-tensors-tensor": (compressed_tensors, "FP8"),
    "compressed-tensors-channel": (compressed_tensors, "FP8_DYNAMIC"),
    "compressed-tensors-block": (compressed_tensors, "FP8_BLOCK"),
    "compressed-tensors-mx": (compressed_tensors, "MXFP8"),
    "modelopt-tensor": (modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-channel": (modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-block": (modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-mx": (modelopt, "MXFP8_DEFAULT_CFG"),
    "mlx-mx": (mlx, "mxfp8"),
}

if __name__ == "__main__":
    for name, (tool, preset) in FOLDERS.items():
        with tempfile.TemporaryDirectory() as source:
            tool(name, preset, Path(source))
