"""Hugging Face names, against a hub on this machine."""

import json
import threading
from pathlib import Path

import pytest

import cuqmv
from cuqmv._checkpoints.hub import locate
from cuqmv._checkpoints.hub_names import Name, choose, parse
from cuqmv._cli import main
from tests.support.gguf_files import gguf, q8_0, typed, write_split
from tests.support.hub import GATED, TOKEN, Hub
from tests.support.models import write_model, write_tokenizer


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("o/n-0.5B", ("o/n-0.5B",)),
        (" hf.co/o/n:Q4_K_M\n", ("o/n", None, None, "Q4_K_M")),
        ("o/n@v1.0:UD-Q4_K_XL", ("o/n", "v1.0", None, "UD-Q4_K_XL")),
        ("o/n:q8_0@refs/pr/3", ("o/n", "refs/pr/3", None, "q8_0")),
        ("o/n/Q8/a.GGUF", ("o/n", None, "Q8/a.GGUF")),
        ("hf://o/n@v1/a.gguf", ("o/n", "v1", "a.gguf")),
        ("https://huggingface.co/o/n.git", ("o/n",)),
        ("https://www.HuggingFace.co/o/n/?local-app=ollama#use", ("o/n",)),
        ("https://huggingface.co/o/n?show_file_info=Q8%2Fa.gguf", ("o/n", None, "Q8/a.gguf")),
        ("huggingface.co/o/n/tree/refs%2Fpr%2F3/Q8", ("o/n", "refs/pr/3", "Q8")),
        ("https://hf.co/o/n/resolve/main/a%2Bb.gguf?download=true", ("o/n", "main", "a+b.gguf")),
        ("o/n/blob/refs/pr/3/a.gguf", ("o/n", "refs/pr/3", "a.gguf")),
        *((path, None) for path in ("n", "./o/n", "/o/n", "~/o/n", "o/n.gguf", "o/n/m", "C:/o/n")),
    ],
)
def test_the_forms_of_a_name(text, wanted):
    assert parse(text) == (wanted and Name(*wanted))


@pytest.mark.parametrize("text", ["https://hf.co.example/o/n", "hf.co/datasets/o/n", "hf.co/o"])
def test_addresses_of_other_things(text):
    with pytest.raises(cuqmv.CheckpointError, match=r"not on Hugging Face|names no model"):
        parse(text)


SPLIT = [f"BF16/m-BF16-0000{i}-of-00002.gguf" for i in (1, 2)]
GGUFS = [f"m-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q6_K", "Q6_K_L", "f16")]
GGUFS += ["mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf", "imatrix_unsloth.gguf", "config.json", *SPLIT]
FOLDER = ["config.json", "model.safetensors", "consolidated.safetensors", "old/model.safetensors"]


