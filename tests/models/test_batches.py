"""Each text of a batch is the one that `generate` gives."""

from itertools import islice

import numpy as np
import pytest

import cuqmv
from cuqmv._models.batch import Batch
from cuqmv._runtime.queue import Queue
from tests.support.models import IDS, limit_pages, write_model

OPTIONS = {"temperature": 1.5, "top_k": 30, "presence_penalty": 0.5}
PROMPTS = [IDS[i : i + length] for i, length in enumerate([3, 1, 7, 2, 4, 4, 8])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)


@pytest.fixture(autouse=True)
def stays_ahead(monkeypatch):
    monkeypatch.setattr(Queue, "depth", 3)


def texts_of(pairs, count):
    texts = [[] for _ in range(count)]
    for index, token in pairs:
        texts[index].append(token)
    return texts


def check(model, prompts, **options):
    """Gives the batch, which has ended."""
    seeds = [sum(prompt) for prompt in prompts]
    singly = [model.generate(p, seed=s, **options) for p, s in zip(prompts, seeds, strict=True)]
    right = list(map(list, singly))
    batch = model.generate_many(prompts, seed=seeds, **options)
    assert texts_of(batch, len(prompts)) == right
    assert batch.reasons == {index: tokens.reason for index, tokens in enumerate(singly)}
    return batch


@pytest.mark.take_turns(among=2)
@pytest.mark.parametrize("order", [1, -1])
def test_texts_start_and_end_at_different_times(device, folder, order):
    model = cuqmv.models.load(folder, device=device, sequences=3)
    batch = check(model, PROMPTS[::order][:5], max_tokens=6, stop=range(50), **OPTIONS)
    assert set(batch.reasons.values()) == {"stop", "length"}


@pytest.mark.parametrize("sequences", [1, 6, 20, 64])
def test_batches_of_every_size(library, folder, sequences):
    model = cuqmv.models.load(folder, device=library, sequences=sequences)
    prompts = [IDS[i % 40 :][: 1 + i % 7] for i in range(sequences + 3)]
    check(model, prompts, max_tokens=12, stop=range(20), **OPTIONS)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "gemma4moe", "gptoss"])
def test_batches_of_the_newer_families(library, data, name):
    path = data / "models" / "newer" / f"{name}.gguf"
    model = cuqmv.models.load(path, device=library, sequences=18)
    check(
        model,
        (PROMPTS * 3)[: 5 if model.device == "cpu" else 21],
        max_tokens=20,
        stop=range(25),
        **OPTIONS,
    )


def test_one_long_text_among_short_ones(library, tmp_path, monkeypatch):
    folder = write_model(tmp_path, max_position_embeddings=8192)
    model, steps = cuqmv.models.load(folder, device=library, sequences=64), []
    prepare = model._engine.runner.prepare
    monkeypatch.setattr(model._engine.runner, "prepare", lambda s: steps.append(s) or prepare(s))
    check(model, [(IDS * 3000)[:3000], *PROMPTS * 5], max_tokens=4, stop=(), **OPTIONS)
    assert any(getattr(step, "is_skewed", False) for step in steps)
    steps.clear()
    list(model.generate_many(PROMPTS, max_tokens=4))
    assert not any(getattr(step, "is_skewed", False) for step in steps)


def test_the_texts_share_their_steps(folder, monkeypatch):
    sizes, launch = [], Batch._launch_steps
    monkeypatch.setattr(
        Batch, "_launch_steps", lambda b: (sizes.append(len(b._running)), launch(b))
    )
    model = cuqmv.models.load(folder, device="cpu", sequences=4)
    assert len(list(model.generate_many(PROMPTS, max_tokens=10, stop=()))) == 70
    assert (max(sizes), len(sizes)) <= (4, 21)
    assert max(sizes) == 4


def test_other_texts_take_turns_with_a_batch(library, folder):
    model, options = (
        cuqmv.models.load(folder, device=library, sequences=3),
        {"max_tokens": 9} | OPTIONS,
    )
    right = [list(model.generate(prompt, **options)) for prompt in PROMPTS]
    single = model.generate(PROMPTS[0], speculate=2, **options)
    turns = [(pair, next(single, None)) for pair in model.generate_many(PROMPTS, **options)]
    assert texts_of((pair for pair, _ in turns), len(PROMPTS)) == right
    assert [token for _, token in turns[:9]] == right[0]


def test_ending_early(library, folder):
    model = cuqmv.models.load(folder, device=library, sequences=2, context=12)
    right = [list(model.generate(p, max_tokens=13 - len(p))) for p in PROMPTS[:4]]
    batch = model.generate_many(PROMPTS[:4])
    pairs = list(islice(batch, 4))
    batch.end(0), batch.end(3)
    assert texts_of([*pairs, *batch], 4) == [right[0][:2], right[1], right[2], []]
    assert batch.reasons == {0: "stop", 1: "length", 2: "length", 3: "stop"}
    assert list(model.generate_many([])) == list(model.generate_many(PROMPTS, max_tokens=0)) == []


def test_too_little_memory_loses_no_other_text(library, folder, monkeypatch):
    limit_pages(monkeypatch, 3)
    model, long = (
        cuqmv.models.load(folder, device=library, sequences=4),
        np.resize(IDS, 800).tolist(),
    )
    prompts = [long[:254], long[1:254], long, *PROMPTS[:3]]
    right = [[] if p is long else list(model.generate(p, max_tokens=6)) for p in prompts]
    pairs = []
    with pytest.raises(MemoryError, match=r"prompt 2: .*the cache to grow to 800 tokens"):
        pairs.extend(model.generate_many(prompts, max_tokens=6))
    assert texts_of(pairs, 6) == right


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": "text"}, TypeError, "prompts is a str"),
        ({"prompts": [1, 2]}, TypeError, "prompt 0 is a int"),
        ({"prompts": [[1], []]}, ValueError, "prompt 1 is empty"),
        ({"prompts": [[1], [1] * 1025]}, ValueError, "prompt 1 needs 1025 tokens.*context=1024"),
        ({"seed": [1, 2]}, ValueError, "seed lists 2 for 7 prompts"),
        ({"min_p": -1}, ValueError, "min_p is -1"),
    ],
)
def test_bad_arguments_raise_at_once(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        cuqmv.models.load(folder, device="cpu").generate_many(**{"prompts": PROMPTS} | arguments)


@pytest.mark.parametrize("sequences", [0, 65])
def test_too_many_sequences(folder, sequences):
    with pytest.raises(ValueError, match=f"sequences is {sequences}; it must be from 1 to 64"):
        cuqmv.models.load(folder, sequences=sequences)
