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
    original = cuqmv.load(source, device="cpu")
    before, is_gguf = original.tensors, target.lower().endswith(".gguf")
    if problem := next((tensor.problem for tensor in before.values() if tensor.problem), None):
        raise cuqmv.CheckpointError(problem)
    model = cuqmv.load(source, device=device, format=format, **options)
    _check_not_an_input(Path(target), Path(source), model.files)
    formats = {n: t.format for n, t in model.tensors.items() if t.quantized != before[n].quantized}
    # Rows that fill no block would get an int format, which no GGUF holds. They stay in float.
    if is_gguf and not format.startswith("int"):
        formats = {name: own for name, own in formats.items() if not own.startswith("int")}
    if not formats:
        raise ValueError(f"{source!r} has no float matrix to quantize")

    errors = console(stderr=True)
    with Progress(console=errors, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Quantizing", total=sum(before[name].nbytes for name in formats))

        def advance(name: str) -> None:
            progress.advance(task, before[name].nbytes if name in formats else 0)

        watched = _Watched(
            {name: model if name in formats else original for name in model}, advance
        )
        watched.metadata = model.metadata
        if is_gguf and "general.architecture" in model.metadata:
            watched.metadata |= _describe_for_llama_cpp(format)
        cuqmv.save(target, watched)

    out, counts = console(), Counter(formats.values())
    summary = [f"{count} in {name}" for name, count in counts.items()]
    summary.append(f"{len(model) - len(formats)} unchanged")
    size = os.path.getsize(target) / 1e6
    out.print(plain(f"Wrote {target} ({size:.1f} MB): {', '.join(summary)}.", out))
    # A mix has several formats by design, so only rows that fill no block of 256 count.
    suspects = [name for name in formats if model.tensors[name].shape[-1] % 256]
    if others := [name for name in suspects if formats[name] != format]:
        out.print(plain(f"Rows such as those of {others[0]} do not fill {format}'s blocks.", out))
    if is_gguf and "general.architecture" not in model.metadata:
        out.print(
            "The input has no GGUF's keys, so llama.cpp cannot run this file; convert it first."
        )


def _describe_for_llama_cpp(format: str) -> dict[str, int]:
    import gguf

    # It knows a single K-quant only as its small mix.
    names = {f"q{bits}_k": f"Q{bits}_K_S" for bits in (3, 4, 5)} | {
        "float16": "F16",
        "bfloat16": "BF16",
    }
    kind = gguf.LlamaFileType.__members__.get(f"MOSTLY_{names.get(format, format.upper())}")
    version = {"general.quantization_version": gguf.GGML_QUANT_VERSION}
    return version | ({} if kind is None else {"general.file_type": kind.value})


class _Watched(cuqmv.Checkpoint):
    """Takes each tensor from the checkpoint named for it, and reports the look-up."""

    def __init__(self, sources: Mapping[str, cuqmv.Checkpoint], report: Callable[[str], None]):
        self._sources, self._report = sources, report
        self.tensors = {name: source.tensors[name] for name, source in sources.items()}

    def __getitem__(self, name: str) -> Any:
        tensor = self._sources[name][name]
        self._report(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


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
