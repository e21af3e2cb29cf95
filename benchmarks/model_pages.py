"""The figures of whole models, for pages.py."""

from benchmarks.markdown import table

# Tokens a second: decode after 1 and 4,096 tokens, prefill of 4,096, and batches by their size
# and their longest prompt.
LLAMA_CPP = {
    "Llama-3-8B": {"decode": 267, "long": 249, "prefill": 10300, (16, 256): 3175, (64, 256): 4052},
    "Llama-3.2-1B": {"decode": 850},
    "Qwen3-30B-A3B": {"decode": 295, "prefill": 14400},
    "Qwen3.5-27B": {"decode": 81, "prefill": 2900, (32, 256): 872},
    "Qwen3.5-35B-A3B": {"decode": 258, "prefill": 11400},
    "gpt-oss-20b": {"decode": 317, "prefill": 14100},
    "Gemma-4-31B": {"decode": 78, "prefill": 2550},
}
DRAFTS = {"Llama-3-8B": "Llama-3.2-1B"}
PUBLISHED_TOKENS_A_ROUND = 3.3


def beside(ours, name, key):
    theirs = LLAMA_CPP.get(name, {}).get(key)
    return f"{ours:,.0f} / {theirs:,}" if theirs else f"{ours:,.0f}"


def headline(report):
    models = report["model"]
    leads = [models[name]["decode"][0] / peer["decode"] for name, peer in LLAMA_CPP.items()]
    name = "Qwen3.5-27B"
    yield (
        f"On an {report['card']}, whole models write **{min(leads):.1f} to {max(leads):.1f} times "
        f"as fast as in llama.cpp**, without speculation: {models[name]['decode'][0]:.0f} tokens "
        f"a second against {LLAMA_CPP[name]['decode']} for {name} in Q4_K_M."
    )


def model(report):
    models = report["model"]
    yield table(
        [
            "cuqmv / llama.cpp",
            "Decode",
            "Of the floor",
            "After 4,096",
            "After 32,768",
            "Prefill of 512",
            "Prefill of 4,096",
        ],
        [
            [
                name,
                beside(found["decode"][0], name, "decode"),
                f"{found['decode'][0] / found['floors'][0]:.0%}",
                beside(found["decode"][1], name, "long"),
                f"{found['decode'][2]:,.0f}",
                f"{found['prompts'][0]:,.0f}",
                beside(found["prompts"][1], name, "prefill"),
            ]
            for name, found in models.items()
        ],
    )
    yield table(
        [
            "",
            "A sampled step, in greedy ones",
            "A step of four tokens, in steps of one",
            "First token after 32, ms",
            "GB beyond file and cache",
        ],
        [
            [
                name,
                f"{found['decode'][0] / found['sampled']:.2f}",
                f"{found['four_over_one']:.2f}",
                f"{1e3 * found['short_prompt_seconds']:.1f}",
                f"{found['spare_bytes'] / 1e9:.2f}",
            ]
            for name, found in models.items()
        ],
    )
    cold, warm = models["Llama-3-8B"]["first_token"]
    yield (
        f"From the start of a process to Llama-3-8B's first token takes {cold:.1f} s, or "
        f"{warm:.1f} s with its kernels in the disk cache."
    )


def speculation(report):
    def row(name, drafter, key):
        seconds, found = models[name][key], models[name]
        return [
            f"{name}, with {drafter}",
            f"{1e3 * seconds:.2f}",
            f"{seconds * found['decode'][0]:.2f}",
            f"{PUBLISHED_TOKENS_A_ROUND / seconds:,.0f}",
            f"{found['floors'][0]:,.0f}",
        ]

    models, rows = report["model"], []
    drafting = {name: found for name, found in models.items() if "round_seconds" in found}
    for name, found in drafting.items():
        rows.append(row(name, DRAFTS.get(name, "its MTP head"), "round_seconds"))
        if "common_round_seconds" in found:
            rows.append(row(name, "that on the common tokens", "common_round_seconds"))
    derived = f"Derived: tokens a second at {PUBLISHED_TOKENS_A_ROUND} a round"
    yield table(["", "A round, ms", "In plain steps", derived, "The floor of plain steps"], rows)
    costs = (f"{found['not_paying'] - 1:.1%} for {name}" for name, found in drafting.items())
    yield f"Where no draft is accepted, resting and trying again costs {', '.join(costs)}."


def batches(report):
    yield table(
        ["", "Sequences", "The longest prompt", "cuqmv / llama.cpp"],
        [
            [name, count, f"{first:,}", beside(rate, name, (count, first))]
            for name, found in report["model"].items()
            for count, first, rate in found["batches"]
        ],
    )
