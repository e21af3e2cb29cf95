"""The figures in the README and docs/speed.md, as Markdown.

Each stands between <!-- figures: NAME --> and <!-- end -->, and comes from the function NAME.
"""

import re
import statistics
import textwrap
from pathlib import Path

from benchmarks import fit
from benchmarks.markdown import table
from benchmarks.model_pages import batches, headline, model, speculation
from benchmarks.modes import FORMATS, HEADLINE

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "README.md", ROOT / "docs" / "speed.md"


def rewritten(text, report):
    def block(found):
        each = (p if p.startswith("|") else textwrap.fill(p, 105) for p in BLOCKS[found[2]](report))
        return f"{found[1]}\n" + "\n\n".join(each) + f"\n{found[3]}"

    return re.sub(r"(<!-- figures: (\w+) -->).*?(<!-- end -->)", block, text, flags=re.DOTALL)


def cells(report, suite, format=None, shape=None):
    return [
        cell
        for cell in report["products"]["cells"]
        if cell["suite"] == suite
        and format in (None, cell["format"])
        and shape in (None, (cell["n"], cell["k"]))
    ]


def shapes(found):
    return list(dict.fromkeys((cell["n"], cell["k"]) for cell in found))


def tokens_head(found):
    first, *others = (cell["tokens"] for cell in found)
    return [f"M = {first}", *others]


def lead(cell, mode="chained"):
    return min(cell["peers"].values()) / cell[mode]


def mean_lead(found, mode="chained"):
    return f"{statistics.geometric_mean(lead(cell, mode) for cell in found):.2f}"


def least_lead(found, mode="chained"):
    return f"{min(lead(cell, mode) for cell in found):.2f}"


def floor_range(found):
    shares = [cell["floor"] / cell["chained"] for cell in found]
    least, most = (f"{100 * share:.0f}" for share in (min(shares), max(shares)))
    return f"{most}%" if least == most else f"{least} to {most}%"


def over_humming(found):
    """Chained, and with an ordinary kernel before each call, whose time counts on both sides."""
    found = [cell for cell in found if cell["humming_after_norm"]]
    chained = [cell["peers"]["humming"] / cell["chained"] for cell in found]
    return chained, [cell["humming_after_norm"] / cell["after_norm"] for cell in found]


def readme(report):
    few = [cell for cell in cells(report, "matvec", shape=HEADLINE) if cell["tokens"] <= 8]
    chained, after_norm = map(statistics.geometric_mean, over_humming(cells(report, "matvec")))
    yield (
        f"On an {report['card']}, a {HEADLINE} weight in 4, 5 or 6 bits multiplies up to eight "
        f"tokens at {floor_range(few)} of the memory's speed. Against the best of Humming, "
        "ExecuTorch, ggml, Marlin, GemLite and tinygemm, as a geometric mean, cuqmv is "
        f"{mean_lead(cells(report, 'matvec'))} times as fast from 1 to 16 tokens, and "
        f"{mean_lead(cells(report, 'gemm'))} times from 32 to 4096."
    )
    yield (
        "Those calls follow one another directly. Most users have an ordinary kernel before each "
        f"call: with its time counted, cuqmv is **{after_norm:.2f} times** as fast as Humming from "
        f"1 to 16 tokens, where chained it is {chained:.2f} times."
    )


def setting(report):
    products = report["products"]
    beside = f"Humming {products['humming']} ran" if products["humming"] else "No peer ran"
    yield (
        f"The figures are from one {report['card']}, which reads "
        f"{products['bytes_per_microsecond'] / 1e6:.2f} TB/s. {beside} beside cuqmv."
    )


def transformers(report):
    def row(title, key):
        dense, packed = found["dense"][key], found["packed"][key]
        return [title, f"{dense:,.0f}", f"{packed:,.0f}", f"{packed / dense:.2f}"]

    found = report["transformers_model"]
    rows = {"eager": "`generate`", "compiled": "`generate`, with a static cache, compiled"}
    rows |= {"graph": "Its decode graph alone"}
    yield table(["", "bfloat16", "`q4_k`", "Ratio"], [row(t, key) for key, t in rows.items()])
    ms = {key: f"{us / 1000:.2f}" for key, us in found["whisper"].items()}
    yield (
        f"A step of Whisper-large-v3's decoder in `q4_k` takes {ms['unfused_eager']} ms unfused "
        f"and {ms['fused_eager']} ms fused, or {ms['unfused_graph']} and {ms['fused_graph']} ms "
        f"as a CUDA graph. This is transformers {found['transformers']} on torch {found['torch']}."
    )


