"""A text depends on the arguments of `generate` alone."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import to_numpy
from cuqmv._models import sequences
from cuqmv._models.engine import Engine
from cuqmv._models.memory import CHUNK_TOKENS
from cuqmv._models.runner import GpuRunner
from cuqmv._models.state import KvPages
from cuqmv._runtime.queue import Queue
from tests.support.models import (
    IDS,
    VOCABULARY,
    check_rows,
    limit_pages,
    logits_in_chunks,
    write_model,
)

SAMPLING = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "seed": 3}
LONG = np.random.default_rng(0).integers(0, VOCABULARY, 2 * CHUNK_TOKENS + 2).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


@pytest.fixture
def model(library, folder):
    return cuqmv.models.load(folder, device=library)


@pytest.fixture
def passes(monkeypatch):
    """The lengths of the chunks that the model has read."""
    found, run = [], Engine._run
    monkeypatch.setattr(Engine, "_run", lambda *a: (found.append(len(a[4])), run(*a)))
    return found


def test_steps_give_the_same_bits_whatever_their_length(device, folder):
    model = cuqmv.models.load(folder, device=device, context=32)
    singly, together = (logits_in_chunks(model, IDS[:10], c) for c in (range(1, 10), [4, 7, 9]))
    assert singly.tobytes() == together.tobytes()


@pytest.mark.parametrize("depth", [1, 3])
def test_greedy_tokens_are_those_of_forward(model, monkeypatch, depth):
    monkeypatch.setattr(Queue, "depth", depth)
    tokens = list(model.generate(IDS[:3], max_tokens=20))
    assert {type(token) for token in tokens} == {int}
    assert list(model.generate(IDS[:3], max_tokens=21))[-1] == model_after(model, IDS[:3], tokens)
    logits = logits_in_chunks(model, IDS[:3] + tokens, range(3, 23))
    assert tokens == logits[2:-1].argmax(1).tolist()


def model_after(model, prompt, tokens):
    """The cache then holds all but the last token, however far the steps have run ahead."""
    assert list(islice(model.generate(prompt), len(tokens))) == tokens
    return to_numpy(model.forward(tokens[-1:])).argmax()


def test_penalties_count_the_prompt_and_the_reply(device, folder):
    model, prompt = cuqmv.models.load(folder, device=device), IDS[:4]
    options = {"max_tokens": 20, "repetition_penalty": 1.2, "presence_penalty": -1.5}
    tokens = list(model.generate(prompt, **options))
    assert len(set(tokens)) < len(tokens)
    logits = logits_in_chunks(model, prompt + tokens[:-1], range(4, 23))[3:]
    for count, (row, token) in enumerate(zip(logits, tokens, strict=True)):
        seen = list({*prompt, *tokens[:count]})
        row[seen] *= np.float32(1.2) ** -np.sign(row[seen])
        row[list({*tokens[:count]})] += 1.5
        assert row.argmax() == token


def test_suppressed_tokens_are_never_written(device, tmp_path):
    likeliest = np.argsort(-cuqmv.models.load(write_model(tmp_path), device="cpu").forward([5])[0])
    config = {"suppress_tokens": [*likeliest[:290].tolist(), 1000]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    tokens = cuqmv.models.load(tmp_path, device=device).generate([5], max_tokens=5, speculate=1)
    assert set(tokens) <= set(likeliest[290:])


def test_why_a_text_has_ended(model):
    tokens = model.generate(IDS, max_tokens=3, **SAMPLING)
    first = next(tokens)
    assert (tokens.reason, len(list(tokens)), tokens.reason) == (None, 2, "length")
    stopped = model.generate(IDS, stop=[first], **SAMPLING)
    assert (list(stopped), stopped.reason) == ([], "stop")
    next(closed := model.generate(IDS))
    closed.close()
    assert (list(closed), closed.reason) == ([], None)


def test_seeds(model):
    first, again, other = (list(model.generate(IDS, **SAMPLING | {"seed": s})) for s in (1, 1, 2))
    assert first == again != other
    assert list(model.generate(IDS, temperature=9, top_k=1)) == list(model.generate(IDS))


def test_long_prompts_go_in_chunks_which_are_used_again(model, passes):
    right = list(model.generate(LONG, max_tokens=8, **SAMPLING))
    assert list(model.generate(LONG, max_tokens=8, **SAMPLING)) == right
    assert passes == [CHUNK_TOKENS, CHUNK_TOKENS, 2, 2]
    spoilers = [
        lambda: (model.reset(), model.forward(IDS)),
        lambda: next(model.generate(LONG[:CHUNK_TOKENS] + IDS)),
        lambda: next(model.generate([7, *LONG[1:]])),
    ]
    for spoil in spoilers:
        spoil()
        assert list(model.generate(LONG, max_tokens=8, **SAMPLING)) == right
    whole, cut = (logits_in_chunks(model, LONG, cuts)[-50:] for cuts in ([], [700, 1500]))
    check_rows(whole, cut, model.device)


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("speculate", [0, 2])
def test_generators_take_turns_without_starting_again(
    device, folder, monkeypatch, passes, speculate, depth
):
    monkeypatch.setattr(Queue, "depth", depth)
    model, prompts = cuqmv.models.load(folder, device=device), (IDS[:9], IDS[9:20])
    options = {"max_tokens": 6, "speculate": speculate}
    calls = list(zip(prompts, (options, options | SAMPLING), strict=True))
    right = [list(model.generate(prompt, **own)) for prompt, own in calls]
    passes.clear()
    turns = zip(*(model.generate(prompt, **own) for prompt, own in calls), strict=True)
    assert list(turns) == list(zip(*right, strict=True))
    assert passes == [9, 11]


def test_a_generator_that_has_lost_its_sequence_gives_the_same_text(model, monkeypatch):
    monkeypatch.setattr(sequences, "SLOTS", 2)
    prompts = IDS[:9], IDS[9:20], IDS[20:23]
    right = [list(model.generate(prompt, max_tokens=5)) for prompt in prompts]
    turns = zip(*(model.generate(prompt, max_tokens=5) for prompt in prompts), strict=True)
    assert list(turns) == list(zip(*right, strict=True))
    tokens = model.generate(prompts[0], max_tokens=5)
    assert [(token, model.forward([1, 2]))[0] for token in tokens] == right[0]


def test_threads_get_their_own_tokens(model):
    prompts = [IDS[i : 2 * i + 3] for i in range(4)]

    def write(prompt):
        return list(model.generate(prompt, max_tokens=25, **SAMPLING))

    right = list(map(write, prompts))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, prompts * 2)) == right * 2


def test_another_thread_may_synchronize_the_device(gpu, folder):
    right = list(cuqmv.models.load(folder, device=gpu).generate(IDS, speculate=3))
    is_done = threading.Event()

    def synchronize():
        while not is_done.wait(1e-4):
            gpu.xp.cuda.Device(gpu.index).synchronize()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(synchronize)
        try:
            assert list(cuqmv.models.load(folder, device=gpu).generate(IDS, speculate=3)) == right
        finally:
            is_done.set()
        other.result()


@pytest.mark.parametrize("count", [0, 3])
def test_forward_goes_on_from_before_a_stop_token(model, count):
    whole = list(model.generate(IDS, max_tokens=8, **SAMPLING))
    text = IDS + list(model.generate(IDS, max_tokens=8, stop=[whole[count]], **SAMPLING))
    assert text == IDS + whole[:count]
    continued = to_numpy(model.forward(text[-1:]))
    check_rows(continued, logits_in_chunks(model, text, [])[-1:], model.device)


@pytest.mark.parametrize("name", ["qwen35fused", "gemma4moe"])
def test_a_second_turn_does_not_read_the_whole_chat_again(library, data, passes, name):
    """Its prompt changes the end of the first one, as templates do."""
    with pytest.warns(UserWarning, match="trained for"):
        model = cuqmv.models.load(data / f"models/newer/{name}.gguf", device=library, context=4096)
    first, options = LONG[: CHUNK_TOKENS + 40], {"max_tokens": 5, "stop": ()} | SAMPLING
    right = list(model.generate(second := first[:-3] + IDS, **options))
    next(model.generate(IDS))
    assert len(list(model.generate(first, **options))) == 5
    passes.clear()
    assert list(model.generate(second, **options)) == right
    assert passes == [len(second) - CHUNK_TOKENS]
    continued = to_numpy(model.forward(right[-1:]))
    check_rows(continued, logits_in_chunks(model, second + right, [])[-1:], model.device)


def test_a_window_is_kept_for_the_next_prompt(library, tmp_path, passes):
    write_model(tmp_path, model_type="mistral", sliding_window=9, max_position_embeddings=4096)
    model, prompt = cuqmv.models.load(tmp_path, device=library), LONG[: CHUNK_TOKENS + 5]
    right = list(model.generate(prompt, max_tokens=4, **SAMPLING))
    assert list(model.generate(prompt, max_tokens=4, **SAMPLING)) == right
    next(model.generate(LONG[: CHUNK_TOKENS + 600]))
    assert list(model.generate(prompt, max_tokens=4, **SAMPLING)) == right
    assert passes == [CHUNK_TOKENS, 5, 5, 600, 5]
    assert len(model._engine._stores[0]._free) <= 3  # Pages that left the window were used again.


def test_the_cache_takes_memory_as_the_text_grows(model, monkeypatch):
    pages = limit_pages(monkeypatch, 2)
    assert (model.context, len(list(model.generate(IDS, max_tokens=5))), pages) == (4096, 5, [])
    right = list(model.generate(LONG[:510], max_tokens=6))
    waiting = model.generate(LONG[:510], max_tokens=6)
    assert next(waiting) == right[0]
    assert len(list(model.generate(LONG[:700], max_tokens=2))) == 2  # It takes the other's pages.
    assert list(waiting) == right[1:]
    with pytest.raises(MemoryError, match="the cache to grow to 800 tokens"):
        next(model.generate(LONG[:800]))
    assert list(model.generate(LONG[:510], max_tokens=6)) == right


def test_prompts_are_prepared_in_the_background(kernels, folder, monkeypatch, prepare_later):
    monkeypatch.setattr(GpuRunner, "prepare_later", prepare_later)
    stages, before = [], set(threading.enumerate())
    model = cuqmv.models.load(
        folder, device=kernels, context=24, progress=lambda *a: stages.append(a[0])
    )
    for thread in set(threading.enumerate()) - before:
        thread.join()
    plans, plan = [], GpuRunner._plan
    monkeypatch.setattr(GpuRunner, "_plan", lambda r, ops: plans.append(plan(r, ops)) or plans[-1])
    for length in 5, 17, 23:
        assert len(list(model.generate(IDS[:length], max_tokens=2))) == 2
    assert "Compiling" not in stages
    assert [len(each) for each in plans] == [2]  # Only the head and the sampling.


def test_stopping(tmp_path):
    tokens = list(
        cuqmv.models.load(
            write_model(tmp_path, max_position_embeddings=128), device="cpu"
        ).generate(IDS)
    )
    end = next(at for at in range(3, 64) if tokens[at] not in tokens[:at])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[end]]}))
    model = cuqmv.models.load(tmp_path, device="cpu")
    assert list(model.generate(IDS)) == list(model.generate(IDS, speculate=3)) == tokens[:end]
    assert list(model.generate(IDS, stop=())) == tokens
    assert (
        list(model.generate(IDS, stop=tokens[:1])) == list(model.generate(IDS, max_tokens=0)) == []
    )


@pytest.mark.parametrize("speculate", [0, 3])
def test_a_full_context(library, folder, speculate):
    model, tokens = cuqmv.models.load(folder, device=library, context=17), []
    with pytest.raises(ValueError, match=r"context is full.* 18 tokens.*context=17"):
        tokens.extend(model.generate([1, 2] * 5, speculate=speculate))
    assert tokens == list(model.generate([1, 2] * 5, max_tokens=8))
    with pytest.raises(ValueError, match="context is full"):
        model.forward([1])
    with pytest.raises(ValueError, match="context is full"):
        model.generate(IDS)
    model.reset()
    assert model.forward(library.upload(np.array(IDS[:17]))).shape == (17, VOCABULARY)


def test_a_full_gpu(library, folder, monkeypatch):
    def refuse(store):
        raise MemoryError

    monkeypatch.setattr(KvPages, "_new_page", refuse)
    with pytest.raises(MemoryError, match=r"too little free memory for a model whose files hold"):
        cuqmv.models.load(folder, device=library)


def test_a_model_may_be_dropped_while_steps_run_ahead(gpu, folder):
    firsts = {next(cuqmv.models.load(folder, device=gpu).generate(IDS)) for _ in range(3)}
    gc.collect()
    assert len(firsts) == 1


def test_a_damaged_weight_is_reported(library, tmp_path):
    write_model(tmp_path, lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    with pytest.raises(RuntimeError, match="position 45 are not finite"):
        next(cuqmv.models.load(tmp_path, device=library).generate(IDS))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ids": []}, ValueError, "ids is empty"),
        ({"ids": "text"}, TypeError, "ids is a str"),
        ({"ids": [1, 300]}, ValueError, "is 300; it must be from 0 to 299"),
        ({"ids": [-1]}, ValueError, "is -1"),
        ({"ids": np.ones((1, 2), int)}, TypeError, r"is \[1, 1\]; it must be an integer"),
        ({"ids": [1.0]}, TypeError, "is 1.0"),
        ({"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ({"temperature": float("nan")}, ValueError, "temperature is nan"),
        ({"temperature": "hot"}, TypeError, "temperature is 'hot'"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"top_p": 0}, ValueError, "top_p is 0"),
        ({"min_p": 1.5}, ValueError, "min_p is 1.5; it must be from 0 to 1"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        ({"presence_penalty": None}, TypeError, "presence_penalty is None"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"stop": 2}, TypeError, "stop is a int"),
        ({"speculate": True}, TypeError, "speculate is True"),
    ],
)
def test_bad_arguments_raise_at_once(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        cuqmv.models.load(folder, device="cpu").generate(**{"ids": IDS} | arguments)
