"""Small transformers models with random weights, and what a packed one should equal."""

import copy

import numpy as np
import pytest

import cuqmv
from cuqmv.testing import assert_snr

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IDS = torch.tensor([[5, 9, 3, 14, 7, 11, 4, 8, 13, 6, 10, 12]])
_DECODER = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_DECODER |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_WHISPER = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 96}
_WHISPER |= {"decoder_start_token_id": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
for side in "encoder", "decoder":
    _WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 96}
_ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
SETTINGS = {
    "llama": _DECODER,
    "qwen3": _DECODER | {"tie_word_embeddings": True},
    "gemma3_text": _DECODER
    | {"sliding_window": 4, "query_pre_attn_scalar": 32, "num_hidden_layers": 6},
    "qwen3_moe": _DECODER | _ROUTED | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": _DECODER | _ROUTED,
    # Its matrices are square, so that a wrong way round has the right shape.
    "gpt_oss": _DECODER | _ROUTED | {"intermediate_size": 64, "sliding_window": 4},
    "llama4_text": _DECODER
    | _ROUTED
    | {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_experts_per_tok": 1},
    "gemma4_text": _DECODER
    | {"sliding_window": 4, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": _DECODER
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "whisper": _WHISPER | {"max_target_positions": 32, "begin_suppress_tokens": None},
    "olmo": _DECODER | {"head_dim": 16},  # Its norms have no parameters.
    "t5": {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
    | {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"},
}
_TRANSPOSED = "Conv1D", "Llama4TextExperts"
_AUTO = {"whisper": "AutoModelForSpeechSeq2Seq", "t5": "AutoModelForSeq2SeqLM"}


def make(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SETTINGS[kind] | changes)
    model = getattr(transformers, _AUTO.get(kind, "AutoModelForCausalLM")).from_config(config)
    for name, p in model.requires_grad_(False).named_parameters():
        p.add_(torch.randn_like(p) * (0.3 if p.ndim == 1 or "bias" in name else 0.1))
    return model.eval()


def inputs_of(model, ids=IDS):
    ids = ids.to(model.device)
    if model.config.model_type == "whisper":
        sound = torch.randn(1, 8, 20, generator=torch.Generator().manual_seed(0))
        return {"input_features": sound.to(model.device, model.dtype), "decoder_input_ids": ids}
    return dict.fromkeys(
        ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder], ids
    )


def dense_state(packed, dense):
    """The packed model's weights, as the dense one holds them."""
    state = {}
    for name, value in packed.state_dict().items():
        module = dense.get_submodule(name.rpartition(".")[0])
        if not isinstance(value, torch.Tensor):
            parts = [np.asarray(w.to("cpu")) for w in getattr(value, "parts", [value])]
            if getattr(module, "is_concatenated", True):
                value = torch.tensor(np.concatenate(parts, -2))
            else:
                value = torch.tensor(np.stack(parts, 2)).flatten(1, 2)
            if getattr(module, "is_transposed", type(module).__name__ in _TRANSPOSED):
                value = value.mT
        state[name] = value.cpu()
    return state


def dequantized(packed, dense):
    """A copy of the dense model with the packed one's weights, which must be close to its own."""
    reference, state = copy.deepcopy(dense), dense_state(packed, dense)
    for name, value in dense.state_dict().items():
        assert_snr(state[name], value, 15)
    reference.load_state_dict(state)
    return reference


@torch.no_grad()
def check_logits(model, reference, ids=IDS):
    """A GPU rounds float32 activations to 16 bits or a few more, in every product."""
    found, expected = (own(**inputs_of(own, ids)).logits.cpu() for own in (model, reference))
    assert_snr(found, expected, 80 if model.device.type == "cpu" else 45)


def packed_names(model):
    kinds = cuqmv.QuantizedWeight, cuqmv.FusedWeight
    return {name for name, value in model.state_dict().items() if isinstance(value, kinds)}
