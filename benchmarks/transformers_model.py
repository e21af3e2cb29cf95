"""Time transformers' models, dense and packed: python -m benchmarks.transformers_model

Their weights are random. Each model is built and compiled in a process of its own, all at once.
When all are ready they are timed, one after another.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import transformers

import cuqmv.torch

FORMAT, PROMPT, NEW, NEW_EAGERLY = "q4_k", 16, 128, 32
BUSY_CYCLES = 5_000_000  # The GPU spins while the host launches a graph, so that is not timed.


class Setting(NamedTuple):
    device: str = "cuda"
    tiny: bool = False  # For trying this program out.
    profile: bool = False
    attention: str = "sdpa"


def seconds(run, device, runs=3):
    times = []
    for _ in range(runs):
        getattr(torch, device).synchronize()
        start = time.perf_counter()
        run()
        getattr(torch, device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def build(auto, config, setting):
    torch.manual_seed(0)
    with torch.device(setting.device):
        model = auto.from_config(
            config, dtype=torch.bfloat16, attn_implementation=setting.attention
        )
    return model.eval().requires_grad_(False)


def llama_config(tiny):
    """Llama-3-8B's config."""
    layers, width, hidden = (2, 256, 256) if tiny else (32, 4096, 14336)
    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=256 if tiny else 128256,
        eos_token_id=None,
    )


def print_profile(step, device):
    """The kernels of one step. Those that start early overlap, so the sum can exceed the step."""
    with torch.profiler.profile() as profile:
        step()
        getattr(torch, device).synchronize()
    events = [e for e in profile.key_averages() if e.device_type.name.lower() == device]
    spent = {e: e.self_device_time_total or e.self_cpu_time_total for e in events}
    for event in sorted(spent, key=spent.get, reverse=True)[:24]:
        print(f"{spent[event]:8.0f} us {event.count:5} x  {event.key[:140]}", flush=True)


def llama(is_packed, setting):
    """Like whisper(), it prepares, yields, and then yields each figure with its name."""
    device, model = (
        setting.device,
        build(transformers.AutoModelForCausalLM, llama_config(setting.tiny), setting),
    )
    ids = torch.arange(PROMPT, device=device)[None]
    if is_packed:
        cuqmv.torch.quantize_(model, FORMAT, embeddings=True)
        cuqmv.torch.fuse_(model, ids)
    compiling = transformers.CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True
    generate = partial(model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False)
    eager = partial(generate, max_new_tokens=NEW_EAGERLY)
    compiled = partial(
        generate, max_new_tokens=NEW, cache_implementation="static", compile_config=compiling
    )
    for warm_up in eager, compiled, compiled:
        warm_up()
    yield
    yield "eager", NEW_EAGERLY / seconds(eager, device)
    yield "compiled", NEW / seconds(compiled, device, runs=5)
    if device == "cuda":
        yield "graph", 1 / _graph_seconds(compiled, setting.profile)
    elif setting.profile:
        print_profile(partial(model, ids), device)


def _graph_seconds(generate, profile):
    """The time of the decode step's CUDA graph by the GPU's clock, as `generate` replays it."""
    replay, events = torch.cuda.CUDAGraph.replay, []

    def timed(graph):
        events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        torch.cuda._sleep(BUSY_CYCLES)
        events[-1][0].record()
        if profile and len(events) == NEW // 2:
            print_profile(partial(replay, graph), "cuda")
        else:
            replay(graph)
        events[-1][1].record()

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        generate()
    torch.cuda.synchronize()
    if not NEW // 2 < len(events) <= NEW:
        raise RuntimeError(f"a step is not one CUDA graph: {NEW} took {len(events)} replays")
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def whisper(setting):
    """Microseconds for a step of Whisper-large-v3's decoder, after 30 seconds of sound."""
    layers, width = (2, 256) if setting.tiny else (32, 1280)
    config = transformers.WhisperConfig(
        d_model=width,
        decoder_layers=layers,
        decoder_attention_heads=width // 64,
        decoder_ffn_dim=4 * width,
        encoder_layers=0,  # It does not run.
        vocab_size=51866,
    )
    device, steps = setting.device, {}
    ids = torch.arange(PROMPT, device=device)[None]
    sound = (torch.randn(1, 1500, width, dtype=torch.bfloat16, device=device),)
    for name in "unfused", "fused":
        model = build(transformers.AutoModelForSpeechSeq2Seq, config, setting)
        cuqmv.torch.quantize_(model, FORMAT, embeddings=True)
        if name == "fused":
            cuqmv.torch.fuse_(model, encoder_outputs=sound, decoder_input_ids=ids)
        cache = model(encoder_outputs=sound, decoder_input_ids=ids).past_key_values
        steps[name] = partial(_whisper_step, model, sound, ids[:, :1], cache)
        steps[name]()
    yield
    for name, step in steps.items():
        yield f"{name}_eager", 1e6 * seconds(step, device, runs=15)
    for name, step in steps.items() if device == "cuda" else ():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        yield f"{name}_graph", 1e6 * seconds(graph.replay, device, runs=31)


def _whisper_step(model, sound, ids, cache):
    """One decode step, after which the cache is put back so that every step is the same."""
    held = [(layer, layer.keys, layer.values) for layer in cache.self_attention_cache.layers]
    model(encoder_outputs=sound, decoder_input_ids=ids, past_key_values=cache)
    for layer, keys, values in held:
        layer.keys, layer.values = keys, values


MODELS = {"dense": partial(llama, False), "packed": partial(llama, True), "whisper": whisper}


@torch.no_grad()
def work(name, setting, all_ready, turn):
    start, steps, figures = time.monotonic(), MODELS[name](setting), {}
    try:
        next(steps)
        print(f"{name} is ready after {time.monotonic() - start:.0f} s", flush=True)
    finally:
        all_ready.wait()
    with turn:
        for figure, value in steps:
            figures[figure] = value
            print(f"{name} {figure}: {value:.1f}", flush=True)
    return figures


def measure(setting=Setting(), names=tuple(MODELS)):  # noqa: B008
    """Tokens a second for Llama, from the prompt to the last token; microseconds for Whisper."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        shared = manager.Barrier(len(names)), manager.Lock()
        results = {name: pool.submit(work, name, setting, *shared) for name in names}
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        return versions | {name: result.result() for name, result in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--profile", action="store_true", help="print the kernels of a decode step")
    parser.add_argument("--attention", default="sdpa", help="transformers' attn_implementation")
    parser.add_argument("--tiny", action="store_true", help="small shapes, to try this program")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = vars(parser.parse_args())
    names = options.pop("only")
    print(measure(Setting(**options), names))


if __name__ == "__main__":
    main()
