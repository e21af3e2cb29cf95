"""The modules of cuqmv.torch: eager, traced and compiled."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._interop.caller import on_host
from cuqmv.testing import assert_snr
from tests.conftest import ROOT
from tests.support import BFLOAT16, check, gaussian, quantized
from tests.support.checkpoint_files import gptq, write
from tests.support.frameworks import to_torch, torch_on

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from cuqmv.torch import Linear, quantize_  # noqa: E402


def check_tensor(y, x, dense):
    check(on_host(y, "y"), on_host(x, "x"), dense)


def small_model(device):
    torch_on(device).manual_seed(0)
    shared = nn.Linear(64, 64, bias=False)
    layers = nn.Linear(32, 64), nn.GELU(), shared, nn.Sequential(shared, nn.Linear(64, 5))
    return nn.Sequential(*layers).to(device.name)


@torch.no_grad()
def test_quantize_swaps_every_linear_layer(library):
    model = small_model(library)
    x, reference = to_torch(gaussian((9, 32)), library), copy.deepcopy(model)
    assert quantize_(model, "q4_0", skip=["3.1"]) is model
    assert [type(model[0]), type(model[3][1])] == [Linear, nn.Linear]
    assert model[2] is model[3][0]
    for i in 0, 2:
        reference[i].weight.copy_(torch.from_dlpack(cuqmv.dequantize(model[i].weight)))
    assert_snr(model(x), reference(x), 80)


def test_a_layer_that_does_not_fit_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(256, 40), nn.Linear(40, 8))
    with pytest.raises(ValueError, match="layer '1': K is 40"):
        quantize_(model, "q4_k")
    with pytest.raises(ValueError, match="skip names 'head'"):
        quantize_(model, "int4", skip=["head"])
    assert [type(layer) for layer in model] == [nn.Linear] * 2


@torch.no_grad()
def test_torchs_own_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x = torch.tensor(gaussian((2, 5, 32)))
    expected = model(x)
    assert_snr(quantize_(model, "int8")(x), expected, 40)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.filterwarnings("ignore")
def test_compile(library, mode):
    model = quantize_(small_model(library), "int4")
    options = {"backend": "aot_eager"} if library.name == "cpu" else {"mode": mode}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, **options)
    for seed, tokens in enumerate([3, 3, 3, 40]):
        x = to_torch(gaussian((tokens, 32), seed=seed), library)
        assert_snr(compiled(x), model(x), 80)
    with pytest.raises(Exception, match="requires a gradient"):
        compiled(x.requires_grad_())


def test_one_compiled_graph_serves_all_layers_of_a_shape():
    graphs, x = [], torch.tensor(gaussian((2, 64)))
    torch.compiler.reset()
    call = torch.compile(lambda m: m(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for seed in range(3):
        w, dense = quantized(8, 64, "int4", "cpu", seed)
        check_tensor(call(copy.deepcopy(Linear(w))), x, dense)
    assert len(graphs) == 1


def test_modules_move_reload_and_let_go(library):
    (w, dense), (other, _) = (quantized(8, 64, "int4", "cpu", seed) for seed in (1, 2))
    bias, x = gaussian(8, BFLOAT16), gaussian((2, 64), FLOAT16)
    module = Linear(other, np.zeros(8, FLOAT32)).to(library.name).half()
    module.load_state_dict(Linear(w, bias).state_dict())
    assert module.weight.device == library.name
    check(on_host(module(to_torch(x, library)), "y"), x, dense, bias)
    with pytest.raises(RuntimeError, match="must be a QuantizedWeight of shape"):
        module.load_state_dict(nn.Linear(64, 8).state_dict())

    watched = weakref.ref(module.weight)
    del module, w
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("how", ["swapped", "freed", "new model"])
@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_compiled_graph_follows_the_weight(library, how, tokens):
    """The values span more than float16 does, so even a stale gain would show."""
    values = [1, 2**-12, 2**12, 3, 2**-11]
    options = {"backend": "aot_eager"} if library.name == "cpu" else {"mode": "reduce-overhead"}
    x = to_torch(np.full((tokens, 512), 1 / 512, FLOAT16), library)

    def weight(value):
        return cuqmv.pack(np.full((512, 512), 9), np.full((512, 4), value)).to(library)

    kept = {value: weight(value) for value in values} if how == "swapped" else {}
    torch.compiler.reset()
    model = compiled = None
    for value in values:
        if model is None or how == "new model":
            model = compiled = None
            gc.collect()
            model = nn.Sequential(Linear(weight(value)))
            compiled = torch.compile(model, fullgraph=True, **options)
        else:
            model.load_state_dict({"0.weight": kept.get(value) or weight(value)})
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert float(compiled(x)[-1, -1]) == value


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit.trace": torch.jit.trace,
    "export": lambda f, x: torch.export.export(f, (x,)).module(),
}


class Calling(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.w = w

    def forward(self, x):
        return cuqmv.linear(x, self.w)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore")
def test_tracers_see_a_module_and_refuse_a_function(library, tracer, tmp_path):
    tensors, config, dense = gptq(desc_act=True)
    w = cuqmv.load(write(tmp_path, tensors, config), device=library.name)["a.weight"]
    example, x = (to_torch(gaussian((3, 128), FLOAT16, seed), library) for seed in (1, 2))
    check_tensor(cuqmv.linear(x, w), x, dense)  # This leaves a program to replay.
    check_tensor(TRACERS[tracer](Linear(w), example)(x), x, dense)
    with pytest.raises((RuntimeError, TypeError), match=r"tracing|DLPack|no memory"):
        TRACERS[tracer](Calling(w), example)


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast(library, compiles):
    (w, dense), x = quantized(8, 64, "int4", library), to_torch(gaussian((2, 64)), library)
    torch.compiler.reset()
    module = (
        torch.compile(Linear(w), fullgraph=True, backend="aot_eager") if compiles else Linear(w)
    )
    with torch.autocast(x.device.type, torch.bfloat16):
        check_tensor(module(x), x.bfloat16(), dense)
    check_tensor(module(x), x, dense)


@pytest.mark.parametrize("built", ["by quantize_", "by hand"])
@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_a_saved_state_loads_again(library, built, assign, tmp_path):
    def build(seed):
        torch_on(library).manual_seed(seed)
        inner = nn.Linear(64, 8)
        if built == "by hand":
            inner = Linear(cuqmv.quantize(inner.weight, "int4"), inner.bias)
        model = nn.Sequential(nn.Embedding(5, 64), nn.BatchNorm1d(64), nn.Sequential(inner))
        model = model.eval().to(library.name, torch.bfloat16)
        return model if built == "by hand" else quantize_(model, "int4")

    first, second, ids = build(1), build(2), torch.arange(5, device=library.name)
    cuqmv.save(tmp_path / "m", first.state_dict())
    second.load_state_dict(dict(cuqmv.load(tmp_path / "m", device=library.name)), assign=assign)
    assert first(ids).equal(second(ids))


UNTOUCHED = """
import pickle, sys, numpy, torch, cuqmv

