"""Tiny models of the newer families, which transformers builds, and the layouts of their files."""

import copy
import functools
import re

import numpy as np
import pytest

from tests.support.checkpoint_files import write
from tests.support.models import IDS, VOCABULARY

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 96}
_COMMON |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_COMMON |= {"head_dim": 32, "rms_norm_eps": 1e-3, "max_position_embeddings": 64}
_QWEN = _COMMON | {
    "model_type": "qwen3_5_text",
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.5}
    | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
    # Published files have these, which transformers does not read.
    **{"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"},
    **{"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False},
}
_GEMMA = _COMMON | {"layer_types": [SLIDING, FULL], "sliding_window": 7}
_GEMMA4 = _GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_bidirectional_attention": "vision",
}
# In 16 bits a random router's near ties fall either way, so these choose all their experts.
CONFIGS = {
    "qwen": _QWEN,
    "qwen moe": _QWEN
    | {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "gpt-oss": _COMMON
    | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 4}
    | {"intermediate_size": 128, "sliding_window": 7, "swiglu_limit": 7.0},
    "gemma 3": _GEMMA
    | {"model_type": "gemma3_text", "query_pre_attn_scalar": 20, "rope_theta": 500.0}
    | {"rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma 4": _GEMMA4 | {"enable_moe_block": False, "num_experts": None, "top_k_experts": None},
    "gemma 4 moe": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 32},
}


def configure(family, **changes):
    """`...` removes a key."""
    return {key: value for key, value in (CONFIGS[family] | changes).items() if value is not ...}


def build(config):
    """transformers' model in float32, with random weights that float16 holds exactly."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = transformers.AutoModelForCausalLM.from_config(
        settings, dtype=torch.float32, attn_implementation="eager"
    )
    random = np.random.default_rng(1)
    for name, tensor in model.state_dict().items():
        noise = random.standard_normal(tensor.shape)
        if tensor.ndim > 1:
            values = noise / tensor.shape[-1] ** 0.5
        elif name.endswith(("A_log", "bias", "sinks")):
            values = 0.5 * noise - 2 * name.endswith("A_log")
        else:  # A gain starts at 0 or at 1. Gemma 4's heads need small ones, for want of a scale.
            values = tensor.numpy() * (0.4 if re.search("[qk]_norm", name) else 1) + 0.1 * noise
        tensor.copy_(torch.tensor(np.float16(values)))
    return model.eval()


def tensors_of(model):
    tensors = {name: np.float16(t.numpy()) for name, t in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return tensors


def logits_of(model, **replaced):
    """`replaced` has dense values for some of its tensors."""
    torch = pytest.importorskip("torch")
    model.load_state_dict({name: torch.tensor(t) for name, t in replaced.items()}, strict=False)
    with torch.no_grad():
        return model(torch.tensor([IDS]), use_cache=False).logits[0].numpy()


@functools.cache
def _reference(family):
    return tensors_of(model := build(CONFIGS[family])), logits_of(model)


def write_family(folder, family, layout=lambda tensors, config: None):
    """Gives the right logits. `layout` rearranges the tensors and the config in place."""
    (tensors, logits), config = _reference(family), configure(family)
    layout(tensors := dict(tensors), config)
    write(folder, tensors, config)
    return logits


def rename(tensors, pattern, replacement):
    for name in list(tensors):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)


def wrap(tensors, config, prefix="model.language_model.", tower="model.visual"):
    """As the text part of a model that also sees. Only the outer config ties the head."""
    rename(tensors, r"^model\.", prefix)
    if not prefix.startswith("model."):
        rename(tensors, r"^lm_head", "language_model.lm_head")
    tensors[f"{tower}.blocks.0.weight"] = np.ones((4, 4), np.float16)
    text = dict(config)
    config.clear()
    config |= {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    config["tie_word_embeddings"] = not any("lm_head" in name for name in tensors)
    config["head_dim"] = 2  # It is no setting of the text model.


def split_experts(tensors, spelling):
    """`spelling` has `{role}`, and `{expert}` unless they stay stacked."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        layer = name.removesuffix("experts.gate_up_proj")
        stacks = *np.split(tensors.pop(name), 2, axis=1), tensors.pop(f"{layer}experts.down_proj")
        for role, stack in zip(("gate", "up", "down"), stacks, strict=True):
            for expert, each in enumerate(stack if "{expert}" in spelling else [stack]):
                tensors[f"{layer}{spelling.format(role=role, expert=expert)}_proj.weight"] = each
