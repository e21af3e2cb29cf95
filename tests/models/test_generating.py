"""A text depends on the arguments of `generate` alone."""

import gc
import json
from itertools import islice

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import to_numpy
from cuqmv._models.decoder import PIECE_TOKENS
from cuqmv._models.lookup import Lookup
from cuqmv._models.text import Text
from cuqmv._runtime.queue import Queue
from tests.support.models import IDS, VOCABULARY, logits_in_pieces, median_db, write_model

SAMPLING = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "seed": 3}
LONG = np.random.default_rng(0).integers(0, VOCABULARY, 2 * PIECE_TOKENS + 2).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(library, folder):
    return cuqmv.models.load(folder, device=library)


@pytest.fixture
def passes(monkeypatch):
    """The lengths of those that the host has given ids."""
    found, run = [], Text._run
    monkeypatch.setattr(Text, "_run", lambda *a: (found.append(len(a[3])), run(*a)))
    return found


def test_steps_give_the_same_bits_whatever_their_length(device, folder):
    model = cuqmv.models.load(folder, device=device, context=32)
    singly, together = (logits_in_pieces(model, IDS[:10], c) for c in (range(1, 10), [4, 7, 9]))
    assert singly.tobytes() == together.tobytes()


@pytest.mark.parametrize("depth", [1, 3])
def test_greedy_tokens_are_those_of_forward(model, monkeypatch, depth):
    monkeypatch.setattr(Queue, "depth", depth)
    tokens = list(model.generate(IDS[:3], max_tokens=20))
    assert {type(token) for token in tokens} == {int}
    assert list(model.generate(IDS[:3], max_tokens=21))[-1] == model_after(model, IDS[:3], tokens)
    logits = logits_in_pieces(model, IDS[:3] + tokens, range(3, 23))
    assert tokens == logits[2:-1].argmax(1).tolist()


def model_after(model, prompt, tokens):
    """The cache then holds all but the last token, however far the steps have run ahead."""
    assert list(islice(model.generate(prompt), len(tokens))) == tokens
    return to_numpy(model.forward(tokens[-1:])).argmax()


@pytest.mark.parametrize("options", [{}, SAMPLING])
@pytest.mark.parametrize("speculate", [1, 2, 3, 50])
def test_guessing_changes_no_token(model, monkeypatch, passes, options, speculate):
    right = list(model.generate(IDS, max_tokens=60, **options))
    assert list(model.generate(IDS, max_tokens=60, speculate=speculate, **options)) == right

    def mostly_right(text, count):
        return [
            0 if at % 7 == 0 else (IDS + right)[at] for at in range(len(text), len(text) + count)
        ]

    monkeypatch.setattr(Lookup, "guess", mostly_right)
    passes.clear()
    assert list(model.generate(IDS, max_tokens=60, speculate=speculate, **options)) == right
    assert len(passes) < 40


def test_guesses_come_from_the_longest_ending():
    assert Lookup([1, 2, 3, 4, 5, 9, 3, 7, 2, 3]).guess(2) == [4, 5]
    assert Lookup([5, 6, 5]).guess(3) == [6, 5, 6]
    assert Lookup([1, 2, 3]).guess(3) == []


def test_seeds(model):
    first, again, other = (list(model.generate(IDS, **SAMPLING | {"seed": s})) for s in (1, 1, 2))
    assert first == again != other
    assert list(model.generate(IDS, temperature=9, top_k=1)) == list(model.generate(IDS))


def test_long_prompts_go_in_pieces_which_are_used_again(model, passes):
    right = list(model.generate(LONG, max_tokens=8, **SAMPLING))
    assert list(model.generate(LONG, max_tokens=8, **SAMPLING)) == right
    assert passes == [PIECE_TOKENS, PIECE_TOKENS, 2, 2]
    spoilers = [
        lambda: (model.reset(), model.forward(IDS)),
        lambda: next(model.generate(LONG[:PIECE_TOKENS] + IDS)),
        lambda: next(model.generate([7, *LONG[1:]])),
    ]
    for spoil in spoilers:
        spoil()
        assert list(model.generate(LONG, max_tokens=8, **SAMPLING)) == right
    whole, cut = (logits_in_pieces(model, LONG, cuts)[-50:] for cuts in ([], [700, 1500]))
    assert median_db(whole, cut) > 35


def test_generators_may_take_turns(model):
    prompts = IDS[:9], IDS[9:20]
    right = [list(model.generate(prompt, max_tokens=6)) for prompt in prompts]
    turns = zip(*(model.generate(prompt, max_tokens=6) for prompt in prompts), strict=True)
    assert list(turns) == list(zip(*right, strict=True))


def test_stopping(tmp_path):
    tokens = list(cuqmv.models.load(write_model(tmp_path), device="cpu").generate(IDS))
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


def test_a_full_gpu(gpu, folder):
    with pytest.raises(MemoryError, match=r"too little free memory.*context of 1073741824"):
        cuqmv.models.load(folder, device=gpu, context=1 << 30)
    assert len(list(cuqmv.models.load(folder, device=gpu).generate(IDS, max_tokens=3))) == 3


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
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"stop": 2}, TypeError, "stop is a int"),
        ({"speculate": True}, TypeError, "speculate is True"),
    ],
)
def test_bad_arguments_raise_at_once(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        cuqmv.models.load(folder, device="cpu").generate(**{"ids": IDS} | arguments)