@pytest.mark.parametrize(
    ("name", "files", "wanted"),
    [
        ("", GGUFS, ["m-Q4_K_M.gguf"]),
        ("", ["m-f16.gguf", "m-q8_0.gguf"], ["m-q8_0.gguf"]),
        (":latest", GGUFS, ["m-Q4_K_M.gguf"]),
        (":ud-q4_k_m", GGUFS, ["m-UD-Q4_K_M.gguf"]),
        (":Q4_K_XL", GGUFS, ["m-UD-Q4_K_XL.gguf"]),
        (":Q6_K", GGUFS, ["m-Q6_K.gguf"]),
        (":F16", GGUFS, ["m-f16.gguf"]),
        (":mtp-m-Q4_K_M.gguf", GGUFS, ["mtp-m-Q4_K_M.gguf"]),
        (":BF16", GGUFS, SPLIT),
        (f"/{SPLIT[1]}", GGUFS, SPLIT),
        ("/tree/main/BF16", GGUFS, SPLIT),
        ("", ["m.MXFP4.gguf", "m.mmproj-Q8_0.gguf", "mtp-m.gguf"], ["m.MXFP4.gguf"]),
        ("", [*FOLDER, "m-Q4_K_M.gguf"], ["model.safetensors"]),
        ("/blob/main/README.md", [*FOLDER, "README.md"], ["model.safetensors"]),
        ("/tree/main/old", FOLDER, ["old/model.safetensors"]),
        ("/blob/main/b.safetensors", [*FOLDER, "b.safetensors"], ["b.safetensors"]),
        (":Q4_K", GGUFS, "no GGUF with the tag 'Q4_K'; its GGUFs are .*'m-f16.gguf'$"),
        (":Q4_K_M", FOLDER, "no GGUF with the tag"),
        ("/other.gguf", GGUFS, "has no 'other.gguf'; its GGUFs"),
        ("", ["1b-Q4_K_M.gguf", "3b-Q4_K_M.gguf"], "several models"),
        ("", ["m-Q5_0.gguf", "m-Q4_0.gguf"], "several models"),
        ("", ["config.json", "pytorch_model.bin"], "no model in safetensors or GGUF"),
    ],
)
def test_the_files_that_a_name_means(name, files, wanted):
    if isinstance(wanted, list):
        assert choose(parse(f"o/n{name}"), files).weights == wanted
    else:
        with pytest.raises(cuqmv.CheckpointError, match=wanted):
            choose(parse(f"o/n{name}"), files)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        changes = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        changes |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        for key, value in (changes | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def gguf_of(architecture):
    return gguf([q8_0("a")[0]], typed({"general.architecture": architecture}))


def folder_of(model_type):
    config = json.dumps({"model_type": model_type}).encode()
    return {"config.json": config, "tokenizer.json": b"{}", "model.safetensors": b"weights"}


def test_a_split_gguf_comes_once_and_then_needs_no_hub(hub, tmp_path, monkeypatch):
    parts = write_split(tmp_path, [[q8_0("a")[0]], [q8_0("b")[0]]], "m[1]-Q8_0")
    files = {f"Q8_0/{part.name}": part.read_bytes() for part in parts}
    hub.add("o/n", files | {"m-Q4_K_M.gguf": b"other"})
    path = locate("hf.co/o/n:q8_0")
    assert list(cuqmv.load(path, device="cpu")) == ["a", "b"]
    assert locate("o/n:Q8_0") == path
    assert hub.sent == list(files)
    requests = hub.requests
    assert (locate("o/n:Q8_0", local_files_only=True), hub.requests) == (path, requests)
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("time.sleep", (waits := []).append)
    assert (locate("o/n:Q8_0"), waits) == (path, [])
    with pytest.raises(cuqmv.CheckpointError, match="cannot be downloaded"):
        locate("o/n:Q4_K_M")


def test_revisions_and_the_options_of_transformers(hub, tmp_path):
    hub.add("o/n", folder_of("old") | {"a.gguf": b"old"}, "refs/pr/1")
    hub.add("o/n", folder_of("new"))
    assert "new" in (locate("o/n") / "config.json").read_text()
    assert "old" in (locate("o/n@refs/pr/1") / "config.json").read_text()
    path = locate("o/n", revision="refs/pr/1", gguf_file="a.gguf", cache_dir=tmp_path / "mine")
    assert (path.read_bytes(), tmp_path / "mine" in path.parents) == (b"old", True)
    assert locate(path.parent, gguf_file="a.gguf") == path
    with pytest.raises(ValueError, match="revision is 'a', but 'o/n@b' names 'b'"):
        locate("o/n@b", revision="a")
    for name, problem in ("o/n@v9", "Revision Not Found"), ("o/other", "Repository Not Found"):
        with pytest.raises(cuqmv.CheckpointError, match=f"{name!r} is no path here.*{problem}"):
            locate(name)


def test_a_local_path_comes_first(hub):
    Path("o/n").mkdir(parents=True)
    assert [locate(path) for path in ("o/n", "o/n/typo.gguf")] == ["o/n", "o/n/typo.gguf"]
    assert hub.requests == 0


@pytest.mark.parametrize("files", [folder_of("bert"), {"m.gguf": gguf_of("bert")}])
def test_an_architecture_is_refused_before_its_weights_come(hub, files):
    def check(settings):
        settings.choice("model_type" if "model_type" in settings else "general.architecture", ["a"])

    hub.add("o/n", files)
    with pytest.raises(cuqmv.CheckpointError, match="'bert', which is not supported"):
        locate("o/n", check=check)
    assert set(hub.sent) <= {"config.json"}


@pytest.mark.parametrize("files", [folder_of("llama"), {"m.gguf": gguf_of("llama")}])
def test_a_gated_model(hub, files):
    hub.add("o/n", files)
    hub.gated.add("o/n")
    with pytest.raises(cuqmv.CheckpointError) as refusal:
        locate("o/n", check=id)
    assert GATED in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert locate("o/n", token=TOKEN, check=id).exists()


def test_every_command_takes_a_name(hub, tmp_path, capsys):
    folder = write_tokenizer(write_model(tmp_path / "model"))
    hub.add("o/n", {path.name: path.read_bytes() for path in folder.iterdir()})
    hub.add("o/g", {"m-Q8_0.gguf": gguf_of("bert")})
    assert main(["chat", "o/g:Q8_0"]) == 1
    assert ("'bert', which is not supported" in capsys.readouterr().err, hub.sent) == (True, [])
    for arguments in (
        "generate o/n a --max-tokens=2 --device=cpu --draft=hf.co/o/n",
        "inspect https://huggingface.co/o/g",
        "demo o/g:q8_0",
        *["quantize o/n@main out --format=q8_0 --device=cpu"] * 2,
    ):
        assert main(arguments.split()) == 0
    assert Path("out/tokenizer.json").exists()


def test_from_pretrained_downloads_only_what_transformers_can_run(hub, tmp_path):
    from_pretrained = pytest.importorskip("cuqmv.transformers").from_pretrained
    files = {path.name: path.read_bytes() for path in write_model(tmp_path / "m").iterdir()}
    hub.add("o/n", folder_of("unheard_of") | {"a.gguf": gguf_of("unheard_of")})
    hub.add("o/n", files, "v1")
    for options in {}, {"gguf_file": "a.gguf"}:
        with pytest.raises(cuqmv.CheckpointError, match="unheard_of"):
            from_pretrained("o/n", **options)
    assert hub.sent == ["config.json"]
    options = {"format": "q8_0", "device": "cpu", "fuse": False}
    model = from_pretrained("o/n", revision="v1", cache_dir=tmp_path / "own", **options)
    assert Path(model.name_or_path).is_relative_to(tmp_path / "own")
