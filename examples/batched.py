"""Continue several texts at once with a Llama model, built from cuqmv's operations alone.

    pip install ".[cuda13,models]"    # or ".[models]", to run on NumPy
    python examples/batched.py my-model "The capital of France is" "One, two,"

It shows what an engine's author needs. `cuqmv.models` covers more architectures, and is faster.
"""

import argparse
import importlib
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer

import cuqmv


class Decoder:
    def __init__(self, folder, sequences, context, format="q8_0", device=None):
        file = cuqmv.load(folder, device=device, fuse=True, format=format)
        self.config = config = file.metadata
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        kinds = config["model_type"], rope.get("rope_type", rope.get("type", "default"))
        if kinds != ("llama", "default") or any(name.endswith(".bias") for name in file):
            raise ValueError(f"{folder} is {kinds}; it must be a Llama with plain RoPE and no bias")
        self.tensors = dict(file)
        self.embedding = self.tensors["model.embed_tokens.weight"]
        device = self.embedding.device
        self.xp = importlib.import_module("numpy" if device == "cpu" else "cupy")

        heads = config["num_attention_heads"]
        size = config.get("head_dim") or config["hidden_size"] // heads
        shape = sequences, context, config.get("num_key_value_heads", heads), size
        self.caches = [
            cuqmv.KvCache(*shape, device=device) for _ in range(config["num_hidden_layers"])
        ]
        theta = rope.get("rope_theta", config.get("rope_theta", 10000))
        angles = np.outer(np.arange(context), float(theta) ** -(np.arange(0, size, 2) / size))
        self.cos_sin = self.xp.asarray(np.stack([np.cos(angles), np.sin(angles)], -1), np.float32)

    def norm(self, name):
        return cuqmv.RmsNorm(self.tensors[f"{name}.weight"], eps=self.config["rms_norm_eps"])

    def layer(self, x, index, starts):
        name, cache = f"model.layers.{index}", self.caches[index]
        qkv, output, gate_up, down = (
            self.tensors[f"{name}.{role}_proj.weight"]
            for role in ("self_attn.qkv", "self_attn.o", "mlp.gate_up", "mlp.down")
        )
        parts = cuqmv.linear(x, qkv, norm=self.norm(f"{name}.input_layernorm"))
        q, k, v = (part.reshape(*x.shape[:2], -1, cache.head_size) for part in parts)
        attended = cuqmv.attention(q, k, v, cache, starts, cos_sin=self.cos_sin)
        x = cuqmv.linear(attended.reshape(*x.shape[:2], -1), output, residual=x)
        hidden = cuqmv.glu(x, gate_up, norm=self.norm(f"{name}.post_attention_layernorm"))
        return cuqmv.linear(hidden, down, residual=x)

    def logits(self, ids, starts, last):
        """Run ids of (B, T) from each row's start. The logits are those of row b's `last[b]`."""
        ids, starts, last = map(self.xp.asarray, (ids, starts, last))
        x = cuqmv.take(self.embedding, ids, dtype=ml_dtypes.bfloat16)
        for index in range(len(self.caches)):
            x = self.layer(x, index, starts)
        head = self.tensors.get("lm_head.weight", self.embedding)
        x = x[self.xp.arange(len(x)), last]
        return cuqmv.linear(x, head, norm=self.norm("model.norm"), out_dtype=np.float32)

    def generate(self, prompts, max_tokens, stop=()):
        """The greedy continuation of each prompt."""
        # Short prompts are padded at the end. The next step starts at each one's own length, so
        # it goes back over the padding.
        lengths = np.array([len(prompt) for prompt in prompts])
        ids = [prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts]
        logits = self.logits(ids, np.zeros_like(lengths), lengths - 1)
        texts, is_live = [[] for _ in prompts], np.ones(len(prompts), bool)
        for step in range(max_tokens):
            tokens = np.array(logits.argmax(-1).tolist())
            is_live &= ~np.isin(tokens, stop)
            for row in np.flatnonzero(is_live):
                texts[row].append(int(tokens[row]))
            if not is_live.any() or step + 1 == max_tokens:
                break
            starts = np.where(is_live, lengths + step, -1)  # A start of -1 leaves a text alone.
            logits = self.logits(tokens[:, None], starts, np.zeros_like(lengths))
        return texts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="with safetensors and a tokenizer.json")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--tokens", type=int, default=32, help="the most to write (default: 32)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in options.prompts]
    if not all(prompts) or options.tokens < 1:
        parser.error("no prompt may be empty, and --tokens must be 1 or more")
    context = max(map(len, prompts)) + options.tokens
    decoder = Decoder(options.folder, len(prompts), context, device=options.device)
    texts = decoder.generate(prompts, options.tokens, decoder.config.get("eos_token_id", ()))
    for prompt, text in zip(prompts, texts, strict=True):
        print(repr(tokenizer.decode(prompt + text)))


if __name__ == "__main__":
    main()