def matvec(report):
    rows = {name: cells(report, "matvec", name, HEADLINE) for name in FORMATS}
    head, every = tokens_head(rows["q4_k"]), cells(report, "matvec")
    yield f"A {HEADLINE} weight, with the share of the floor:"
    yield table(
        ["Format", "Floor", *head],
        [
            [f"`{name}`", f"{row[0]['floor']:.1f}"]
            + [f"{c['chained']:.1f} ({c['floor'] / c['chained']:.0%})" for c in row]
            for name, row in rows.items()
        ],
    )
    modes = {"Isolated": "isolated", "float16": "float16", "Pre-Hopper code": "pre_hopper"}
    yield table(
        ["`q4_k`", *head], [[n, *(f"{c[m]:.1f}" for c in rows["q4_k"])] for n, m in modes.items()]
    )
    yield (
        f"The other formats reach {floor_range(cells(report, 'formats'))} of the floor there at "
        f"M = 1, and 16-bit weights {floor_range(cells(report, 'floats'))} up to M = 16. "
        "Llama-3-8B's shapes and a small one, with the speed over the best peer:"
    )
    yield table(
        ["`q4_k`, (N, K)", *head],
        [
            [
                shape,
                *(
                    f"{c['chained']:.1f} ({lead(c):.2f})"
                    for c in cells(report, "matvec", "q4_k", shape)
                ),
            ]
            for shape in shapes(every)[1:]
        ],
    )
    yield (
        f"Over those shapes and four formats, {len(every)} cases, cuqmv is {mean_lead(every)} "
        f"times as fast as the best peer, as a geometric mean, and at least {least_lead(every)} "
        "times. Isolated, against peers that may use PDL, the mean is "
        f"{mean_lead(every, 'isolated')} and the least {least_lead(every, 'isolated')}."
    )


def gemm(report):
    def entry(cell):
        text = f"{cell['chained']:.0f} ({lead(cell):.2f})"
        return f"**{text}**" if lead(cell) < 0.995 else text

    every = cells(report, "gemm")
    rows = {(f, shape): cells(report, "gemm", f, shape) for shape in shapes(every) for f in FORMATS}
    dense = {shape: row for (_, shape), row in rows.items() if row[0]["cublas"]}
    yield (
        "With the speed over the best peer; bold is slower. The geometric mean is "
        f"{mean_lead(every)}. Isolated, it is {mean_lead(every, 'isolated')}, and the least "
        f"{least_lead(every, 'isolated')}."
    )
    yield table(
        ["Format, (N, K)", *tokens_head(next(iter(rows.values())))],
        [[f"`{format}` {shape}", *map(entry, row)] for (format, shape), row in rows.items()]
        + [
            [f"cuBLAS, dense {s}", *(f"{c['cublas']:.0f}" for c in row)] for s, row in dense.items()
        ],
    )
    steps = [
        (int(m), b / a) for row in report["products"]["steps"] for m, (a, b) in row["times"].items()
    ]
    both = [c for c in [*cells(report, "matvec"), *every] if (c["n"], c["k"]) in shapes(every)]
    shares = [
        statistics.geometric_mean(c["floor"] / c["chained"] for c in both if c["tokens"] == m)
        for m in (16, 32, 64)
    ]
    yield (
        "At M = 16, 32 and 64 these weights reach {:.0%}, {:.0%} and {:.0%} of the floor, as "
        "geometric means. ".format(*shares)
        + f"One more row costs at most {max(r for m, r in steps if m != 16):.2f} times as much, or "
        f"{max(r for m, r in steps if m == 16):.2f} from 16 to 17."
    )


