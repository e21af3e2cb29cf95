"""`cuqmv check`."""

import math
import os
import re
import subprocess
import sys
import time
from functools import partial

import pytest

import cuqmv
from cuqmv._cli.check import check_accuracy
from cuqmv._cli.check_cases import Case, judge, list_cases
from cuqmv._cli.check_products import Target, product
from cuqmv._cli.workers import Failure, run_jobs
from tests.conftest import EMULATOR, GPUS, ROOT
from tests.emulator import Emulator
from tests.ops.test_teeth import FAULTS
from tests.support import BFLOAT16, gaussian

CASES = list_cases()
NUMPY = Target("cpu", "numpy")


@pytest.mark.parametrize("kind", dict.fromkeys(case.kind for case in CASES))
def test_numpy_passes(kind):
    for case in [case for case in CASES if case.kind == kind][:2]:
        assert case.run(NUMPY) >= case.least_db


def test_every_format_is_in_each_kernel():
    for kind in "matvec", "GEMM", "take":
        formats = [case.name.partition(",")[0] for case in CASES if case.kind == kind]
        assert formats == list(cuqmv.FORMATS)


def test_a_fault_in_a_kernel_fails():
    case = Case("matvec", "", partial(product, format="q4_0", dtype=BFLOAT16, tokens=8, n=64), 50)
    assert case.run(Target(Emulator(), "numpy")) > 50
    faulty = Emulator(lambda text: text.replace(*FAULTS["5% too large"]))
    with pytest.raises(AssertionError, match=r"the SNR is 2\d\.\d+ dB"):
        case.run(Target(faulty, "numpy"))


@pytest.mark.parametrize(
    ("old", "new"),
    [("position << 32 | id", "position << 31 | id"), ("u32(p * 0x1p31f)", "u32(p * 0x1.2p31f)")],
    ids=["noise", "top-p"],
)
def test_a_fault_in_sampling_fails(old, new):
    case = next(case for case in CASES if case.kind == "sampling")
    assert case.run(Target(EMULATOR, "numpy")) == math.inf
    with pytest.raises(AssertionError, match="the SNR is"):
        case.run(Target(Emulator(lambda text: text.replace(old, new)), "numpy"))


def test_one_wrong_element_fails():
    expected = gaussian((500, 4200))
    actual = expected.copy()
    actual[7, 9] += 1
    cuqmv.testing.assert_snr(actual, expected, 60)
    with pytest.raises(AssertionError, match="row 7 has 36"):
        judge(actual, expected, 50)


def test_the_report_gives_a_failure_and_goes_on(capsys):
    good = next(case for case in CASES if case.kind == "strides")
    cases = [good._replace(name="too strict", least_db=90), good, CASES[-1]]
    assert check_accuracy(cases, NUMPY, workers=1) == 1
    assert re.fullmatch(
        r"strides, too strict: FAILED: AssertionError: the SNR is 55\.\d+ dB.*\n\n.*\n"
        r"strides +1 of 2 +55\.\d dB\ntake +1 of 1 +exact\n",
        capsys.readouterr().out,
    )


def test_a_worker_is_replaced_only_after_a_failure():
    jobs = [os.getpid, os.getpid, partial(int, "x"), os.getpid, partial(os._exit, 3), os.getpid]
    first, same, error, second, crash, third = dict(run_jobs(jobs, 1, 100)).values()
    assert first == same
    assert len({first, second, third}) == 3
    assert error.reason.startswith("ValueError: invalid literal")
    assert crash == Failure("its process ended with status 3")


def test_jobs_that_hang_are_ended():
    results = dict(run_jobs([partial(time.sleep, 1000)] * 3, 2, 0.1))
    assert results == dict.fromkeys(range(3), Failure("no answer within 0.1 s"))


def test_without_a_gpu_it_says_what_is_missing(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "cuqmv", "check"]
    result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=100)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert re.search(r"^GPU +missing", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("gpu", GPUS[:1], indirect=True)
def test_the_whole_report(gpu):
    command = [sys.executable, "-m", "cuqmv", "check"]
    result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{len(CASES) + 3} of {len(CASES) + 3} checks passed" in result.stdout
    # Other tests may share the GPU, so the shares can be small. One above 100% would be L2's.
    shares = re.findall(r"(\d+)% of the memory's (\d+) GB/s", result.stdout)
    assert [(int(share) <= 100, int(peak)) for share, peak in shares] == 2 * [
        (True, round(gpu.facts.peak_bytes_per_ns))
    ]
