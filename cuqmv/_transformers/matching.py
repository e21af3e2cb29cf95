"""Which of a checkpoint's tensors make which of a model's. It is settled before any is read."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import File, quoted
from cuqmv._torch import experts
from cuqmv._transformers import gguf_names, saving, tensors
from cuqmv._transformers.tensors import Reader
from cuqmv._weights.fused import FusedWeight, fuse
from cuqmv._weights.weight import QuantizedWeight

# Experts that lie as (E, N, K): from `load`, a GGUF or MLX.
_STACKED = re.compile(r"(.*)\.(?:experts|switch_mlp)\.(gate|up|gate_up|down)_proj\.(weight|bias)")
_DERIVED = r"rotary_emb\.inv_freq$", r"\.position_ids$"  # Early releases saved these tables.


class Job(NamedTuple):
    sources: list[str]
    targets: list[str]
    run: Callable[[], Mapping[str, Any]]  # Gives a value for each target.


def match(model: Any, checkpoint: Checkpoint, settings: dict[str, Any], file: File) -> list[Job]:
    """`settings` are those of config.json, or what a GGUF's keys have been translated to."""
    architecture = checkpoint.metadata.get("general.architecture")
    if architecture or any(map(experts.is_experts, model.modules())):
        checkpoint = tensors.with_stacked_experts(checkpoint)
    readers = tensors.readers(checkpoint)
    if architecture:
        readers = gguf_names.rename(model, readers, architecture, settings, file)
    # Only a folder as it was first published has other tensors than the model holds.
    converts = not architecture and settings.get("quantization_config") != saving.MARK
    jobs, places = [], model.state_dict()
    left: list[str] = []
    for job in _jobs(model, readers, get_model_conversion_mapping(model) if converts else []):
        if all(target in places for target in job.targets):
            jobs.append(job)
        elif not _is_needless(model, job, readers):
            left += job.sources
    targets = [target for job in jobs for target in job.targets]
    if len(found := set(targets)) < len(targets):
        twice = next(target for target in targets if targets.count(target) > 1)
        raise file.error(f"it has more than one tensor for {twice!r}")
    ignored = model._keys_to_ignore_on_load_missing or ()
    missing = [
        names[0]
        for names in find_ties(model)
        if found.isdisjoint(names)
        and (places[names[0]].is_meta or not any(re.search(own, names[0]) for own in ignored))
    ]
    problems = [f"lacks {len(missing)} tensors that it needs, {quoted(missing)}"] * bool(missing)
    problems += [f"has {len(left)} tensors that would be ignored, {quoted(left)}"] * bool(left)
    if problems:
        raise file.error(f"for a {type(model).__name__}, it {', and '.join(problems)}")
    return jobs


def find_ties(model: Any) -> list[list[str]]:
    """The names of each tensor."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())


def _jobs(model: Any, readers: Mapping[str, Reader], transforms: Collection[Any]) -> Iterator[Job]:
    places, prefix = model.state_dict(), model.base_model_prefix
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]

    def rename(name: str, converters: list[Any]) -> tuple[str, str | None]:
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, places)
        if target not in places and name in places:
            return name, None
        return target, pattern

    stacks: dict[str, dict[str, str]] = defaultdict(dict)
    converted: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for name in sorted(readers, key=loading.dot_natural_key):
        if found := _STACKED.fullmatch(name):
            matrix = "down_proj" if found[2] == "down" else "gate_up_proj"
            target, _ = rename(f"{found[1]}.experts.{matrix}" + "_bias" * (found[3] == "bias"), [])
            if target in places:
                stacks[target][found[2]] = name
                continue
        target, pattern = rename(name, converters)
        if pattern is None:
            yield Job([name], [target], partial(_plain, target, readers[name]))
        else:
            converted[target].append((name, pattern))
    for target, roles in stacks.items():
        module = model.get_submodule(target.rpartition(".")[0])
        each = [readers[roles[role]] for role in sorted(roles)]
        is_whole = sorted(roles) in (["gate", "up"], ["gate_up"], ["down"])
        targets = [target if is_whole and hasattr(module, "is_transposed") else ""]
        yield Job(list(roles.values()), targets, partial(_stacked, module, target, each))
    for target, sources in converted.items():
        converter = next(c for c in converters if sources[0][1] in c.source_patterns)
        first = converter.target_patterns[0]
        targets = [target.replace(first, own) for own in converter.target_patterns]
        run = partial(_converted, model, converter, target, sources, readers)
        yield Job([name for name, _ in sources], targets, run)


def _is_needless(model: Any, job: Job, readers: Mapping[str, Reader]) -> bool:
    """As the model's class says, or as the bias of zeros that AutoGPTQ gave to every layer."""
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), *_DERIVED]
    name = job.sources[0]
    if any(re.search(pattern, own) for pattern in patterns for own in (name, job.targets[0])):
        return True
    if not (name.endswith(".bias") and f"{name[:-5]}.weight" in readers):
        return False
    parts = bias if isinstance(bias := readers[name](), tuple) else [bias]
    return all(isinstance(part, torch.Tensor) and not part.any() for part in parts)


def _plain(target: str, read: Reader) -> dict[str, Any]:
    return {target: read()}


def _stacked(module: Any, target: str, readers: list[Reader]) -> dict[str, Any]:
    values = [read() for read in readers]
    parts = values[0] if isinstance(values[0], tuple) else values
    if all(isinstance(part, QuantizedWeight | FusedWeight) for part in parts):
        return {target: fuse(*parts) if len(parts) > 1 else parts[0]}
    return {target: experts.dense_parameter(module, [tensors.dense(part) for part in parts])}


def _converted(
    model: Any,
    converter: Any,
    target: str,
    sources: list[tuple[str, Any]],
    readers: Mapping[str, Reader],
) -> Mapping[str, Any]:
    """By one of transformers' conversions. A weight stays packed if that only picks its rows."""

    def convert(*values: torch.Tensor) -> dict[str, torch.Tensor]:
        own = copy.deepcopy(converter)
        for (name, pattern), value in zip(sources, values, strict=True):
            own.add_tensor(target, name, pattern, value)
        results = own.convert(target, model=model, config=model.config)
        return {name: y[0] if isinstance(y, list) else y for name, y in results.items()}

    values = [readers[name]() for name, _ in sources]
    if len(values) == 1 and isinstance(w := values[0], QuantizedWeight | FusedWeight):
        if isinstance(w, FusedWeight) or w.ndim == 3:  # These are (E, N, K), however they lay.
            return {target: w}
        if rows := tensors.find_rows(w.shape, convert):
            return {name: tensors.select(w, own) for name, own in rows.items()}
    return convert(*map(tensors.dense, values))
