"""The plots: whole models for the README, and time against M for docs/speed.md."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.model_pages import LLAMA_CPP

FORMAT, SHAPE = "q4_k", (28672, 4096)
PEERS = {"humming": "Humming", "executorch": "ExecuTorch", "ggml": "ggml", "tinygemm": "tinygemm"}


def products(report):
    cells = [
        c for c in report["products"]["cells"] if (c["format"], c["n"], c["k"]) == (FORMAT, *SHAPE)
    ]
    lines = {"cuqmv": {c["tokens"]: c["chained"] for c in cells}}
    for peer, name in PEERS.items():
        lines[name] = {c["tokens"]: c["peers"][peer] for c in cells if peer in c["peers"]}
    lines["dense cuBLAS"] = {c["tokens"]: c["cublas"] for c in cells if c["cublas"]}

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, times in lines.items():
        style = {"linewidth": 2.5, "zorder": 3} if name == "cuqmv" else {"linewidth": 1.2}
        if times:
            axes.loglog(*zip(*sorted(times.items()), strict=True), ".-", label=name, **style)
    axes.axhline(cells[0]["floor"], color="grey", linestyle="--", linewidth=1, label="floor")
    tokens, times = sorted(lines["cuqmv"]), [20, 50, 100, 200, 500, 1000, 2000]
    axes.set_xticks(tokens, labels=map(str, tokens))
    axes.set_yticks(times, labels=map(str, times))
    axes.set_ylim(18, 2000)
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.set(xlabel="M, tokens", ylabel="microseconds", title=f"{FORMAT} {SHAPE}, {report['card']}")
    axes.legend(frameon=False)
    return figure


def models(report):
    """The models differ twentyfold in speed, so each has its own scale, which ends at its floor."""
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes, found = figure.subplots(), [report["model"][name] for name in LLAMA_CPP]
    floors = [each["floors"][0] for each in found]
    bars = {
        "cuqmv": ([each["decode"][0] for each in found], -0.2, "tab:blue"),
        "llama.cpp": ([peer["decode"] for peer in LLAMA_CPP.values()], 0.2, "silver"),
    }
    for label, (rates, shift, colour) in bars.items():
        shares = [100 * rate / floor for rate, floor in zip(rates, floors, strict=True)]
        places = [row + shift for row in range(len(rates))]
        drawn = axes.barh(places, shares, 0.4, label=label, color=colour)
        axes.bar_label(drawn, [f"{rate:,.0f}" for rate in rates], padding=3, fontsize=9)
    axes.axvline(
        100, color="grey", linestyle="--", linewidth=1, label="floor: reading the weights once"
    )
    for row, floor in enumerate(floors):
        axes.text(101, row, f"{floor:,.0f}", va="center", color="grey", fontsize=9)
    axes.set_yticks(range(len(found)), labels=LLAMA_CPP)
    axes.invert_yaxis()
    axes.set(xlim=(0, 110), xlabel="% of the floor", title=f"Tokens a second, {report['card']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def save(report, folder):
    with rc_context({"savefig.dpi": 130}):
        for name, draw in {"speed": products, "models": models}.items():
            draw(report).savefig(folder / f"{name}.png", metadata={"Software": None})
