"""The cases of `cuqmv check` that need a file: an act-order weight, FP8, and a whole model."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import save_file

import cuqmv
from cuqmv._cli.check_products import K, Pair, Target, gaussian, on_host

_WIDTH, _VOCABULARY = 256, 300
_PROMPT = np.random.default_rng(0).integers(0, _VOCABULARY, 300).tolist()


def act_order(on: Target, tokens: int) -> Pair:
    random, n = np.random.default_rng(0), 1104
    codes, groups = random.integers(0, 16, (K, n), np.uint32), random.permutation(K) // 128
    scales = random.uniform(0.01, 0.02, (K // 128, n)).astype(np.float16)
    words = np.bitwise_or.reduce([codes[i::8] << 4 * i for i in range(8)]).view(np.int32)
    tensors = {"w.qweight": words, "w.scales": scales, "w.g_idx": groups.astype(np.int32)}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": True}
    w, x = _layer(on, tensors, settings), gaussian(tokens, K)
    return cuqmv.linear(on.put(x), w), on_host(x) @ ((codes - 8.0) * scales[groups])


def fp8(on: Target, tokens: int) -> Pair:
    """In blocks of 128 x 128. About one code in a hundred is subnormal."""
    codes = gaussian(1100, K, dtype=float8_e4m3fn)
    scales = gaussian(9, K // 128, dtype=np.float32, scale=0.02)
    w = _layer(on, {"w.weight": codes, "w.weight_scale_inv": scales}, {"quant_method": "fp8"})
    x, dense = gaussian(tokens, K), on_host(codes) * np.kron(scales, np.ones((128, 128)))[:1100]
    return cuqmv.linear(on.put(x), w), on_host(x) @ dense.T


def _layer(on: Target, tensors: dict[str, Any], settings: dict[str, Any]) -> Any:
    with TemporaryDirectory() as folder:
        # `cuqmv.save` would mark the file as its own, and not as another tool's.
        save_file(tensors, Path(folder, "model.safetensors"))
        Path(folder, "quantize_config.json").write_text(json.dumps(settings))
        return cuqmv.load(folder, device=on.device)["w.weight"]


def logits(on: Target, head: int) -> Pair:
    """A prompt and then steps. The reference is the NumPy path, in float32."""
    return _in_pieces(*_models(on, head))


def delta_net(on: Target) -> Pair:
    """The same for a Qwen3.5 of one layer, whose two value heads share a key head."""
    config: dict[str, Any] = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"]}
    config |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    rows = {
        "in_proj_qkv": 512,
        "in_proj_z": 256,
        "in_proj_b": 2,
        "in_proj_a": 2,
        "out_proj": _WIDTH,
    }
    tensors = _tensors({f"linear_attn.{name}": n for name, n in rows.items()})
    small = {"conv1d.weight": gaussian(512, 1, 4, dtype=np.float32, scale=0.5)}
    small |= {"A_log": np.array([-6, -3], np.float32), "dt_bias": np.ones(2, np.float32)}
    small |= {"norm.weight": np.ones(128, np.float32)}
    tensors |= {f"model.layers.0.linear_attn.{name}": array for name, array in small.items()}
    return _in_pieces(*_load_twice(on, config, tensors))


def gemma(on: Target) -> Pair:
    """The same for a Gemma 3, which has norms after its branches and caps its logits."""
    config = {"model_type": "gemma3_text", "num_attention_heads": 1, "num_key_value_heads": 1}
    tensors = _tensors({f"self_attn.{role}_proj": _WIDTH for role in "qkvo"})
    names = "self_attn.q_norm", "self_attn.k_norm"
    for name in *names, "pre_feedforward_layernorm", "post_feedforward_layernorm":
        tensors[f"model.layers.0.{name}.weight"] = np.zeros(_WIDTH, np.float16)
    return _in_pieces(*_load_twice(on, config | {"final_logit_softcapping": 2.0}, tensors))


def _in_pieces(model: "cuqmv.models.Model", reference: "cuqmv.models.Model") -> Pair:
    pieces = _PROMPT[:-4], _PROMPT[-4:-1], _PROMPT[-1:]
    found = np.vstack([on_host(model.forward(piece)) for piece in pieces])
    return found, on_host(reference.forward(_PROMPT))


def sampling(on: Target, speculate: int = 0, **options: Any) -> Pair:
    """The tokens of a model whose logits are the same on every device, against NumPy's."""
    options |= {"temperature": 1.5, "max_tokens": 60, "stop": ()}
    found, wanted = (
        np.array(list(model.generate(_PROMPT[:3], speculate=drafts, **options)))
        for model, drafts in zip(_models(on, 64, is_exact=True), (speculate, 0), strict=True)
    )
    return found, wanted


def _models(on: Target, head: int, is_exact: bool = False) -> "list[cuqmv.models.Model]":
    """A Llama of one layer, on the target and on the CPU.

    If it `is_exact`, the layer adds nothing to embeddings of 1 and -1, so no activation is rounded.
    """
    config = {"model_type": "llama", "head_dim": head}
    config |= {"num_attention_heads": _WIDTH // head, "num_key_value_heads": 1}
    tensors = _tensors({f"self_attn.{r}_proj": head if r in "kv" else _WIDTH for r in "qkvo"})
    if is_exact:
        tensors["model.embed_tokens.weight"] = np.sign(tensors["model.embed_tokens.weight"])
        tensors["lm_head.weight"] = gaussian(_VOCABULARY, _WIDTH, scale=_WIDTH**-0.5)
        for name in "self_attn.o", "mlp.down":
            tensors[f"model.layers.0.{name}_proj.weight"][...] = 0
    return _load_twice(on, config, tensors)


def _tensors(attention_rows: dict[str, int]) -> dict[str, Any]:
    """Those of a model of one layer, whose attention has matrices with these numbers of rows."""
    rows = attention_rows | {f"mlp.{role}_proj": _WIDTH for role in ("gate", "up", "down")}
    rows = {f"layers.0.{name}": n for name, n in rows.items()} | {"embed_tokens": _VOCABULARY}
    rows = {f"model.{name}": n for name, n in rows.items()} | {"lm_head": _VOCABULARY}
    tensors = {
        f"{name}.weight": gaussian(n, _WIDTH, dtype=np.float16, seed=seed, scale=_WIDTH**-0.5)
        for seed, (name, n) in enumerate(rows.items())
    }
    for name in "norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm":
        tensors[f"model.{name}.weight"] = np.ones(_WIDTH, np.float16)
    return tensors


def _load_twice(
    on: Target, config: dict[str, Any], tensors: dict[str, Any]
) -> "list[cuqmv.models.Model]":
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "vocab_size": _VOCABULARY}
    config = config | sizes | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    with TemporaryDirectory() as folder:
        cuqmv.save(Path(folder, "model.safetensors"), tensors, metadata=config)
        return [cuqmv.models.load(folder, device=own, context=512) for own in (on.device, "cpu")]
