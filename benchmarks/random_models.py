"""GGUFs of real shapes with random weights, in about the types that llama.cpp's Q4_K_M gives them.

`MODELS[name](layers)` gives a Shape, with the real number of layers by default, for `write`.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from cuqmv._checkpoints.containers.gguf import TYPES
from tests.support import gguf_files

VOCABULARY = 128256  # Every model has at least these ids.
NUMBERS = {type.name: number for number, type in TYPES.items()}
# Tensors in float32 are of these kinds, which give their values from their shape.
FLOATS = {
    "ones": np.ones,
    "noise": lambda shape: np.random.default_rng(0).normal(0, 0.02, shape),
    "taps": lambda shape: np.random.default_rng(0).normal(0, 0.5, shape),
    "rates": lambda shape: np.full(shape, -0.1),
    "divisors": lambda shape: np.where(np.arange(*shape) < shape[0] // 4, 1, 1e30),
}


class Tensor(NamedTuple):
    kind: str  # A format, or one of FLOATS.
    shape: tuple[int, ...]

    @property
    def type(self):
        return NUMBERS["float32" if self.kind in FLOATS else self.kind]

    @property
    def nbytes(self):
        return math.prod(self.shape) // TYPES[self.type].block_values * TYPES[self.type].block_bytes


class Layer(NamedTuple):
    tensors: dict[str, Tensor]
    token_bytes: int = 0  # Of its KV cache.
    window: float = math.inf
    state_bytes: int = 0  # Of its delta net.


class Shape(NamedTuple):
    architecture: str
    keys: dict[str, object]
    outside: dict[str, Tensor]
    layers: list[Layer]
    mtp: Layer | None = None

    def step_bytes(self):
        """The weights that a decode step reads: no MTP head, and only the chosen experts."""
        share = self.keys.get("expert_used_count", 0) / self.keys.get("expert_count", 1)
        looked_up = self.outside["token_embd"].nbytes if "output" in self.outside else 0
        groups = self.outside, *(layer.tensors for layer in self.layers)
        sizes = (t.nbytes * (share if "_exps" in n else 1) for g in groups for n, t in g.items())
        return round(sum(sizes)) - looked_up

    def cache_bytes(self, tokens):
        """What the layers remember after a text of that length, all of which a step reads."""
        return sum(a.token_bytes * min(tokens, a.window) + a.state_bytes for a in self.layers)


def ones(size, *names):
    return dict.fromkeys(names, Tensor("ones", (size,)))


def matrix(kind, *shape):
    """Rows that do not fill a K-quant's blocks get the stand-in that llama.cpp chooses."""
    stand_in = {"q4_k": "q5_0", "q6_k": "q8_0"}.get(kind, kind)
    return Tensor(stand_in if shape[-1] % 256 else kind, shape)


