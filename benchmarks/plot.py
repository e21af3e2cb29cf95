"""The README's plot of time against M."""

from matplotlib import rc_context
from matplotlib.figure import Figure

FORMAT, SHAPE = "q4_k", (28672, 4096)
PEERS = {"humming": "Humming", "executorch": "ExecuTorch", "ggml": "ggml", "tinygemm": "tinygemm"}


def draw(report):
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


def save(report, path):
    with rc_context({"savefig.dpi": 130}):
        draw(report).savefig(path, metadata={"Software": None})
