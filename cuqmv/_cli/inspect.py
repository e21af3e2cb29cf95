"""`cuqmv inspect`. It reads only headers."""

import json
import math
from collections import Counter
from typing import Any

from rich import box
from rich.table import Column, Table

import cuqmv
from cuqmv._cli.terminal import console, plain


def run(path: str, as_json: bool) -> None:
    model = cuqmv.load(path, device="cpu")
    tensors = [_describe(model, name) for name in model]
    if as_json:
        print(json.dumps({"path": path, "tensors": tensors}, indent=1))
        return
    out = console()
    columns = Column("tensor", overflow="fold"), "shape", "format", Column("bits", justify="right")
    table = Table(*columns, box=box.SIMPLE)
    for tensor in tensors:
        table.add_row(
            plain(tensor["name"], out),
            " x ".join(map(str, tensor["shape"])),
            plain(tensor["format"], out),
            _show_bits(tensor),
        )
    out.print(table)
    counts = Counter(tensor["format"] for tensor in tensors).most_common()
    out.print(plain(f"{len(tensors)} tensors: " + ", ".join(f"{n} {f}" for f, n in counts), out))
    for tensor in tensors:
        if tensor["unsupported"]:
            out.print(plain(f"Unsupported: {tensor['unsupported']}", out), soft_wrap=True)


def _show_bits(tensor: dict[str, Any]) -> str:
    bits, in_file = tensor["bits_per_weight"], tensor.get("bits_per_weight_in_file")
    if tensor["unsupported"] or bits is None:
        return "unsupported" if tensor["unsupported"] else ""
    return f"{bits:.5g} (file: {in_file:.5g})" if in_file else f"{bits:.5g}"


def _describe(model: cuqmv.Checkpoint, name: str) -> dict[str, Any]:
    tensor = model.tensors[name]
    weights = math.prod(tensor.shape)
    in_file = 8 * tensor.nbytes / weights if tensor.nbytes and weights else None
    return {
        "name": name,
        "shape": tensor.shape,
        "format": tensor.format,
        "bits_per_weight": tensor.widened_bits or in_file,
        **({"bits_per_weight_in_file": in_file} if tensor.widened_bits else {}),
        "unsupported": tensor.problem,
    }
