"""Run a Llama-architecture model on cuqmv, with no PyTorch.

    pip install ".[cuda13,examples]"    # or ".[examples]", to run on NumPy
    python examples/llama.py "The capital of France is" --format q6_k

Every matrix product is cuqmv's. On a GPU a decode step is one CUDA graph.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import cuqmv

KERNELS = r"""
#include <cuda_fp16.h>

__device__ float warp_sum(float value) {
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// A block of 256 threads for each token.
extern "C" __global__ void normalize(const half* x, const float* gain, half* y) {
  __shared__ float parts[8];
  x += blockIdx.x * WIDTH, y += blockIdx.x * WIDTH;
  float sum = 0;
  for (int i = threadIdx.x; i < WIDTH; i += 256) sum += float(x[i]) * float(x[i]);
  parts[threadIdx.x / 32] = warp_sum(sum);
  __syncthreads();
  const float factor = rsqrtf(warp_sum(parts[threadIdx.x % 8]) / 4 / WIDTH + EPSILON);
  for (int i = threadIdx.x; i < WIDTH; i += 256) y[i] = float(x[i]) * factor * gain[i];
}

__device__ float rotated(const half* head, const float2* turns, int position, int i) {
  const float2 turn = turns[position * HEAD / 2 + i % (HEAD / 2)];
  return float(head[i]) * turn.x +
         (i < HEAD / 2 ? -float(head[i + HEAD / 2]) : float(head[i - HEAD / 2])) * turn.y;
}

// A block of 16 warps for each new token and head. The warps share out the keys, each with a
// running softmax. The cache holds keys before their rotation, so old and new ones are alike.
extern "C" __global__ void attend(const half* q, const half* k, const half* v, half* cache,
                                  const float2* turns, const int* start, half* y) {
  constexpr int kOwn = (HEAD + 31) / 32, kRow = GROUPS * HEAD;
  __shared__ float peaks[16], totals[16], sums[16][32 * kOwn];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, position = *start + blockIdx.x;
  const int head = (blockIdx.x * HEADS + blockIdx.y) * HEAD;
  const int group = blockIdx.y / (HEADS / GROUPS) * HEAD;
  float query[kOwn], sum[kOwn] = {}, peak = -1e30f, total = 0;
  for (int j = 0, i = lane; j < kOwn; ++j, i += 32)
    query[j] = i < HEAD ? rotated(q + head, turns, position, i) * rsqrtf(HEAD) : 0;

  for (int at = warp; at <= position; at += 16) {
    half* kept = cache + 2ll * at * kRow + group;
    const half* key = at < *start ? kept : k + (at - *start) * kRow + group;
    const half* value = at < *start ? kept + kRow : v + (at - *start) * kRow + group;
    float score = 0;
    for (int j = 0, i = lane; j < kOwn; ++j, i += 32)
      if (i < HEAD) score += query[j] * rotated(key, turns, at, i);
    score = warp_sum(score);
    const float fade = __expf(fminf(peak - score, 0)), weight = __expf(fminf(score - peak, 0));
    peak = fmaxf(peak, score), total = total * fade + weight;
    for (int j = 0, i = lane; j < kOwn && i < HEAD; ++j, i += 32) {
      sum[j] = sum[j] * fade + weight * float(value[i]);
      if (at == position && blockIdx.y % (HEADS / GROUPS) == 0)
        kept[i] = key[i], kept[kRow + i] = value[i];
    }
  }
  peaks[warp] = peak, totals[warp] = total;
  for (int j = 0; j < kOwn; ++j) sums[warp][lane + 32 * j] = sum[j];
  __syncthreads();
  if (threadIdx.x >= HEAD) return;
  for (int w = 0; w < 16; ++w) peak = fmaxf(peak, peaks[w]);
  float above = 0, below = 0;
  for (int w = 0; w < 16; ++w) {
    const float share = __expf(peaks[w] - peak);
    above += share * sums[w][threadIdx.x], below += share * totals[w];
  }
  y[head + threadIdx.x] = above / below;
}
"""


def rotary_angles(config, head, length):
    """(position, pair)"""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    speeds = rope.get("rope_theta", config.get("rope_theta", 1e4)) ** (
        -np.arange(0, head, 2) / head
    )
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":  # Slow pairs are slowed further.
        laps = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        speeds *= np.interp(laps, limits, (1 / rope["factor"], 1))
    elif kind != "default":
        raise ValueError(f"rope_type is {kind!r}; this example knows 'default' and 'llama3'")
    return np.outer(np.arange(length), speeds)


class Llama:
    """Float matrices are quantized to `format`. `length` is the most tokens that it can see."""

    def __init__(self, path, format="q8_0", device=None, length=2048):
        model = cuqmv.load(path, device=device, fuse=True, format=format)
        self.config = config = model.metadata
        if config.get("model_type") != "llama":
            raise ValueError(f"model_type is {config.get('model_type')!r}; it must be 'llama'")
        self.tensors = tensors = dict(model)
        self.embedding = tensors["model.embed_tokens.weight"]
        self.on_gpu = self.embedding.device != "cpu"
        self.xp = xp = __import__("cupy") if self.on_gpu else np
        tensors |= {
            n: t.astype(np.float32) for n, t in tensors.items() if n.endswith("norm.weight")
        }

        self.heads, width = config["num_attention_heads"], config["hidden_size"]
        self.groups = config.get("num_key_value_heads", self.heads)
        self.head = config.get("head_dim") or width // self.heads
        angles = rotary_angles(config, self.head, length)
        self.turns = xp.asarray(np.stack([np.cos(angles), np.sin(angles)], -1), np.float32)
        shape = config["num_hidden_layers"], length, 2, self.groups, self.head
        self.cache, self.position = xp.zeros(shape, np.float16), xp.zeros(1, np.int32)
        if self.on_gpu:
            sizes = {"WIDTH": width, "HEADS": self.heads, "GROUPS": self.groups, "HEAD": self.head}
            sizes["EPSILON"] = float(config["rms_norm_eps"])
            self.kernels = xp.RawModule(
                code=KERNELS, options=tuple(f"-D{n}={v}" for n, v in sizes.items())
            )

    def forward(self, ids, rows=slice(None)):
        """The logits of some `rows` of the next tokens. On a GPU this only enqueues work."""
        x = cuqmv.take(self.embedding, ids, dtype=np.float16)
        for index, cache in enumerate(self.cache):
            layer = f"model.layers.{index}"
            normed = self.normalize(x, f"{layer}.input_layernorm")
            attended = self.attend(
                *self.apply(cuqmv.linear, normed, f"{layer}.self_attn.qkv_proj"), cache
            )
            self.apply(cuqmv.linear, attended, f"{layer}.self_attn.o_proj", residual=x, out=x)
            normed = self.normalize(x, f"{layer}.post_attention_layernorm")
            gated = self.apply(
                cuqmv.glu, normed, f"{layer}.mlp.gate_up_proj", activation=self.config["hidden_act"]
            )
            self.apply(cuqmv.linear, gated, f"{layer}.mlp.down_proj", residual=x, out=x)
        self.position += len(ids)
        head = self.tensors.get("lm_head.weight", self.embedding)
        return cuqmv.linear(self.normalize(x[rows], "model.norm"), head)

    def apply(self, operation, x, name, **options):
        w, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        return operation(x, w, bias=bias, **options)

    def normalize(self, x, name):
        gain, y = self.tensors[f"{name}.weight"], self.xp.empty_like(x)
        if self.on_gpu:
            self.kernels.get_function("normalize")((len(x),), (256,), (x, gain, y))
        else:
            mean = np.square(x, dtype=np.float32).mean(-1, keepdims=True)
            y[...] = x / np.sqrt(mean + self.config["rms_norm_eps"]) * gain
        return y

    def attend(self, q, k, v, cache):
        if self.on_gpu:
            y = self.xp.empty_like(q)
            arguments = q, k, v, cache, self.turns, self.position, y
            self.kernels.get_function("attend")((len(q), self.heads), (512,), arguments)
            return y
        start, end = self.position[0], self.position[0] + len(q)
        cache[start:end] = np.stack([k, v], 1).reshape(len(q), *cache.shape[1:])

        def rotate(heads, positions):
            """(token, group, member, head) to (group, member, token, head)"""
            cos, sin = np.moveaxis(self.turns[positions], -1, 0)
            a, b = np.split(heads.transpose(1, 2, 0, 3), 2, -1)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        queries = rotate(q.reshape(len(q), self.groups, -1, self.head), slice(start, end))
        scores = queries @ rotate(cache[:end, 0, :, None], slice(end)).mT / self.head**0.5
        scores[..., np.arange(end) > np.arange(start, end)[:, None]] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        values = cache[:end, 1, :, None].transpose(1, 2, 0, 3).astype(np.float32)
        y = weights @ values / weights.sum(-1, keepdims=True)
        return y.transpose(2, 0, 1, 3).reshape(q.shape).astype(np.float16)

    def generate(self, prompt):
        """Yields the likeliest next token, again and again, until the cache is full."""
        xp, token = self.xp, self.xp.zeros(1, np.int32)

        def step(ids=token):
            token[...] = self.forward(ids, slice(-1, None)).argmax(-1)

        decode = capture(step) if self.on_gpu else step
        self.position[...] = 0
        step(xp.asarray(prompt, np.int32))
        yield int(token[0])
        for _ in range(len(self.turns) - len(prompt)):
            decode()
            yield int(token[0])


def capture(work):
    """A function that replays `work` as one CUDA graph."""
    import cupy

    pool = cupy.cuda.MemoryPool()  # Of its own, so that nothing else gets the graph's memory.
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        work()
        graph = stream.end_capture()
    return lambda pool=pool: graph.launch()


def main():
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description="Continue a text with a Llama model.")
    parser.add_argument("prompt", nargs="?", default="Once upon a time")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name, a folder, or a file beside its tokenizer.json",
    )
    parser.add_argument("--format", default="q8_0", help="for float matrices (default: q8_0)")
    parser.add_argument("--tokens", type=int, default=64, help="the most to write (default: 64)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    options = parser.parse_args()

    path = Path(options.model)
    if not path.exists():
        path = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = Tokenizer.from_str(
        ((path if path.is_dir() else path.parent) / "tokenizer.json").read_text("utf-8")
    )
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt or options.tokens < 1:
        parser.error("the prompt must not be empty, and --tokens must be 1 or more")
    model = Llama(path, options.format, options.device, len(prompt) + options.tokens - 1)

    text, times = DecodeStream(skip_special_tokens=True), []
    for token in prompt:
        print(text.step(tokenizer, token) or "", end="")
    for token in model.generate(prompt):
        times.append(time.perf_counter())
        if token in np.atleast_1d(model.config.get("eos_token_id")):
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    speed = f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if times[1:] else ""
    print(f"\n\n{len(times)} tokens on {model.embedding.device}{speed}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"llama.py: {error}")
