"""Tiny language models with random weights, and what transformers makes of them."""

import json
import re

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import to_numpy
from cuqmv._models.state import KvPages
from cuqmv.testing import snr_db
from tests.support import gguf_files
from tests.support.checkpoint_files import write

VOCABULARY = 300
IDS = np.random.default_rng(0).integers(0, 256, 45).tolist()
CONFIG = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
SHAPING = "model_type", "head_dim", "tie_word_embeddings", "attention_bias", "mlp_bias"
SHAPING += "num_experts", "num_local_experts", "mlp_only_layers"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}<reply>"

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "mlp.": "ffn_",
    "_proj": "",
}


def _give_experts(shapes, layer, config):
    """In place of the layer's MLP, and of its size."""
    if not (count := config.get("num_experts") or config.get("num_local_experts")):
        return
    is_mixtral = config["model_type"] == "mixtral"
    block = f"{layer}.{'block_sparse_moe' if is_mixtral else 'mlp'}"
    shapes[f"{block}.gate.weight"] = count, config["hidden_size"]
    for role, number in {"gate": 1, "up": 3, "down": 2}.items():
        shape = shapes.pop(f"{layer}.mlp.{role}_proj.weight")
        own = f"w{number}" if is_mixtral else f"{role}_proj"
        shapes |= {f"{block}.experts.{expert}.{own}.weight": shape for expert in range(count)}


def random_tensors(config):
    """Attention is peaked, so that a wrong position or window shows."""
    width, hidden, size = (config[key] for key in ("hidden_size", "intermediate_size", "head_dim"))
    q, kv = (config[f"num_{kind}_heads"] * size for kind in ("attention", "key_value"))
    shapes = {"model.embed_tokens.weight": (VOCABULARY, width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = VOCABULARY, width
    matrices = {"q": (q, width), "k": (kv, width), "v": (kv, width), "o": (width, q)}
    matrices |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    biased = ["q", "k", "v"] * (config["model_type"] == "qwen2")
    biased += ["q", "k", "v", "o"] * config.get("attention_bias", False)
    biased += ["gate", "up", "down"] * config.get("mlp_bias", False)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        for role, shape in matrices.items():
            name = f"{layer}.{'self_attn' if len(role) == 1 else 'mlp'}.{role}_proj"
            shapes |= {f"{name}.weight": shape} | (
                {f"{name}.bias": shape[:1]} if role in biased else {}
            )
        for role in "input", "post_attention":
            shapes[f"{layer}.{role}_layernorm.weight"] = (width,)
        for role in "qk" * config["model_type"].startswith("qwen3"):
            shapes[f"{layer}.self_attn.{role}_norm.weight"] = (size,)
        if int(layer[-1]) not in config.get("mlp_only_layers", []):
            _give_experts(shapes, layer, config)
    random = np.random.default_rng(1)
    return {
        name: np.float16(random.standard_normal(shape) * 1.3 / shape[-1] ** 0.5 + ("norm" in name))
        for name, shape in shapes.items()
    }


def write_model(folder, edit=lambda tensors: None, **changes):
    """As transformers would. `...` removes a key, and only those of SHAPING change tensors."""
    config = CONFIG | changes
    edit(tensors := random_tensors(CONFIG | {k: v for k, v in changes.items() if k in SHAPING}))
    return write(folder, tensors, {key: value for key, value in config.items() if value is not ...})


def write_tokenizer(folder, template=TEMPLATE):
    """A token for each byte, then <s> and </s>."""
    tokenizers = pytest.importorskip("tokenizers")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    made.enable_truncation(3)
    made.save(str(folder / "tokenizer.json"))
    config = {"chat_template": template, "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_as_gguf(path, architecture="llama", extra=(), **keys):
    """The model of write_model, as llama.cpp's converter would. A key's `__` stands for a dot."""
    tensors = []
    config = CONFIG | {"model_type": architecture}
    if keys.get("expert_used_count"):  # One by one, as in the first files of Mixtral.
        config |= {"model_type": "mixtral", "num_local_experts": keys["expert_count"]}
    for name, values in [*random_tensors(config).items(), *extra]:
        if expert := re.search(r"block_sparse_moe.experts.(\d).w(\d)", name):
            role = {"1": "gate", "2": "down", "3": "up"}[expert[2]]
            name = name.replace(expert[0], f"ffn_{role}.{expert[1]}")
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.reshape(-1, 2, 16, 128).swapaxes(1, 2).reshape(values.shape)
        for old, new in _GGUF_NAMES.items():
            name = name.replace(old, new)
        tensors.append((name, values.shape, gguf_files.F32, np.float32(values).tobytes()))
    own = {"block_count": 2, "embedding_length": 128, "feed_forward_length": 160}
    own |= {"attention.head_count": 4, "attention.head_count_kv": 2, "context_length": 64}
    own |= {"attention.layer_norm_rms_epsilon": 1e-3, "rope.freq_base": 500.0}
    own |= {key.replace("__", "."): value for key, value in keys.items()}
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    path.write_bytes(
        gguf_files.gguf(
            tensors, gguf_files.typed({"general.architecture": architecture} | metadata)
        )
    )
    return path


def joined(tensors, name):
    """transformers' array of all experts, from a file's matrices."""
    block, _, own = name.rpartition(".")
    roles = [("down_proj", "w2")] if "down" in own else [("gate_proj", "w1"), ("up_proj", "w3")]
    experts = range(sum(key.startswith(f"{block}.") for key in tensors) // 3)
    names = [[[f"{block}.{e}.{each}.weight" for each in role] for role in roles] for e in experts]
    return np.stack([np.vstack([tensors[a if a in tensors else b] for a, b in e]) for e in names])


def reference_logits(folder, ids=IDS):
    """In float32, on the same dequantized weights."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=torch.float32
    )
    tensors = cuqmv.load(folder, device="cpu")
    dense = {
        name.replace("block_sparse_moe", "mlp"): np.asarray(tensor, np.float32)
        for name, tensor in tensors.items()
    }
    for name, parameter in model.named_parameters():
        parameter.data.copy_(torch.tensor(dense[name] if name in dense else joined(dense, name)))
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def logits_in_chunks(model, ids, cuts):
    model.reset()
    return np.vstack([to_numpy(model.forward(chunk)) for chunk in np.split(np.array(ids), cuts)])


def worst_db(logits, expected):
    """That of the worst row. A median would hide a path that is wholly wrong."""
    assert (logits.shape, logits.dtype) == (expected.shape, np.float32)
    assert np.isfinite(logits).all()
    return min(map(snr_db, logits, expected))


def check_rows(logits, expected, device, median=35):
    """NumPy keeps float32 throughout. In bfloat16, single rows scatter round the typical one."""
    assert worst_db(logits, expected) >= (80 if device == "cpu" else 27)
    assert np.median(list(map(snr_db, logits, expected))) >= median


def check_logits(model, expected, ids=IDS):
    """A prompt, and then steps."""
    logits = logits_in_chunks(model, ids, [-6, -2, -1])
    check_rows(logits[:-6], expected[:-6], model.device)
    check_rows(logits[-6:], expected[-6:], model.device)


def limit_pages(monkeypatch, most):
    """The KV cache runs out of memory after `most` new pages. Returns the list that they join."""
    pages, new_page = [], KvPages._new_page

    def limited(store):
        if len(pages) == most:
            raise MemoryError
        pages.append(new_page(store))
        return pages[-1]

    monkeypatch.setattr(KvPages, "_new_page", limited)
    return pages
