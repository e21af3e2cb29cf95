"""Run a language model on cuqmv, with no PyTorch.

pip install ".[cuda13,models]"    # or ".[models]", to run on NumPy
python examples/llama.py "The capital of France is" --format q6_k
"""

import argparse
import sys
import time

import cuqmv


def main():
    parser = argparse.ArgumentParser(description="Continue a text with a Llama model.")
    parser.add_argument("prompt", nargs="?", default="Once upon a time")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name, a folder, a GGUF, or a file beside its tokenizer.json",
    )
    parser.add_argument("--format", default="q8_0", help="for float matrices (default: q8_0)")
    parser.add_argument("--tokens", type=int, default=64, help="the most to write (default: 64)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    options = parser.parse_args()

    model = cuqmv.models.load(options.model, format=options.format, device=options.device)
    prompt, times = model.tokenizer.encode(options.prompt), []
    if not prompt or options.tokens < 1:
        parser.error("the prompt must not be empty, and --tokens must be 1 or more")

    def text():
        yield from prompt
        for token in model.generate(prompt, max_tokens=options.tokens):
            times.append(time.perf_counter())
            yield token

    for piece in model.tokenizer.stream(text()):
        print(piece, end="", flush=True)
    speed = f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if times[1:] else ""
    print(f"\n\n{len(times)} tokens on {model.device}{speed}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        sys.exit(f"llama.py: {error}")
