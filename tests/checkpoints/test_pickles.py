"""Pickles are stored data. The two files here were made by release 0.1.0, and must always open."""

import hashlib
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import cuqmv
from tests.checkpoints.test_saving import all_contents, everything
from tests.support import BFLOAT16, check, gaussian, multiply

HERE = Path(__file__).parent
DIGEST = "b74ae6c6c2a75cc7029b4957c78aab24dab2221adf1edde90f0d620f952a3fd2"  # From that release.


def digest(weights):
    parts = (part for w in weights.values() for part in getattr(w, "parts", [w]))
    return hashlib.sha256(b"".join((np.asarray(w) + 0.0).tobytes() for w in parts)).hexdigest()


def test_a_pickle_of_the_first_release_has_its_values_and_runs(device):
    weights = pickle.loads((HERE / "release-0.1.0.pickle").read_bytes())
    assert digest(weights) == DIGEST
    assert digest(pickle.loads(pickle.dumps(weights))) == DIGEST
    x = gaussian((1, 256), BFLOAT16)
    check(multiply(x, weights["q4_k"].to(device)), x, np.asarray(weights["q4_k"]))


def test_a_state_dict_of_the_first_release(tmp_path):
    torch = pytest.importorskip("torch")
    from cuqmv.torch import quantize_

    layers = torch.nn.Embedding(8, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 4)
    model = quantize_(torch.nn.Sequential(*layers), "q4_0", embeddings=True)
    for path in HERE / "release-0.1.0-state.pt", tmp_path / "again.pt":
        model.load_state_dict(torch.load(path, weights_only=False))
        found = model(torch.tensor([5])).detach()
        np.testing.assert_allclose(found, [[0.266458, -0.135299, -0.273487, 0.216834]], atol=1e-5)
        torch.save(model.state_dict(), tmp_path / "again.pt")


def test_a_pickle_names_no_class(library, tmp_path):
    kinds = cuqmv.QuantizedWeight, cuqmv.FusedWeight
    weights = {n: w.to(library) for n, w in everything(tmp_path).items() if isinstance(w, kinds)}
    data = pickle.dumps(weights, protocol=3)
    names = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert names == {"cuqmv._weights.weight _from_saved", "cuqmv._weights.fused fuse"}
    again = pickle.loads(data)
    assert all_contents(again) == all_contents(weights)
    assert again["act-order"].device == weights["act-order"].device


def test_the_pickled_form_is_fixed():
    restore, (saved, device) = cuqmv.pack(np.uint8([[1, 2, 3]]), np.float16([[2]])).__reduce__()
    written = {"format": "int4", "group_size": -1, "scales": "float16", "zeros": 8, "offsets": 0}
    written |= {"version": 1, "shape": (1, 3), "places": None}
    written |= {"planes": {"codes": b"\x21\x03", "scales": b"\x00\x40"}}
    assert saved == written
    assert np.asarray(restore(written, device)).tolist() == [[-14, -12, -10]]
    with pytest.raises(ValueError, match=r"version 5.* a newer cuqmv"):
        restore(written | {"version": 5}, device)
