"""`cuqmv quantize`. One tensor is in memory at a time."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.progress import Progress

import cuqmv
from cuqmv._cli.terminal import console, plain

_FILE_ENDINGS = ".safetensors", ".gguf"


def run(source: str, target: str, format: str, device: str | None, **options: Any) -> None:
    original = cuqmv.load(source, device="cpu")
    # A Hugging Face name stands for the files that were downloaded.
    local = Path(source) if os.path.lexists(source) else min(original.files)
    is_folder = os.path.isdir(target) or not target.lower().endswith(_FILE_ENDINGS)
    before, is_gguf = original.tensors, not is_folder and target.lower().endswith(".gguf")
    if is_gguf and "general.architecture" not in original.metadata and not _has_gguf(original):
        raise ValueError(
            f"{source!r} is no GGUF, so nothing could run {target!r}; give a folder as OUT, or "
            "convert the model first with llama.cpp's convert_hf_to_gguf.py"
        )
    if problem := next((tensor.problem for tensor in before.values() if tensor.problem), None):
        raise cuqmv.CheckpointError(problem)
    _check_not_an_input(Path(target), local, original)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has no float matrix")  # Here that is an error.
        model = cuqmv.load(source, device=device, format=format, **options)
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
        watched.metadata, watched.files = model.metadata, model.files
        if is_gguf and "general.architecture" in model.metadata:
            watched.metadata |= _describe_for_llama_cpp(format)
        cuqmv.save(os.path.join(target, "") if is_folder else target, watched)

    out, counts = console(), Counter(formats.values())
    summary = [f"{count} in {name}" for name, count in counts.items()]
    summary.append(f"{len(model) - len(formats)} unchanged")
    written = Path(target).glob("*.safetensors") if is_folder else [Path(target)]
    size = sum(map(os.path.getsize, written)) / 1e6
    out.print(plain(f"Wrote {target} ({size:.1f} MB): {', '.join(summary)}.", out))
    # A mix has several formats by design, so only rows that fill no block of 256 count.
    suspects = [name for name in formats if model.tensors[name].shape[-1] % 256]
    if others := [name for name in suspects if formats[name] != format]:
        out.print(plain(f"Rows such as those of {others[0]} do not fill {format}'s blocks.", out))
    is_apart = _folder_of(Path(target)) != _folder_of(local)
    if not is_folder and is_apart and "model_type" in model.metadata:
        out.print(
            "A single file has no tokenizer. To run it on text, put the model's tokenizer.json, "
            "tokenizer_config.json and chat_template.jinja beside it, or give a folder as OUT.",
            soft_wrap=True,
        )


def _has_gguf(model: cuqmv.Checkpoint) -> bool:
    return any(path.suffix.lower() == ".gguf" for path in model.files)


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


def _check_not_an_input(target: Path, source: Path, model: cuqmv.Checkpoint) -> None:
    """A model is more than the files that were read: its folder has a tokenizer and the like."""
    folder = _folder_of(source)
    if target.is_dir():  # `save` itself looks at what any other folder holds.
        if target.samefile(folder):
            raise ValueError(f"{str(target)!r} is the folder of the input; choose another")
        return
    if target.exists():
        is_below = source.is_dir() and folder in _folder_of(target).parents
        may_belong = (is_below or folder == _folder_of(target)) and not _is_result(target, model)
        if may_belong or any(map(target.samefile, model.files)):
            raise ValueError(f"{str(target)!r} may be a file of the input, which would be lost")
    # Whatever opens the input's folder would read a file of such a name.
    name = target.name.lower()
    is_taken = name.endswith((".json", ".jinja")) or name == "model.safetensors"
    if is_taken and folder == _folder_of(target) and not _has_gguf(model):
        raise ValueError(f"{str(target)!r} would pass for a file of the input; choose another name")


def _folder_of(path: Path) -> Path:
    """In a Hugging Face cache a file's neighbours are beside its link, which is not followed."""
    return (path if path.is_dir() else path.parent).resolve()


def _is_result(path: Path, model: cuqmv.Checkpoint) -> bool:
    """Whether the file is a quantized copy of the model, as from an earlier run."""
    try:
        tensors = cuqmv.load(path, device="cpu").tensors
    except cuqmv.CheckpointError:
        return False
    return tensors.keys() == model.tensors.keys() and any(
        info.format != model.tensors[name].format and info.quantized
        for name, info in tensors.items()
    )
