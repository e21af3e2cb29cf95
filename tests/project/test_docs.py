"""Every Python example of the README and the docs runs, and their figures are the stored ones."""

import json
import re
from pathlib import Path

import pytest

from benchmarks import pages
from tests.conftest import ROOT
from tests.support import gaussian
from tests.support.frameworks import to_jax, torch_on
from tests.support.gguf_files import gguf, q8_0
from tests.support.models import write_model, write_tokenizer

EXAMPLES = {
    f"{page.name} {number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
assert len(EXAMPLES) >= 4


def write_for_transformers(folder, with_adapter):
    from tests.frameworks.models import make  # It skips without transformers.

    (model := make("llama", hidden_size=256, vocab_size=258)).save_pretrained(folder / "my-model")
    (write_tokenizer(folder / "my-model") / "tokenizer_config.json").write_text("{}")
    if with_adapter:
        peft = pytest.importorskip("peft")
        peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(folder / "my-adapter")


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(library, example, tmp_path, monkeypatch):
    code = EXAMPLES[example]
    if "import cupy" in code and library.name == "cpu":
        pytest.skip("it is for a GPU")
    if "import torch" in code:
        torch_on(library)
    if "import jax" in code:
        to_jax(gaussian(1), library)
    monkeypatch.chdir(tmp_path)
    Path("model.gguf").write_bytes(gguf([q8_0("blk.0.ffn_down.weight", 32, 256)[0]]))
    if "cuqmv.models" in code:
        write_tokenizer(write_model(tmp_path / "my-model", max_position_embeddings=512))
    if "transformers" in code:
        write_for_transformers(tmp_path, with_adapter="import peft" in code)
    exec(compile(code, example, "exec"), {})


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_figures_are_the_measured_ones(page):
    report = json.loads((ROOT / "benchmarks" / "data" / "figures.json").read_text())
    assert "<!-- figures:" in page.read_text()
    assert pages.rewritten(page.read_text(), report) == page.read_text()