def finer(index, layers):
    """The type of V and down. The first and last eighth get more bits, and every third between."""
    is_between = layers // 8 <= index < 7 * layers // 8
    return "q4_k" if is_between and (index - layers // 8) % 3 < 2 else "q6_k"


def attention(width, heads, kv_heads, size, v_kind, kind="q4_k", is_gated=False):
    q, kv = heads * size, kv_heads * size
    own = {"attn_q": matrix(kind, q * (1 + is_gated), width), "attn_k": matrix(kind, kv, width)}
    own |= {"attn_v": matrix(v_kind, kv, width)} if v_kind else {}
    return own | {"attn_output": matrix(kind, width, q)} | ones(width, "attn_norm")


def mlp(width, hidden, down_kind, ending="", experts=(), kind="q4_k"):
    own = {f"ffn_{role}{ending}": matrix(kind, *experts, hidden, width) for role in ("gate", "up")}
    return own | {f"ffn_down{ending}": matrix(down_kind, *experts, width, hidden)}


def mixture(width, hidden, down_kind, experts, kind="q4_k"):
    router = {"ffn_gate_inp": Tensor("noise", (experts, width))}
    return router | mlp(width, hidden, down_kind, "_exps", (experts,), kind)


def outside(width, vocabulary, tied=False):
    head = {"token_embd" if tied else "output": matrix("q6_k", vocabulary, width)}
    table = Tensor("q8_0" if width % 256 else "q4_k", (vocabulary, width))
    return {"token_embd": table} | head | ones(width, "output_norm")


def decoder_keys(width, hidden, heads, kv_heads, size, base, experts=0, choices=0):
    keys = {"embedding_length": width, "feed_forward_length": hidden, "rope.freq_base": base}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    keys |= {"attention.key_length": size, "attention.value_length": size}
    keys |= {"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-5}
    routed = {"expert_count": experts, "expert_used_count": choices}
    return keys | (routed | {"expert_feed_forward_length": hidden} if experts else {})


def llama(layers=32, *, width=4096, hidden=14336, tied=False):
    def layer(kind):
        own = attention(width, 32, 8, width // 32, kind) | mlp(width, hidden, kind)
        return Layer(own | ones(width, "ffn_norm"), token_bytes=width)

    keys = decoder_keys(width, hidden, 32, 8, width // 32, 5e5)
    blocks = [layer(finer(index, layers)) for index in range(layers)]
    return Shape("llama", keys, outside(width, VOCABULARY, tied), blocks)


def qwen3_moe(layers=48):
    def layer(kind):
        own = attention(2048, 32, 4, 128, kind) | ones(128, "attn_q_norm", "attn_k_norm")
        return Layer(own | ones(2048, "ffn_norm") | mixture(2048, 768, kind, 128), 4 * 4 * 128)

    keys = decoder_keys(2048, 768, 32, 4, 128, 1e6, experts=128, choices=8)
    blocks = [layer(finer(index, layers)) for index in range(layers)]
    return Shape("qwen3moe", keys, outside(2048, 151936), blocks)


def qwen3_5(layers=64, *, width=5120, hidden=17408, heads=24, kv_heads=4, values=48, experts=0):
    inner, channels = 128 * values, 128 * (2 * 16 + values)

    def layer(kind, is_full):
        own = ones(width, "attn_norm", "post_attention_norm")
        if experts:
            own |= mixture(width, hidden, kind, experts) | mlp(width, hidden, kind, "_shexp")
            own["ffn_gate_inp_shexp"] = Tensor("noise", (width,))
        else:
            own |= mlp(width, hidden, kind)
        if is_full:
            own |= attention(width, heads, kv_heads, 256, kind, is_gated=True)
            return Layer(own | ones(256, "attn_q_norm", "attn_k_norm"), 4 * kv_heads * 256)
        own |= {
            "attn_qkv": matrix(kind, channels, width),
            "attn_gate": matrix("q4_k", inner, width),
        }
        own |= dict.fromkeys(("ssm_alpha", "ssm_beta"), matrix("q4_k", values, width))
        own |= {"ssm_conv1d": Tensor("taps", (channels, 4)), "ssm_a": Tensor("rates", (values,))}
        own |= {"ssm_dt.bias": Tensor("noise", (values,)), "ssm_out": matrix("q4_k", width, inner)}
        return Layer(own | ones(128, "ssm_norm"), state_bytes=4 * (128 * inner + 3 * channels))

    keys = decoder_keys(width, hidden, heads, kv_heads, 256, 1e7, experts, choices=8)
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
    keys |= {"ssm.time_step_rank": values, "ssm.inner_size": inner, "full_attention_interval": 4}
    keys |= {"nextn_predict_layers": 1}
    keys |= {"expert_shared_feed_forward_length": hidden} if experts else {}
    mtp = layer("q6_k", is_full=True)
    mtp.tensors.update(ones(width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"))
    mtp.tensors["nextn.eh_proj"] = matrix("q4_k", width, 2 * width)
    blocks = [layer(finer(index, layers), index % 4 == 3) for index in range(layers)]
    return Shape("qwen35moe" if experts else "qwen35", keys, outside(width, 248320), blocks, mtp)


def gpt_oss(layers=24):
    own = attention(2880, 64, 8, 64, "q8_0", "q8_0") | mixture(2880, 2880, "mxfp4", 32, "mxfp4")
    own |= {f"{n}.bias": Tensor("noise", t.shape[:-1]) for n, t in own.items() if t.shape[1:]}
    own |= {"attn_sinks": Tensor("noise", (64,))} | ones(2880, "post_attention_norm")
    keys = decoder_keys(2880, 2880, 64, 8, 64, 1.5e5, experts=32, choices=4)
    keys |= {"attention.sliding_window": 128, "rope.scaling.type": "yarn"}
    keys |= {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    blocks = [Layer(own, 4 * 8 * 64, math.inf if index % 2 else 128) for index in range(layers)]
    return Shape("gpt-oss", keys, outside(2880, 201088), blocks)


def gemma4(layers=60, *, width=5376, hidden=21504, heads=32, experts=0):
    sliding = [index % 6 < 5 for index in range(layers)]
    kv_heads = [heads // (2 if slides else 8) for slides in sliding]

    def layer(index):
        kind, slides, size = finer(index, layers), sliding[index], 256 if sliding[index] else 512
        own = attention(width, heads, kv_heads[index], size, kind if slides else None)
        own |= ones(size, "attn_q_norm", "attn_k_norm") | ones(1, "layer_output_scale")
        own |= ones(width, "post_attention_norm", "ffn_norm", "post_ffw_norm")
        if experts:
            own |= mixture(width, 704, kind, experts) | ones(experts, "ffn_down_exps.scale")
            del own["ffn_gate_exps"], own["ffn_up_exps"]
            own["ffn_gate_up_exps"] = matrix("q4_k", experts, 2 * 704, width)
            own |= ones(width, "post_ffw_norm_1", "post_ffw_norm_2", "pre_ffw_norm_2")
            own |= ones(width, "ffn_gate_inp.scale")
        window = 1024 if slides else math.inf
        return Layer(own | mlp(width, hidden, kind), 4 * kv_heads[index] * size, window)

    keys = decoder_keys(width, hidden, heads, kv_heads, 512, 1e6, experts, choices=8)
    keys |= {"expert_feed_forward_length": 704} if experts else {}
    keys |= {"attention.sliding_window": 1024, "attention.sliding_window_pattern": sliding}
    keys |= dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), 256)
    keys |= {"rope.dimension_count": 512, "rope.dimension_count_swa": 256}
    keys |= {"rope.freq_base_swa": 1e4, "final_logit_softcapping": 30.0}
    keys |= {"attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0}
    ends = outside(width, 262144, tied=True) | {"rope_freqs": Tensor("divisors", (256,))}
    return Shape("gemma4", keys, ends, [layer(index) for index in range(layers)])


MODELS = {
    "Llama-3-8B": llama,
    "Llama-3.2-1B": lambda layers=16: llama(layers, width=2048, hidden=8192, tied=True),
    "Qwen3-30B-A3B": qwen3_moe,
    "Qwen3.5-27B": qwen3_5,
    "Qwen3.5-35B-A3B": lambda layers=40: qwen3_5(
        layers, width=2048, hidden=512, heads=16, kv_heads=2, values=32, experts=256
    ),
    "gpt-oss-20b": gpt_oss,
    "Gemma-4-31B": gemma4,
    "Gemma-4-26B-A4B": lambda layers=30: gemma4(
        layers, width=2816, hidden=2112, heads=16, experts=128
    ),
}
SHAPES = {name: MODELS[name]() for name in ("Llama-3-8B", "Llama-3.2-1B")}
QWEN_MOE = qwen3_moe()


@cache
def random_blocks(kind, count=100_003):
    """Their weights have a mean near 0, and a deviation near 0.02."""
    size = TYPES[NUMBERS[kind]].block_bytes
    blocks = np.random.default_rng(0).integers(0, 256, (count, size), np.uint8)
    if kind == "q6_k":
        blocks[:, -2:] = np.float16([1.5e-5]).view(np.uint8)
    elif kind == "q4_k":  # Each group's minimum is 7.5 of its steps.
        blocks[:, :4] = np.float16([2**-13, 7.5 * 2**-13]).view(np.uint8)
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 17
    elif kind == "mxfp4":
        blocks[:, 0] = 127 - 7
    else:  # The codes' mean is -0.5, so the scales take both signs.
        scales = np.resize([1, -1], (count, 1)) * {"q5_0": 2.2e-3, "q8_0": 2.7e-4}[kind]
        blocks[:, :2] = np.float16(scales).view(np.uint8)
    return blocks.reshape(-1)


def list_tensors(shape):
    blocks = [*shape.layers, shape.mtp] if shape.mtp else shape.layers
    named = shape.outside | {
        f"blk.{index}.{name}": tensor
        for index, block in enumerate(blocks)
        for name, tensor in block.tensors.items()
    }
    whole = "ssm_a", ".bias", ".scale"
    return {name if name.endswith(whole) else f"{name}.weight": t for name, t in named.items()}


def write(path, shape):
    """Gives the bytes that a decode step reads."""
    keys = shape.keys | {"block_count": len(shape.layers) + bool(shape.mtp)}
    keys["vocab_size"] = shape.outside["token_embd"].shape[0]
    keys = {f"{shape.architecture}.{key}": value for key, value in keys.items()}
    keys = {"general.architecture": shape.architecture, "tokenizer.ggml.model": "none"} | keys
    tensors, entries, offset = list_tensors(shape), [], 0
    for name, tensor in tensors.items():
        entries.append((name, tensor.shape, tensor.type, b"", offset))
        offset += tensor.nbytes + -tensor.nbytes % 32
    floats = cache(lambda t: np.float32(FLOATS[t.kind](t.shape)).ravel().view(np.uint8))
    with path.open("wb") as file:
        file.write(gguf_files.gguf(entries, gguf_files.typed(keys)))
        for tensor in tensors.values():
            pool = floats(tensor) if tensor.kind in FLOATS else random_blocks(tensor.kind)
            for start in range(0, tensor.nbytes, len(pool)):
                file.write(pool[: tensor.nbytes - start])
            file.write(bytes(-tensor.nbytes % 32))
    return shape.step_bytes()
