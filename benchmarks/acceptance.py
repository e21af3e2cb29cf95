"""How many drafts a trained model accepts: python -m benchmarks.acceptance MODEL DRAFT

The counts do not depend on the device's speed, so NumPy will do.
"""

import argparse

import cuqmv

TASKS = {
    "code": "Write a Python function that merges two sorted lists.",
    "facts": "Explain why the sky is blue.",
    "a story": "Tell a story about a lighthouse keeper.",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    model = cuqmv.models.load(options.model, draft=options.draft)
    for name, task in TASKS.items():
        ids = model.tokenizer.chat([{"role": "user", "content": task}])
        tokens = model.generate(ids, max_tokens=options.tokens, speculate=3)
        count = len(list(tokens))
        print(
            f"{name}: {count} tokens, {(count - 1) / (tokens.rounds - 1):.2f} for each round; "
            f"{tokens.accepted} of {tokens.drafted} drafts were accepted",
            flush=True,
        )


if __name__ == "__main__":
    main()
