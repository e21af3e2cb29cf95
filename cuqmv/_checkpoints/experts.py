"""Bringing each layer's experts into the form that `moe` takes, by their usual names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from cuqmv._arrays import Shape
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.files import CheckpointError, quoted
from cuqmv._checkpoints.fusing import fused_entry, tuple_entry
from cuqmv._runtime.device import Device
from cuqmv._weights.fused import FusedWeight, fuse
from cuqmv._weights.stacking import split_experts, stack

_ROLES = {"w1": "gate", "w3": "up", "w2": "down"}  # Mixtral's.
_NUMBER, _KIND = r"(?P<expert>0|[1-9]\d{0,8})", r"\.(?P<kind>weight|bias)"
_ROLE = r"(?P<role>gate|up|down|w1|w2|w3)"
_STACKED = r"(experts|switch_mlp|experts\.switch_glu)"  # The last two are MLX's.
# What a file calls them, and what they are then called.
_NAMES = {
    rf"(?P<layer>.*\.|)experts\.{_NUMBER}\.{_ROLE}(_proj)?{_KIND}": "{}experts.{}_proj",
    rf"(?P<layer>.*\.|){_STACKED}\.{_ROLE}_proj{_KIND}": "{}experts.{}_proj",
    rf"(?P<layer>.*\.|)ffn_{_ROLE}(_exps|\.{_NUMBER}){_KIND}": "{}ffn_{}_exps",
}
# Gate and up as one array of (E, 2H, K). Its name does not say how their rows lie, but its model's.
_JOINED = re.compile(r"(.*\.|)experts\.gate_up_proj")
_JOINED_IN_GGUF = re.compile(r"(.*\.|)ffn_gate_up_exps\.weight")  # Its gate rows come first.
_INTERLEAVED = re.compile(r"gpt_oss")
_CONCATENATED = re.compile(
    r"(qwen\d|gemma4|llama4|mixtral|mistral4|deepseek_v|glm4|olmoe|phimoe|jamba|minimax|lfm2).*"
)
# The arrays that hold all the experts of a layer: that of gate and up, and that of down.
_PAIRS = {
    "experts.gate_up_proj": "experts.down_proj",
    "experts.fc1.weight": "experts.fc2.weight",
    "input_linear.weight": "output_linear.weight",
}


class _Layer(NamedTuple):
    template: str
    prefix: str

    def name(self, role: str, kind: str) -> str:
        return f"{self.template.format(self.prefix, role)}.{kind}"


def stack_entries(entries: dict[str, Entry], metadata: Mapping[str, Any]) -> dict[str, Entry]:
    """Each layer whose experts are all quantized, in place of its tensors. The others stay."""
    layers: dict[_Layer, dict[tuple[str, str], dict[int | None, str]]] = {}
    for name in entries:
        for pattern, template in _NAMES.items():
            if found := re.fullmatch(pattern, name):
                layer = layers.setdefault(_Layer(template, found["layer"]), defaultdict(dict))
                number, role = found.groupdict().get("expert"), found["role"]
                layer[_ROLES.get(role, role), found["kind"]][int(number) if number else None] = name
    stacked = dict(entries)
    for each, tensors in layers.items():
        _stack_layer(stacked, each, tensors)
    for name in filter(_JOINED_IN_GGUF.fullmatch, entries):
        if _has_halves(entries[name]):
            stacked[name] = _in_halves(entries[name], interleaved=False)
    kind = str(metadata.get("model_type"))
    if (interleaved := bool(_INTERLEAVED.fullmatch(kind))) or _CONCATENATED.fullmatch(kind):
        for name in filter(_JOINED.fullmatch, entries):
            _split_layer(stacked, name, interleaved)
    return stacked


def gate_and_up_rows(hidden: int, interleaved: bool) -> tuple[slice, slice]:
    """Where each lies in a matrix that joins them, with `hidden` rows of each."""
    if interleaved:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(hidden), slice(hidden, None)


def find_stacks(shapes: Mapping[str, Shape]) -> dict[str, bool]:
    """The tensors that hold a matrix for each expert, and whether each lies as (E, K, N).

    Gate and up are twice as wide as down's input, so the shapes of a pair fit only one way round.
    """
    stacks = {name: shape for name, shape in shapes.items() if len(shape) == 3}
    found = {name: False for name in stacks if "_exps." in name or _is_expert_weight(name)}
    for name, (count, n, k) in stacks.items():
        for joined, down in _PAIRS.items():
            if name.endswith(joined) and (other := name.removesuffix(joined) + down) in stacks:
                if stacks[other] == (count, k, n / 2):
                    found |= {name: False, other: False}
                elif stacks[other] == (count, k / 2, n):
                    found |= {name: True, other: True}
    return found


def is_expert(name: str, entry: Entry) -> bool:
    """Whether `stack_entries` could take it as a weight."""
    if entry.type in ("fused", "tuple"):
        return False
    if name.endswith(("experts.gate_up_proj", "experts.down_proj", "ffn_gate_up_exps.weight")):
        return len(entry.shape) == 3
    return _is_expert_weight(name)


def _is_expert_weight(name: str) -> bool:
    return name.endswith(".weight") and any(re.fullmatch(pattern, name) for pattern in _NAMES)


def _stack_layer(
    entries: dict[str, Entry], layer: _Layer, tensors: dict[tuple[str, str], dict[int | None, str]]
) -> None:
    weights = [tensors.get((role, "weight"), {}).values() for role in ("gate", "up", "down")]
    if not all(names and all(entries[name].quantized for name in names) for names in weights):
        return
    if layer.name("gate_up", "weight") in entries:
        return
    count = 1 + max(number or 0 for names in tensors.values() for number in names)
    whole = {
        key: _stacked(layer.name(*key), {i: entries.pop(name) for i, name in names.items()}, count)
        for key, names in tensors.items()
    }
    gate, up = whole["gate", "weight"], whole["up", "weight"]
    broken = gate if gate.problem else up if up.problem else None
    entries[layer.name("gate_up", "weight")] = broken or fused_entry([gate, up])
    entries[layer.name("down", "weight")] = whole["down", "weight"]
    if any(biases := [whole.get((role, "bias")) for role in ("gate", "up")]):
        entries[layer.name("gate_up", "bias")] = tuple_entry(biases)
    if ("down", "bias") in whole:
        entries[layer.name("down", "bias")] = whole["down", "bias"]


def _stacked(name: str, parts: dict[int | None, Entry], count: int) -> Entry:
    first, size = next(iter(parts.values())), sum(part.size for part in parts.values())
    if list(parts) == [None]:
        return first
    shape, problem = (count, *first.shape), None
    if None in parts:
        problem = "the file has them both stacked and one by one"
    elif len(parts) < count:
        problem = f"expert {next(i for i in range(count) if i not in parts)} of {count} is missing"
    elif any(part.shape != first.shape for part in parts.values()):
        problem = f"they have the shapes {quoted(sorted({part.shape for part in parts.values()}))}"
    if problem:
        return Entry.unsupported(shape, first.type, size, _error(name, problem))
    read = partial(_read_stack, name, [parts[index] for index in range(count)])
    return Entry(shape, first.type, size, first.quantized, read)


def _read_stack(name: str, parts: list[Entry], device: Device) -> Any:
    tensors = [part.read(device) for part in parts]
    try:
        return stack(tensors) if parts[0].quantized else device.xp.stack(tensors)
    except ValueError as error:
        raise _error(name, str(error)) from error


def _error(name: str, problem: str) -> CheckpointError:
    return CheckpointError(f"the experts of {quoted(name)} cannot be stacked: {problem}")


def _split_layer(entries: dict[str, Entry], name: str, interleaved: bool) -> None:
    joined, down = entries[name], name.removesuffix("gate_up_proj") + "down_proj"
    # cuqmv.transformers saves gate and up apart, but their biases as transformers has them.
    is_fused = joined.type == "fused" and len(joined.shape) == 3
    if not ((is_fused or _has_halves(joined)) and down in entries and entries[down].quantized):
        return
    if f"{name}.weight" in entries:
        return
    del entries[name]
    entries[f"{name}.weight"] = joined if is_fused else _in_halves(joined, interleaved)
    entries[f"{down}.weight"] = entries.pop(down)
    if (bias := entries.get(f"{name}_bias")) and bias.shape == joined.shape[:2]:
        del entries[f"{name}_bias"]
        halves = gate_and_up_rows(joined.shape[1] // 2, interleaved)
        read_biases = partial(_read_bias_halves, bias, halves)
        entries[f"{name}.bias"] = Entry((2,), "tuple", bias.size, False, read_biases)
    if f"{down}_bias" in entries:
        entries[f"{down}.bias"] = entries.pop(f"{down}_bias")


def _has_halves(joined: Entry) -> bool:
    return joined.quantized and len(joined.shape) == 3 and joined.shape[1] % 2 == 0


def _in_halves(joined: Entry, interleaved: bool) -> Entry:
    read = partial(_read_halves, joined, gate_and_up_rows(joined.shape[1] // 2, interleaved))
    return Entry(joined.shape, "fused", joined.size, False, read)


def _read_halves(joined: Entry, halves: tuple[slice, slice], device: Device) -> FusedWeight:
    return fuse(*split_experts(joined.read(device), halves))


def _read_bias_halves(bias: Entry, halves: tuple[slice, slice], device: Device) -> tuple[Any, ...]:
    both = bias.read(device)
    return tuple(both[:, some] for some in halves)
