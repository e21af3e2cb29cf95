"""Drafts change the speed, and never a token."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import to_numpy
from cuqmv._backends.operations.look_up import KEPT_TOKENS, LookUp
from cuqmv._models import payoff
from cuqmv._models.decoder import Scoring
from cuqmv._models.layers import mtp
from cuqmv._models.memory import CHUNK_TOKENS, Seat
from cuqmv._models.passes import Pass
from cuqmv._models.writer import Writer
from cuqmv._runtime.queue import Queue
from cuqmv.testing import snr_db
from tests.support.attention import run
from tests.support.models import IDS, write_model, write_tokenizer

SAMPLING = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 3}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": -2.0}
PROMPT = IDS[:5]
LONGER = {"max_position_embeddings": 4096}


def blur(tensors):
    """The result guesses right about half of the time."""
    random = np.random.default_rng(0)
    for name in [name for name in tensors if "down_proj" in name]:
        tensors[name] += np.float16(0.03 * random.standard_normal(tensors[name].shape))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **LONGER)


@pytest.fixture(scope="module")
def blurred(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("draft"), blur)


@pytest.fixture
def newer(data):
    return data / "models" / "newer"


@pytest.fixture(autouse=True)
def stays_ahead(monkeypatch):
    monkeypatch.setattr(Queue, "depth", 3)


def both(model, speculate, prompt=PROMPT, **options):
    """The iterator of a text with drafts, which is checked against the plain one."""
    options = {"max_tokens": 10 if model.device == "emulator" else 40, "stop": ()} | options
    tokens = model.generate(prompt, speculate=speculate, **options)
    assert list(tokens) == list(model.generate(prompt, speculate=0, **options))
    return tokens


@pytest.mark.parametrize(("speculate", "options"), [(1, {}), (3, SAMPLING | PENALTIES), (50, {})])
@pytest.mark.take_turns(among=3, offset=2)
def test_a_model_as_its_own_draft_has_every_draft_accepted(device, folder, speculate, options):
    tokens = both(cuqmv.models.load(folder, device=device, draft=folder), speculate, **options)
    assert tokens.accepted == tokens.drafted >= (tokens.rounds - 2) * min(speculate, 3) > 0


@pytest.mark.parametrize("options", [{}, SAMPLING, PENALTIES])
def test_wrong_drafts_change_no_token(library, folder, blurred, options):
    tokens = both(cuqmv.models.load(folder, device=library, draft=blurred), 3, **options)
    assert 0 < tokens.accepted < tokens.drafted
    assert tokens.rounds + tokens.accepted in (40, 41)


def test_the_look_up_drafts_a_text_that_repeats_itself(device, folder):
    model = cuqmv.models.load(folder, device=device)
    assert both(model, 3, presence_penalty=-8.0).accepted >= 3
    assert both(model, None, max_tokens=3).drafted == 0


def look_up(device, text):
    """It comes in several passes, with two rows of padding."""
    texts, found = device.empty((2, KEPT_TOKENS), np.int32), device.empty((3,), np.int32)
    for start in range(0, len(text), 5000):
        arrays = [start], [[1, 2]], [0, 0, *text[start : start + 5000]]
        starts, seats, ids = (device.upload(np.int32(each)) for each in arrays)
        run(device, LookUp(starts=starts, seats=seats, ids=ids, state=(texts,), results=(found,)))
    return to_numpy(found).tolist()


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 3, 7, 2, 3], [4, 5, 9]),
        ([7, 8, 1, 7, 8, 2, 7, 8], [2, 7, 8]),
        ([5, 6, 5], [6, 5, 6]),
        ([1, 2, 3], [3, 3, 3]),
        ([4], [4, 4, 4]),
        ([1, 2, 6, *range(9, KEPT_TOKENS), 2, 7, *[0] * 9, 1, 2], [7, 0, 0]),
    ],
    ids=["longest", "nearest", "a cycle", "no match", "one token", "past the ring"],
)
def test_what_the_look_up_drafts(device, text, drafts):
    assert look_up(device, text) == drafts


@pytest.mark.take_turns(among=5, offset=3)
@pytest.mark.parametrize("count", range(1, 6))
def test_a_text_may_end_in_the_middle_of_a_round(device, folder, count):
    model = cuqmv.models.load(folder, device=device, draft=folder, context=len(PROMPT) + 5 + count)
    whole, tokens = [], model.generate(PROMPT, speculate=3, **SAMPLING)
    with pytest.raises(ValueError, match="context is full"):
        whole.extend(tokens)
    assert whole == list(model.generate(PROMPT, max_tokens=6 + count, speculate=0, **SAMPLING))
    cut = model.generate(PROMPT, max_tokens=count, speculate=3, **SAMPLING)
    assert (list(cut), cut.reason) == (whole[:count], "length")
    assert cut.accepted == cut.drafted < count
    stopped = model.generate(PROMPT, stop=[whole[count]], speculate=3, **SAMPLING)
    assert (list(stopped), stopped.reason) == (whole[: whole.index(whole[count])], "stop")


@pytest.mark.take_turns(among=2)
@pytest.mark.parametrize("name", ["qwen35fused", "gemma4moe"])
def test_each_count_of_accepted_drafts_leaves_the_bits_of_plain_steps(
    device, newer, monkeypatch, name
):
    """Some drafts are spoilt. Each round must give the very logits of plain steps, and the model as
    its own draft must still be right after it."""
    path, counts = newer / f"{name}.gguf", [0, 1, 2, 3, 0]
    model = cuqmv.models.load(path, device=device, draft=path)
    decoder, launch, options = model._engine.decoder, Writer._launch, {"stop": (), **SAMPLING}
    monkeypatch.setattr(type(decoder.room.queue), "depth", 1)
    plain = [
        (t, to_numpy(decoder.logits[0]).tobytes())
        for t in model.generate(PROMPT, max_tokens=15, speculate=0, **options)
    ]

    def with_spoilt_drafts(writer, step):
        if step.checks:
            at, count = len(writer._text.sequence.ids) - len(PROMPT), next(planted)
            decoder.room.queue.mark()()
            assert to_numpy(decoder.sampler.drafts).tolist() == [t for t, _ in plain[at : at + 3]]
            drafts = [plain[at + i][0] ^ (i >= count) for i in range(3)]
            decoder.room.queue.write(decoder.sampler.drafts, np.int32(drafts))
        launch(writer, step)
        if step.checks:
            decoder.room.queue.mark()()
            rows = [row.tobytes() for row in to_numpy(decoder.logits[: count + 1])]
            assert rows == [logits for _, logits in plain[at : at + count + 1]]

    planted = iter(counts)
    monkeypatch.setattr(Writer, "_launch", with_spoilt_drafts)
    tokens = model.generate(PROMPT, max_tokens=12, speculate=3, **options)
    assert list(tokens) == [token for token, _ in plain[:12]]
    assert (tokens.accepted, tokens.drafted) == (sum(counts), 3 * len(counts))


def test_a_head_in_a_file_of_its_own(newer, tmp_path):
    whole = cuqmv.load(newer / "qwen35.gguf", device="cpu")
    for file, is_head in ("model.gguf", False), ("mtp-model.gguf", True):
        own = {
            name: tensor for name, tensor in whole.items() if name.startswith("blk.2.") == is_head
        }
        cuqmv.save(tmp_path / file, own, metadata=whole.metadata)
    with pytest.raises(cuqmv.CheckpointError, match="only an MTP head"):
        cuqmv.models.load(tmp_path / "mtp-model.gguf", device="cpu")
    models = [
        cuqmv.models.load(newer / "qwen35.gguf", device="cpu"),
        cuqmv.models.load(tmp_path / "model.gguf", device="cpu", draft=tmp_path / "mtp-model.gguf"),
    ]
    counts = [both(model, 3, temperature=8, max_tokens=20).accepted for model in models]
    assert 0 < counts[0] == counts[1] < 14


def test_the_logits_of_an_mtp_head(library, newer):
    """A prompt, and then rounds that accept one to four tokens."""
    known = np.load(newer / "qwen35.npz")
    ids, model = known["ids"].tolist(), cuqmv.models.load(newer / "qwen35.gguf", device=library)
    engine, found = model._engine, {}
    decoder, head = engine.decoder, engine.decoder.drafter
    with engine.active():
        sequence = engine.sequences.take(ids[:40], None)
        rows = engine._read(sequence)
        decoder.room.queue.copy(decoder.hidden[0], decoder.hidden[rows - 1])
        for start, count in (39, 1), (40, 4), (44, 2), (46, 3), (49, 1):
            if start > 39:
                engine._run(Scoring(4), sequence, start, ids[start : start + 4])
            head.memory.input.write([Seat(sequence.slot, start, ids[start + 1 :][:count])], 4)
            head._predict(p := Pass(head.memory, 4), decoder.hidden[:4], head._logits)
            engine.runner.run(p.operations)
            found[start + count - 1] = to_numpy(head._logits)[0].copy()
    worst = min(snr_db(logits, known["mtp_logits"][row]) for row, logits in found.items())
    assert worst > (55 if model.device == "cpu" else 27)


def test_an_mtp_head_drafts_by_default(device, newer):
    model = cuqmv.models.load(newer / "qwen35.gguf", device=device)
    assert both(model, None, max_tokens=5).drafted > 0


def test_a_head_drafts_among_the_common_tokens_while_the_text_keeps_to_them(
    library, newer, monkeypatch
):
    monkeypatch.setattr(mtp, "COMMON_TOKENS", 256)
    model, launch, limits = (
        cuqmv.models.load(newer / "qwen35.gguf", device=library),
        Writer._launch,
        [],
    )
    monkeypatch.setattr(
        Writer,
        "_launch",
        lambda w, step: (step.drafts and limits.append(step.among), launch(w, step)),
    )
    tokens = both(model, 3, temperature=1e6)
    assert (limits[0], limits[-1]) == (256, None)
    assert 20 < tokens.accepted < tokens.drafted
    monkeypatch.setattr(model._engine.decoder.sampler, "_suppressed", range(256, 528))
    limits.clear()
    tokens = both(model, 3, temperature=1e6)
    assert (set(limits), tokens.accepted) == ({256}, tokens.drafted)


def test_a_cut_head_gives_the_same_results_and_holds_no_row_twice(
    device, newer, tmp_path, monkeypatch
):
    tied = cuqmv.load(newer / "qwen35.gguf", device="cpu")
    untied = {**tied, "output.weight": tied["token_embd.weight"]}
    cuqmv.save(path := tmp_path / "untied.gguf", untied, metadata=tied.metadata)
    whole = cuqmv.models.load(path, device=device)
    monkeypatch.setattr(mtp, "COMMON_TOKENS", 250)
    cut = cuqmv.models.load(path, device=device)
    assert snr_db(cut.forward(PROMPT[:3]), to_numpy(whole.forward(PROMPT[:3]))) > 100
    decoder = cut._engine.decoder
    assert decoder.drafter._layer._common_head.parts[0] is decoder._network.head.parts[0]

    monkeypatch.setattr(Writer, "_among", lambda *_: None)
    counts = [both(model, 3, temperature=8, max_tokens=12).accepted for model in (whole, cut)]
    assert counts[0] == counts[1] > 0


def test_drafts_get_the_noise_of_the_model(library, newer):
    """At such a temperature the noise alone decides."""
    model = cuqmv.models.load(newer / "qwen35.gguf", device=library)
    tokens = both(model, 3, temperature=1e6)
    assert tokens.accepted == tokens.drafted > 0


@pytest.mark.parametrize("kind", ["model", "head"])
def test_drafting_rests_while_it_does_not_pay(library, request, folder, monkeypatch, kind):
    """A model as its own draft is always right, also after it has caught up, and never pays."""
    monkeypatch.setattr(payoff, "_TRIALS_SHARE", 0.5)
    monkeypatch.setattr(payoff, "_FIRST_CREDIT", 0)
    path = folder if kind == "model" else request.getfixturevalue("newer") / "qwen35.gguf"
    model = cuqmv.models.load(path, device=library, draft=folder if kind == "model" else None)
    tokens = both(model, None, max_tokens=100)
    assert 12 < tokens.drafted < (150 if kind == "head" else 50)
    assert kind == "head" or tokens.accepted == tokens.drafted


def test_what_pays():
    paying, idle = payoff.Payoff(1.5, 3), payoff.Payoff(1.5, 3)
    spent = 0
    for step in range(5000):
        paying.count([1, 1, 4][step % 3], was_round=True)
        assert paying.pays
        spent += 1.5 if idle.pays else 1
        idle.count(1, was_round=idle.pays)
    assert 5000 < spent < 5000 * 1.02


def test_a_long_prompt_is_drafted_from_its_kept_chunks(library, folder):
    model = cuqmv.models.load(folder, device=library, draft=folder)
    prompt = np.random.default_rng(0).integers(0, 256, CHUNK_TOKENS + 50).tolist()
    for text in prompt, prompt + IDS:
        tokens = both(model, 2, text, max_tokens=9)
        assert tokens.accepted == tokens.drafted > 0


def resized(rows):
    def edit(tensors):
        for name in "model.embed_tokens.weight", "lm_head.weight":
            tensors[name] = np.resize(tensors[name], (rows, 128))

    return edit


@pytest.mark.parametrize("rows", [260, 320])
def test_a_draft_may_differ_in_padding(library, folder, tmp_path, rows):
    write_model(tmp_path, resized(rows), vocab_size=rows)
    model = cuqmv.models.load(folder, device=library, draft=tmp_path)
    assert both(model, 3, [*PROMPT, 299], **SAMPLING).accepted > 0


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    own, other = write_model(tmp_path / "own"), write_model(tmp_path / "other", resized(600))
    with pytest.raises(
        cuqmv.CheckpointError, match=r"other.*has 600 tokens, and the model has 300"
    ):
        cuqmv.models.load(own, device="cpu", draft=other)
    cuqmv.models.load(write_tokenizer(own), device="cpu", draft=write_tokenizer(other))
    (path := other / "tokenizer.json").write_text(path.read_text().replace("</s>", "<end>"))
    with pytest.raises(cuqmv.CheckpointError, match=r"other.*token 257 is '<end>'.* is '</s>'"):
        cuqmv.models.load(own, device="cpu", draft=other)
    with pytest.raises(TypeError, match="draft is 3"):
        cuqmv.models.load(own, draft=3)
