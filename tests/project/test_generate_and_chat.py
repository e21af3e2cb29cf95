"""`cuqmv generate` and `cuqmv chat`, on a tiny model."""

import io
import json
import os
import re
import select
import signal
import subprocess
import sys

import pytest

import cuqmv
from cuqmv._cli import main
from cuqmv._cli.thinking import as_message, divide
from tests.conftest import ROOT
from tests.support.models import write_model, write_tokenizer

THINKING = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<reply>"
    "{% if enable_thinking is not false %}<think>\n{% endif %}"
)


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(write_model(tmp_path / "model", max_position_embeddings=512))


@pytest.fixture
def run(folder, capsys, monkeypatch):
    """Gives the exit status, stdout and stderr."""

    def run(command, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        return main([command, str(folder), "--device=cpu", *arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def script(monkeypatch):
    """The model writes the texts of `replies` in turn. `calls` has its prompts and options."""

    class Tokens:
        reason, drafted = None, 0

        def __init__(self, model, ids, **options):
            self.model, self.ids, self.options, self.left = model, ids, options, None

        def __next__(self):
            if self.left is None:
                calls.append((self.model.tokenizer.decode(self.ids), self.options))
                self.left = self.model.tokenizer.encode(replies.pop(0), bos=False)
            if not self.left:
                self.reason = "stop"
                raise StopIteration
            if self.model.tokenizer.decode(self.left[:1]) == "^":
                signal.raise_signal(signal.SIGINT)
            return self.left.pop(0)

        def close(self):
            pass

    replies, calls = [], []
    monkeypatch.setattr(cuqmv.models.Model, "generate", lambda *a, **options: Tokens(*a, **options))
    return replies, calls


def test_generate(library, run):
    options = ["--device", library.name, "--max-tokens", "200", "--temperature", "5"]
    status, text, report = run("generate", *options, "[red]a\x1b[2J\n\u200d")
    assert (status, text.startswith("[red]a\\x1b[2J\n\u200d"), len(text) > 100) == (0, True, True)
    assert not re.search(r"[\0-\10\13-\37]", text)
    assert re.search(rf"(?s)^Loading.*\n200 tokens on {library.name}, [\d.]+ tokens/s", report)
    assert report.endswith("cut off at --max-tokens\n")
    assert ("Compiling" in report) == (library.name != "cpu")


def test_a_draft_changes_only_the_status_line(run, folder):
    _, plain, report = run("generate", "abc", "--max-tokens=9")
    _, text, drafted = run(
        "generate", "abc", "--max-tokens=9", f"--draft={folder}", "--speculate=3"
    )
    assert (text, "round" in report) == (plain, False)
    assert "3.00 tokens a round (6 of 6 drafts accepted)" in drafted


def test_a_full_context_keeps_the_text_so_far(run):
    status, text, report = run("generate", "abc", "--context=9")
    assert (status, text.startswith("abc"), "\n6 tokens" in report) == (1, True, True)
    assert report.splitlines()[-1].startswith("cuqmv: the context is full")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_a_file_or_a_pipe(run, script, tmp_path, encoding):
    replies, calls = script
    replies += ["one. two", "b"]
    (file := tmp_path / "prompt").write_bytes(data := "é.\r\nb\r\n".encode(encoding))
    status, text, report = run("generate", "--file", str(file), "--stop", ".", "--stop", "e. t")
    assert (status, text, report.endswith("at a stop string\n")) == (0, "é.\nbon\n", True)
    assert run("generate", "--chat", "--system=S", stdin=data)[:2] == (0, "b\n")
    assert [prompt for prompt, _ in calls] == ["<s>é.\nb", "<system>S</s><user>é.\nb</s><reply>"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate a --top-k 5", "--top-k has no effect at a temperature of 0"),
        ("chat --seed 5", "--seed has no effect at a temperature of 0"),
        ("generate a --no-think", "--no-think has no effect without --chat"),
        ("chat --think", "--think has no effect on this model"),
        ("generate a --chat --effort low", "--effort has no effect on this model"),
        ("generate a --sequences 2", "--sequences has no effect without --prompts"),
        ("generate --prompts - --speculate 1", "--speculate has no effect with --prompts"),
        ("chat --draft d --speculate 0", "--draft has no effect with --speculate 0"),
        ("generate a --file b", "only one of"),
        ("generate --prompts -", "line 2 of standard input is not UTF-8"),
        ("generate abcde --context 4", "the prompt has 6 tokens, but the context holds 4"),
        ("chat --max-tokens -1", "max_tokens is -1"),
        ("chat --temperature 1 --min-p 2", "min_p is 2"),
    ],
)
def test_bad_flags(run, arguments, message):
    status, text, report = run(*arguments.split(), stdin=b"a\n\xe9\n")
    assert (status, text, message in report.splitlines()[-1]) == (1, "", True)


def test_a_format_for_a_quantized_model_is_an_error(folder, tmp_path, capsys):
    assert (
        main(["quantize", str(folder), str(tmp_path / "q"), "--format=q8_0", "--device=cpu"]) == 0
    )
    assert main(["generate", str(tmp_path / "q"), "a", "--format=q4_0", "--device=cpu"]) == 1
    assert "--format has no effect" in capsys.readouterr().err


def test_chat_samples_as_the_files_say(run, script, folder):
    replies, calls = script
    replies += "aaaa"
    own = {"temperature": 0.6, "top_k": 20, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True} | own))
    report = run("chat", stdin=b"a")[2]
    run("chat", stdin=b"a")
    run("chat", "--top-k=0", "--min-p=0.1", "--seed=7", stdin=b"a")
    run("chat", "--temperature=0", stdin=b"a")
    first, second, changed, greedy = (
        {key: value for key, value in options.items() if key not in ("max_tokens", "speculate")}
        for _, options in calls
    )
    assert f"temperature 0.6, top-k 20, top-p 0.9, seed {first['seed']}," in report
    assert first.pop("seed") != second.pop("seed")
    assert (first, greedy) == (own, {"temperature": 0})
    assert changed == {"temperature": 0.6, "top_p": 0.9, "min_p": 0.1, "seed": 7}


