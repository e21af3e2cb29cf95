"""One card runs the code of the others."""

import os
import re
import subprocess
import sys

import pytest

from cuqmv._formats.format import GGML_FORMATS
from cuqmv._plan import matvec
from cuqmv._plan.work import Work
from cuqmv._runtime.facts import Override
from cuqmv._runtime.imitation import as_asked, imitate
from tests.conftest import GPUS, ROOT
from tests.emulator import Emulator
from tests.support import BFLOAT16, CARDS, check, gaussian, multiply, quantized

H100 = CARDS[90]


@pytest.fixture
def unset(monkeypatch):
    for name in "CUQMV_IMITATE", "CUQMV_PRE_HOPPER":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("card", sorted(CARDS.keys() - {90}))
def test_the_facts_are_that_cards_but_for_its_size(card, unset, monkeypatch):
    monkeypatch.setenv("CUQMV_IMITATE", f"sm_{card}")
    own = {"processors": H100.processors, "peak_bytes_per_ns": H100.peak_bytes_per_ns}
    assert as_asked(H100) == CARDS[card]._replace(**own)


def test_pre_hopper_keeps_the_shared_memory(unset, monkeypatch):
    assert as_asked(H100) == H100
    monkeypatch.setenv("CUQMV_PRE_HOPPER", "1")
    assert as_asked(H100) == H100._replace(capability=80, clusters=(), wgmma=False)


def test_a_card_gets_nothing_that_it_lacks():
    assert imitate(CARDS[89], "sm_80").shared_bytes == 99 << 10
    with pytest.raises(ValueError, match="'sm_120', whose code needs sm_90 or later, but this"):
        imitate(CARDS[89], "sm_120")
    with pytest.raises(ValueError, match="CUQMV_IMITATE is 'ada'; it must be one of sm_80, "):
        imitate(H100, "ada")


@pytest.mark.parametrize(
    ("facts", "wait", "copy", "arrivals"),
    [
        (H100, "try_wait", "cluster", "all"),
        (imitate(H100, "sm_120"), "try_wait", "cta", "all"),
        (imitate(H100, "sm_86"), "nanosleep", None, "one"),
        (CARDS[86]._replace(override=Override(racecheck=True)), "nanosleep", None, "all"),
    ],
    ids=["sm_90", "sm_120", "sm_86", "racecheck"],
)
def test_the_branches_that_hopper_gets(facts, wait, copy, arrivals):
    pytest.importorskip("cuda.bindings", reason="NVRTC comes with the cuda12 and cuda13 extras")
    from tests.support.nvrtc import compile_kernel

    kernel = matvec.kernel([Work(GGML_FORMATS["q4_0"], BFLOAT16, 1, 0, 0)], facts)
    ptx = compile_kernel(kernel, 90, facts.macros).ptx
    assert set(re.findall(r"try_wait|nanosleep(?=\.u32 20;)", ptx)) == {wait}
    assert set(re.findall(r"cp\.async\.bulk\.shared::(\w+)", ptx)) == {copy} - {None}
    # One lane arrives after the warp has met, and else each lane with nothing before it.
    met = re.search(r"bar\.warp\.sync(?:.*\n){1,12}.*mbarrier\.arrive\.shared", ptx)
    assert ("one" if met else "all") == arrivals


def on_ampere(tokens, edit=lambda text: text, racecheck=False):
    """With a K so long that the pipelines go round."""
    emulator = Emulator(edit)
    emulator.facts = imitate(emulator.facts, "sm_86")._replace(
        processors=1, override=Override(racecheck=racecheck)
    )
    (w, dense), x = quantized(48, 12288, "q4_0", emulator), gaussian((tokens, 12288), BFLOAT16)
    check(multiply(x, w), x, dense)


@pytest.mark.parametrize(("tokens", "racecheck"), [(2, False), (2, True), (20, False)])
def test_amperes_release(tokens, racecheck):
    on_ampere(tokens, racecheck=racecheck)


def test_a_barrier_that_expects_every_lane_is_noticed():
    with pytest.raises(AssertionError, match="deadlock"):
        on_ampere(2, lambda text: text.replace("warps * kReleasingLanes", "warps * kLanes"))


PROGRAM = """
from cuqmv._runtime.lookup import find_gpu
from tests.support import BFLOAT16, check, gaussian, multiply, quantized
gpu = find_gpu()
w, dense = quantized(300, 8192, "q4_k", gpu)
for tokens in 2, 40:
    x = gaussian((tokens, 8192), BFLOAT16)
    check(multiply(x, w), x, dense)
products = [each for each in gpu._kernels.items() if "product<" in each[0][0].name]
print({(*macros, function.max_dynamic_shared_size_bytes) for (_, macros), function in products})
"""


@pytest.mark.parametrize("gpu", GPUS[:1], indirect=True)
@pytest.mark.parametrize("card", [86, 120])
def test_the_variable_reaches_the_kernels(gpu, card):
    if card > 90 and int(gpu.xp.cuda.Device().compute_capability) < 90:
        pytest.skip("this card has no TMA")
    environment = os.environ | {"CUQMV_IMITATE": f"sm_{card}", "CUQMV_PRE_HOPPER": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], env=environment, cwd=ROOT, text=True, timeout=200
    )
    assert output.strip() == str({(f"-DCUQMV_ARCH={card}0", 99 << 10)})
