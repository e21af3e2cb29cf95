"""`cuqmv quantize`. One tensor is in memory at a time."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.progress import Progress

import cuqmv
from cuqmv._cli.terminal import console, plain


def run(source: str, target: str, format: str, device: str | None, **options: Any) -> None:
    before = cuqmv.load(source, device="cpu").tensors
    if problem := next((tensor.problem for tensor in before.values() if tensor.problem), None):
        raise cuqmv.CheckpointError(problem)
    model = cuqmv.load(source, device=device, format=format, **options)
    _check_not_an_input(Path(target), Path(source), model.files)
    formats = {n: t.format for n, t in model.tensors.items() if t.quantized != before[n].quantized}
    if not formats:
        raise ValueError(f"{source!r} has no float matrix to quantize")

    errors = console(stderr=True)
    with Progress(console=errors, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Quantizing", total=sum(before[name].nbytes for name in formats))

        def advance(name: str) -> None:
            progress.advance(task, before[name].nbytes if name in formats else 0)

        cuqmv.save(target, _Watched(model, advance), metadata=model.metadata)

    out, counts = console(), Counter(formats.values())
    summary = [f"{count} in {name}" for name, count in counts.items()]
    summary.append(f"{len(model) - len(formats)} unchanged")
    size = os.path.getsize(target) / 1e6
    out.print(plain(f"Wrote {target} ({size:.1f} MB): {', '.join(summary)}.", out))
    if others := [name for name, own in formats.items() if own != format]:
        out.print(plain(f"Rows such as those of {others[0]} do not fill {format}'s blocks.", out))


class _Watched(Mapping[str, Any]):
    """Reports each look-up."""

    def __init__(self, model: Mapping[str, Any], report: Callable[[str], None]) -> None:
        self._model, self._report = model, report

    def __getitem__(self, name: str) -> Any:
        tensor = self._model[name]
        self._report(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._model)

    def __len__(self) -> int:
        return len(self._model)


def _check_not_an_input(target: Path, source: Path, files: Collection[Path]) -> None:
    """A model is more than the files that were read: its folder has a tokenizer and the like."""
    folder, suffix = source if source.is_dir() else source.parent, target.suffix.lower()
    is_beside = target.parent.is_dir() and target.parent.samefile(folder)
    was_read = target.exists() and any(map(target.samefile, files))
    is_other = source.is_dir() and is_beside and target.is_file() and suffix != ".safetensors"
    if was_read or is_other:
        raise ValueError(f"{str(target)!r} is a file of the input, which would be lost")
    if is_beside and suffix == ".json":
        raise ValueError(f"{str(target)!r} would pass for a file of the input; use .safetensors")