def pre_hopper(report):
    def entry(cell):
        text = f"{cell['pre_hopper']:.0f} / {cell['peers']['marlin']:.0f}"
        return f"**{text}**" if cell["pre_hopper"] > cell["peers"]["marlin"] else text

    every = cells(report, "gemm")
    rows = {shape: cells(report, "gemm", "int4", shape) for shape in shapes(every)}
    yield table(
        ["`int4`, cuqmv / Marlin", *tokens_head(next(iter(rows.values())))],
        [[shape, *map(entry, row)] for shape, row in rows.items()],
    )
    slower = statistics.geometric_mean(
        c["pre_hopper"] / c["chained"] for c in every if c["tokens"] == 4096
    )
    over_ggml = [c["peers"]["ggml"] / c["pre_hopper"] for c in every if "ggml" in c["peers"]]
    yield (
        f"Over the four formats it takes {slower:.1f} times as long as wgmma at M = 4096, and is "
        f"at least {min(over_ggml):.2f} times as fast as ggml in the {len(over_ggml)} cases that "
        "ggml has."
    )


def layer(report):
    layer, step = report["layer"], report["decode"]

    def row(name, section, key, digits, floor=None):
        times = [section["times"][m][key] for m in ("1", "2", "4", "8")]
        texts = [f"{t:.{digits}f}" + (f" ({floor / t:.0%})" if floor else "") for t in times if t]
        return [name, f"{floor:.{digits}f}" if floor else "", *texts]

    rows = [
        row("A layer, as four fused calls", layer, "fused", 1, layer["floor"]),
        row("The same, isolated", layer, "isolated", 1),
        row("A layer, as seven plain calls", layer, "unfused", 1),
        row("32 layers and the head", step, "chained", 0, step["floor"]),
        row("The same, isolated", step, "isolated", 0),
        row("The same, dense cuBLAS", step, "cublas", 0),
    ]
    yield table(["", "Floor", "M = 1", 2, 4, 8], [row for row in rows if len(row) > 2])


def experts(report):
    found = report["experts"]
    titles = {"floor": "floor", "moe": "**`moe`**", "humming": "Humming"}
    titles["gather_linear"] = "`gather_linear` three times"
    first, *others = next(iter(found["layers"].values()))
    yield table(
        ["", f"Tokens = {first}", *others],
        [
            [f"{name}: {title}", *(f"{t[key]:.{int(t[key] < 100)}f}" for t in times.values())]
            for name, times in found["layers"].items()
            for key, title in titles.items()
            if key in times[first]
        ],
    )
    (one, many), routed = found["route"].values(), found["routed"]
    yield (
        f"`route` takes {one:.1f} for one token of the first layer, and {many:.0f} for 4,096. "
        f"`route` and then `moe` on the experts of Qwen3.5-35B-A3B take "
        f"{routed['1']:.1f} for one token and {routed['4']:.1f} for four."
    )


def attention(report):
    steps, prompts = report["attention"]["steps"], report["attention"]["prompts"]

    def step(name, tokens):
        time, floor = steps[f"{name}: 1 x {tokens} tokens of 32768"]
        return f"{time:.0f} ({floor / time:.0%})"

    yield table(
        [
            "The heads of",
            "A prompt of 4,096, TFLOP/s",
            "Of 32,768",
            "A step at 32,768",
            "Four tokens",
        ],
        [
            [
                name,
                *(f"{prompts[f'{name}: {n} tokens of {n}']:.0f}" for n in (4096, 32768)),
                step(name, 1),
                step(name, 4),
            ]
            for name in dict.fromkeys(title.partition(":")[0] for title in prompts)
        ],
    )


def after_norm(report):
    every = cells(report, "matvec") + cells(report, "gemm")
    rows = {
        shape: [c for c in every if (c["format"], c["n"], c["k"]) == ("q4_k", *shape)]
        for shape in shapes(cells(report, "gemm"))
    }
    rows = {shape: [c for c in row if c["humming_after_norm"]] for shape, row in rows.items()}
    yield table(
        ["`q4_k`, cuqmv / Humming", *tokens_head(next(iter(rows.values())))],
        [
            [shape, *(f"{c['after_norm']:.1f} / {c['humming_after_norm']:.1f}" for c in row)]
            for shape, row in rows.items()
        ],
    )
    (_, few), (_, many) = (over_humming(cells(report, suite)) for suite in ("matvec", "gemm"))
    yield (
        f"Over all shapes and formats, cuqmv is {statistics.geometric_mean(few):.2f} times as fast "
        f"up to M = 16, and at least {min(few):.2f} times. From 32 to 128 the mean is "
        f"{statistics.geometric_mean(many):.2f}, and the least {min(many):.2f}."
    )


