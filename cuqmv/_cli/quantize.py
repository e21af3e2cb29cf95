"""`cuqmv quantize`. One tensor is in memory at a time."""

import os
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import Progress

import cuqmv
from cuqmv._checkpoints.checkpoint import Checkpoint, Entry
from cuqmv._checkpoints.containers.safetensors import is_saved
from cuqmv._checkpoints.quantizing import quantized_entries
from cuqmv._cli.terminal import console, plain
from cuqmv._runtime.device import Device


def run(source: str, target: str, format: str, device: str | None, **options: Any) -> None:
    model = cuqmv.load(source, device=device)
    for entry in model._entries.values():
        if entry.problem:
            raise entry.problem
    _check_not_an_input(Path(target), Path(source), model._files)
    matrices = quantized_entries(model._entries, model.metadata, format, **options)
    if not matrices:
        raise ValueError(f"{source!r} has no float matrix to quantize")

    errors = console(stderr=True)
    with Progress(console=errors, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Quantizing", total=sum(e.size for e in matrices.values()))

        def read(entry: Entry, on: Device) -> Any:
            w = entry.read(on)
            progress.advance(task, entry.size)
            return w

        tracked = {name: e._replace(read=partial(read, e)) for name, e in matrices.items()}
        cuqmv.save(target, Checkpoint(model.metadata, model._entries | tracked, model._device, ()))

    out, counts = console(), Counter(entry.type for entry in matrices.values())
    summary = [f"{count} in {name}" for name, count in counts.items()]
    summary.append(f"{len(model) - len(matrices)} unchanged")
    size = os.path.getsize(target) / 1e6
    out.print(plain(f"Wrote {target} ({size:.1f} MB): {', '.join(summary)}.", out))
    if others := [name for name, entry in matrices.items() if entry.type != format]:
        out.print(plain(f"Rows such as those of {others[0]} do not fill {format}'s blocks.", out))


def _check_not_an_input(target: Path, source: Path, files: Collection[Path]) -> None:
    """A model is more than the files that were read: its folder has a tokenizer and the like."""
    if target.exists() and any(map(target.samefile, files)):
        raise ValueError(f"{str(target)!r} is a file of the input, which would be lost")
    folder = source if source.is_dir() else source.parent
    if not (target.parent.is_dir() and target.parent.samefile(folder)):
        return
    if target.suffix.lower() == ".json":
        raise ValueError(f"{str(target)!r} is named like a file of the input; use .safetensors")
    if source.is_dir() and target.is_file() and not is_saved(target):
        raise ValueError(f"{str(target)!r} is a file of the input, which would be lost")