members = set(vars(cuqmv.QuantizedWeight))
import cuqmv.torch

hooks = [own for name, own in vars(torch.nn.modules.module).items() if name.endswith("_hooks")]
assert len(hooks) > 5 and not any(own for own in hooks if isinstance(own, dict))
assert set(vars(cuqmv.QuantizedWeight)) == members and "torch._inductor" not in sys.modules

model = torch.nn.Sequential(torch.nn.LayerNorm(64), pickle.load(sys.stdin.buffer))
model.load_state_dict({"0.bias": numpy.ones(64, "float32")}, strict=False)
assert model[0].bias.eq(1).all()
"""


def test_torch_is_untouched_until_there_is_a_packed_layer():
    layer = pickle.dumps(Linear(quantized(8, 64, "int4", "cpu")[0]))
    subprocess.run([sys.executable, "-c", UNTOUCHED], input=layer, check=True, cwd=ROOT)


def test_a_pickle_holds_the_weight_once(library):
    (w, dense), stream = quantized(512, 1024, "q8_0", library), io.BytesIO()
    torch.save(Linear(w), stream)
    assert stream.tell() < 1.8 * w.nbytes
    stream.seek(0)
    module, x = torch.load(stream, "cpu", weights_only=False), torch.tensor(gaussian((1, 1024)))
    check_tensor(module(x), x, dense)