def neighbours(report):
    models = report["neighbours"]
    yield table(
        ["", "Floor", "The four products alone", "With `norm=` twice"],
        [[n, *(f"{m[key]:.1f}" for key in ("floor", "bare", "fused"))] for n, m in models.items()],
    )
    name, first = next(iter(models.items()))
    yield table(
        [f"{name}: they are launched", "Two norms", "Attention", "Both", "Attention and `norm=`"],
        [[way, *(f"{time:.1f}" for time in times)] for way, times in first["ways"].items()],
    )


def act_order(report):
    first, *others = report["act_order"][0]["times"]
    yield table(
        ["(N, K)", f"M = {first}", *others],
        [
            [tuple(row["shape"]), *(f"{b / a:.2f}" for a, b in row["times"].values())]
            for row in report["act_order"]
        ],
    )


def host(report):
    calls, imports = report["call_cost"]["calls"], report["call_cost"]["imports"]
    names = dict.fromkeys(name for times in calls.values() for name in times)
    yield table(
        ["An eager call, microseconds", *calls],
        [[n, *(f"{t[n]:.1f}" if n in t else "" for t in calls.values())] for n in names],
    )
    loading, quantizing = report["loading"], report["loading"]["quantizing"].values()
    rows = [
        [f"`import {name}`", f"{cached:.2f} s, or {bare:.2f} with no bytecode cached"]
        for name, (cached, bare) in imports.items()
    ]
    rows += [
        [name, f"{cold:.1f} s, or {1e3 * warm:.0f} ms with its kernels in the disk cache"]
        for name, (cold, warm) in report["first_call"].items()
    ]
    rows.append(
        ["Opening a GGUF with a vocabulary of 150,000", f"{loading['files'][0]['opening']:.2f} s"]
    )
    rows += [
        [
            f"Loading {f['bytes'] / 1e9:.1f} GB of {f['kind']}, in tensors of "
            f"{f['largest'] / 1e6:.0f} MB",
            f"{f['bytes'] / f['loading'] / 1e9:.1f} GB/s, into "
            f"{f['gpu_bytes'] / f['bytes']:.3f} times its "
            f"size, while the host's memory grows by {f['host_bytes'] / 1e6:.0f} MB",
        ]
        for f in loading["files"]
    ]
    rows.append(
        ["Quantizing (28672, 4096) on the GPU", f"{min(quantizing):.2f} to {max(quantizing):.2f} s"]
    )
    yield table(["What", "Figure"], rows, aligned="---")


def formats(report):
    rows, by_gemm = report["formats"]["matvec"], report["formats"]["gemm"]
    yield (
        f"The matvec on {HEADLINE}, and the GEMM's time over that of `q4_k` on "
        f"{tuple(report['formats']['gemm_shape'])}:"
    )
    head = [f"M = {m}" for m in rows["q4_k"]["times"]] + [f"GEMM, {m}" for m in by_gemm["q4_k"]]
    yield table(
        ["Format", "Floor", *head],
        [
            [f"`{name}`", *(f"{time:.1f}" for time in (row["floor"], *row["times"].values()))]
            + [
                f"{by_gemm[name][m] / usual:.2f}" if name in by_gemm else ""
                for m, usual in by_gemm["q4_k"].items()
            ]
            for name, row in rows.items()
        ],
    )


def planner(_):
    yield (
        f"On random shapes, the planner's choice is "
        f"{fit.describe(fit.regrets(fit.read_cells(fit.TIMES)))}."
    )


_PRODUCTS = setting, matvec, gemm, pre_hopper, formats, planner, after_norm, act_order
_WHOLE = model, speculation, batches, transformers, layer, experts, attention, neighbours
BLOCKS = {f.__name__: f for f in (headline, readme, *_WHOLE, *_PRODUCTS, host)}