def test_a_conversation(run, script, folder):
    write_tokenizer(folder, THINKING)
    replies, calls = script
    replies += ["Hm.\n</think>\n\nOne", "Tw^o", "Three", "Four"]
    lines = b"\xef\xbb\xbfa\r\n\n/think off\nb\n/usr/bin\n/clear\nd\n/exit\ne\n"
    status, text, report = run("chat", "--system=S", stdin=lines)
    assert (status, text) == (0, "[Thinking]\nHm.\n\n[Answer]\nOne\nTw^\nThree\nFour\n")
    assert [prompt for prompt, _ in calls[2:]] == [
        "<system>S<user>a<assistant>One<user>b<assistant>Tw^<user>/usr/bin<reply>",
        "<system>S<user>d<reply>",
    ]
    assert re.findall(".*s; (.+)", report)[:2] == ["the model ended its text", "interrupted"]


def test_a_full_context_drops_the_oldest_turns(run, script):
    replies, calls = script
    replies += "r" * 9
    lines = "\n".join([*"0123", "x" * 200, *"45678"]).encode()
    status, _, report = run("chat", "--context=160", "--system=S", stdin=lines)
    assert (status, "the message needs 2" in report, "oldest turns are" in report) == (
        1,
        True,
        True,
    )
    kept = ["".join(re.findall(r"\d", prompt)) for prompt, _ in calls]
    assert kept == ["0", "01", "012", "0123", "01234", "2345", "23456", "4567", "45678"]
    assert all(prompt.startswith("<system>S") for prompt, _ in calls)


HARMONY = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>So"


