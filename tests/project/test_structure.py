"""Imports and includes go one way, and the host's twins are those of the kernels."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from cuqmv._runtime import jit
from cuqmv._runtime.jit import Kernel
from cuqmv._runtime.structs import CONSTANTS, TWINS
from tests.conftest import ROOT
from tests.emulator import Emulator, twins

# From the top. Folders of one layer do not know each other.
PYTHON = "__main__ > _cli > __init__ > models transformers torch jax testing > _api"
PYTHON += " > _transformers > _models _torch > _checkpoints"
PYTHON += " > _ops _quantize > _weights > _backends > _plan _interop > _runtime _formats > _arrays"
CUDA = "matvec gemm experts utility attention delta sampling > product > pipeline > format > common"


def python_edges():
    package = ROOT / "cuqmv"
    paths = {
        ".".join(p.relative_to(package).with_suffix("").parts): p for p in package.rglob("*.py")
    }
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for full in (prefix + alias.name for alias in node.names):
                    if full.partition(".")[0] == "cuqmv":
                        own = full.partition(".")[2]
                        yield name, (own if own in paths else own.rpartition(".")[0]) or "__init__"


def cuda_edges():
    for path in jit.FOLDER.rglob("*.cuh"):
        for header in re.findall(r'#include "(.+)"', path.read_text()):
            yield path.relative_to(jit.FOLDER).as_posix(), header


def check_one_way(edges, layers):
    rank = {name: i for i, layer in enumerate(layers.split(">")) for name in layer.split()}
    sorter = graphlib.TopologicalSorter()
    for user, used in edges:
        above, below = (re.split("[./]", name)[0] for name in (user, used))
        assert above == below or rank[above] < rank[below], f"{user} uses {used}"
        sorter.add(user, used)
    sorter.prepare()


def test_imports_go_one_way():
    edges = set(python_edges())
    assert ("_api", "_torch.traced") in edges  # An import inside a function counts too.
    check_one_way(edges, PYTHON)


def test_includes_go_one_way():
    edges = set(cuda_edges())
    check_one_way(edges, CUDA)
    assert {used for _, used in edges} >= {"common/ptx.cuh", "product/entry.cuh"}
    assert not any(used.startswith("utility") for _, used in edges)


def test_a_wrong_import_is_noticed():
    with pytest.raises(AssertionError, match=r"_plan\.work uses _interop"):
        check_one_way([("_plan.work", "_interop.caller")], PYTHON)
    with pytest.raises(graphlib.CycleError):
        check_one_way([("_plan.a", "_plan.b"), ("_plan.b", "_plan.a")], PYTHON)


def test_the_planner_and_the_command_keep_their_distance():
    edges = set(python_edges())
    runtime = {used for user, used in edges if user.startswith("_plan") and "_runtime" in used}
    assert runtime == {"_runtime.facts", "_runtime.jit", "_runtime.structs"}
    assert {used.split(".")[0] for user, used in edges if "_cli" in user} == {"_cli", "__init__"}


def foreign_private_names(sources):
    """`sources` maps paths to code. Gives each use of a private name that only other folders
    define. A name that none defines is another library's."""
    defined, used = defaultdict(set), set()
    for path, source in sources.items():
        folder = path.split("/")[0]
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(folder)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(folder)
            elif isinstance(node, ast.Attribute):
                if getattr(node.value, "id", None) != "self":
                    used.add((path, folder, node.attr))
                elif isinstance(node.ctx, ast.Store):
                    defined[node.attr].add(folder)
            elif isinstance(node, ast.ImportFrom):
                used.update((path, folder, alias.name) for alias in node.names)
    for name in "_parameters", "_buffers", "_arrays":  # Two are torch's too, and one is a module.
        defined[name].clear()
    return sorted(
        f"{path} uses {name}"
        for path, folder, name in used
        if re.match("_[^_]", name) and defined[name] and folder not in defined[name]
    )


def test_no_private_name_crosses_a_folder():
    package = ROOT / "cuqmv"
    sources = {p.relative_to(package).as_posix(): p.read_text() for p in package.rglob("*.py")}
    assert foreign_private_names(sources) == []
    planted = sources | {"_cli/planted.py": "w._handle.stored"}
    assert foreign_private_names(planted) == ["_cli/planted.py uses _handle"]


def test_every_twin_is_checked_by_some_build():
    source = "".join(path.read_text() for path in jit.FOLDER.rglob("*.cuh"))
    assert [
        n for n in [*TWINS, *map(twins.subject, CONSTANTS)] if not twins.declares(source, n)
    ] == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "int rows, slice_rows, batch_tokens;",
            "int slice_rows, rows, batch_tokens;",
            "rows differs",
        ),
        ("int rows_per_token;", "float rows_per_token;", "rows_per_token differs"),
        (
            "int rows, slice_rows, batch_tokens;",
            "int rows, slice_rows, batch_tokens, more;",
            "6 names provided",
        ),
        ("kMaxAxes = 31", "kMaxAxes = 30", "the host has Strided::kMaxAxes"),
    ],
)
def test_a_twin_that_differs_does_not_build(old, new, message):
    emulator = Emulator(lambda text: text.replace(old, new))
    with pytest.raises(AssertionError, match=message):
        emulator.compile(Kernel("experts/group.cuh", f"group_by_expert<{emulator.facts.card}>"))


def test_a_misspelt_member_is_an_error():
    with pytest.raises(AttributeError, match="token"):
        TWINS["Problem"](token=1)


TYPED = """
from typing import assert_type
import cuqmv

class Tensor: ...

def use(x: Tensor, w: cuqmv.QuantizedWeight, pair: cuqmv.FusedWeight) -> None:
    assert_type(cuqmv.linear(x, w), Tensor)
    assert_type(cuqmv.linear(x, pair), tuple[Tensor, ...])
    assert_type(cuqmv.glu(x, pair), Tensor)
    assert_type(cuqmv.gather_linear(x, w, x), Tensor)
    assert_type(cuqmv.take(w, x), Tensor)
    assert_type(x @ w.T, Tensor)
    assert_type(cuqmv.load("m"), cuqmv.Checkpoint)
    assert_type(cuqmv.load("m").tensors["w"].shape, tuple[int, ...])
"""


def test_results_have_the_callers_type(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", tmp_path / "use.py"]
    result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
