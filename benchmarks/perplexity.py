"""Perplexity of a Llama model in each format: python -m benchmarks.perplexity FOLDER TEXT

The quantized rows are from cuqmv.models. The float row is from transformers, in float32.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

import cuqmv
from cuqmv._interop.caller import on_host

FORMATS = ["q8_0", "q6_k", "int6", "q4_k_m", "q5_1", "q5_0", "int5", "q4_k", "q4_1", "q4_0", "int4"]


def perplexity(logits_of, windows):
    losses = [
        torch.nn.functional.cross_entropy(
            torch.as_tensor(logits_of(ids[:-1])).float(), torch.tensor(ids[1:])
        )
        for ids in windows
    ]
    return float(torch.stack(losses).mean().exp())


def quantized(folder, format, windows):
    """Bits for each weight, and the perplexity."""
    model = cuqmv.models.load(folder, format=format, context=windows.shape[1])

    def logits_of(ids):
        model.reset()
        return on_host(model.forward(ids), "logits")

    tensors = cuqmv.load(folder, format=format).values()
    weights = [w for w in tensors if isinstance(w, cuqmv.QuantizedWeight)]
    bits = np.average(
        [w.bits_per_weight for w in weights], weights=[np.prod(w.shape) for w in weights]
    )
    return bits, perplexity(logits_of, windows)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, from the start")
    options = parser.parse_args()
    # Line breaks inside a paragraph are not part of the language.
    text = "\n\n".join(
        " ".join(p.split()) for p in options.text.read_text().split("\n\n") if p.strip()
    )
    ids = transformers.AutoTokenizer.from_pretrained(options.folder)(text).input_ids
    windows = np.array(ids[: min(options.windows, len(ids) // 512) * 512]).reshape(-1, 512)

    dense = transformers.AutoModelForCausalLM.from_pretrained(options.folder, dtype=torch.float32)
    best = perplexity(lambda ids: dense(torch.tensor(ids)[None]).logits[0], windows)
    print("| Format | Bits | Perplexity | Change |\n| --- | --: | --: | --: |")
    print(f"| float | 16 | {best:.2f} | |")
    for format in options.formats:
        bits, found = quantized(options.folder, format, windows)
        print(f"| `{format}` | {bits:.2f} | {found:.2f} | {found / best - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