@pytest.mark.parametrize(
    ("prompt", "reply", "thinking", "answer"),
    [
        ("", "\n<think>\nHm <b>\n</think>\n\nSo </think>", "Hm <b>", "So </think>"),
        ("<think>\n", "Hm</think>So", "Hm", "So"),
        ("<think>\n", "Hm </thi", "Hm </thi", ""),
        ("<think>\n\n</think>\n\n", "  So <think>", None, "  So <think>"),
        ("", "<think>\n\n</think>\n\nSo", None, "So"),
        ("", "<thi", None, "<thi"),
        ("", "<|channel>thought\nHm\n<channel|>So", "Hm", "So"),
        ("<|channel>thought\n<channel|>", "So", None, "So"),
        ("<|start|>assistant", HARMONY, "Hm", "So"),
        ("<|start|>assistant", HARMONY[:-15], "Hm", ""),
        ("<|start|>assistant", "<|channel|>final So", None, "final So"),
    ],
)
def test_thinking_is_told_from_the_answer(prompt, reply, thinking, answer):
    for pieces in [reply], list(reply):
        message = as_message([*divide(pieces, prompt)])
        assert (message.get("reasoning_content"), message["content"]) == (thinking, answer)


def test_a_file_of_prompts(run, folder):
    talk = [{"role": "user", "content": "hi"}]
    lines = [{"id": "x", "prompt": "one\ntwo", "seed": 5}, "x" * 99, {"messages": talk}, 7, "abc"]
    model = cuqmv.models.load(folder, device="cpu", context=64, sequences=2)
    tokenizer, options = model.tokenizer, {"max_tokens": 30, "temperature": 1}
    ids = {0: tokenizer.encode("one\ntwo"), 2: tokenizer.chat(talk), 4: tokenizer.encode("abc")}
    wanted = {
        index: "".join(tokenizer.stream(model.generate(own, seed=5 * (index == 0), **options)))
        for index, own in ids.items()
    }
    stop = re.search("[!-~]", wanted[0][3:])[0]
    flags = ["--prompts=-", "--sequences=2", "--context=64", "--max-tokens=30", "--temperature=1"]
    data = "\n".join(map(json.dumps, lines)).encode() + b"\n\n{broken"
    status, text, report = run("generate", *flags, f"--stop={stop}", stdin=data)
    found = {each["index"]: each for each in map(json.loads, text.splitlines())}
    assert {i: found[i]["text"] for i in ids} == {i: wanted[i].split(stop)[0] for i in ids}
    assert (found[0]["id"], found[0]["reason"], found[0]["tokens"] < 30) == ("x", "stop", True)
    written, kept = int(re.search(r"3 texts, (\d+)", report)[1]), [found[i]["tokens"] for i in ids]
    assert written <= sum(-(-count // 8) * 8 for count in kept)  # A stop string saves work too.
    assert [index for index in found if "error" in found[index]] == [1, 3, 5]
    assert (status, "prompt 1: the prompt has 100 tokens" in report) == (1, True)

    status, text, _ = run("generate", "--prompts=-", "--max-tokens=0", stdin=b"a\r\n\n{b\n")
    assert (status, [json.loads(line)["prompt"] for line in text.splitlines()]) == (0, ["a", "{b"])


def test_a_pasted_text_is_one_turn(folder):
    ours, theirs = pytest.importorskip("pty").openpty()
    write_tokenizer(
        folder, "{{ raise_exception(messages[0].content) if 'b' in messages[0].content }}a"
    )
    command = [sys.executable, "-m", "cuqmv", "chat", folder, "--device=cpu"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1)

    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as process:
        os.close(theirs)
        try:
            for keys, shown in (
                (b"lost\x03", b"Ctrl-D leaves"),
                (b"\x1b[200~a\rb\x1b[201~\x1b\rcx\x7f\r", rb"'a\nb\nc'"),
                (b"\x04", b""),
            ):
                wait_for(b"\x1b[?2004h")  # The prompt asks the terminal to mark pasted text.
                os.write(ours, keys)
                wait_for(shown)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
