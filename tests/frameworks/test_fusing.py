"""fuse_: fewer launches, and the same results whatever the model then does."""

import copy
import gc
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuqmv
from cuqmv._ops.warmup import _find_weights
from cuqmv._runtime.device import CPU
from cuqmv.testing import assert_snr
from tests.support import gaussian
from tests.support.frameworks import compile_options, counting_calls, to_torch, torch_on

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")

from cuqmv.torch import fuse_, quantize_  # noqa: E402

K = 64


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.tiny = nn.Parameter(torch.randn(K)), 0.1

    def forward(self, x):
        return self.scale * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two, self.three = nn.Linear(K, 96), nn.Linear(K, 96), nn.Linear(96, K)
        self.bend = nn.GELU("tanh")

    def forward(self, x):
        return self.three(self.two(x) * self.bend(self.one(x)))


class Block(nn.Module):
    """`between` gets the normed x, a view of it, and the norm's input, after the first layer."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(K, K), nn.Linear(K, K, bias=False), nn.Linear(K, K)
        self.first, self.second, self.mlp = Norm(), Norm(), Mlp()

    def forward(self, x, between=None, aliased=False, memory=None, before=None):
        x = x + 1
        h = self.first(x)
        view = h[0] if aliased else None
        if before:
            before(h, view, x)
        q = self.a(h)
        if between:
            between(h, view, x)
        h = h if memory is None else memory
        x = x + q * self.b(h) + self.c(h)
        return x + self.mlp(self.second(x))


def pair(device=CPU, make=Block, **example):
    """A model, and the same one fused."""
    torch_on(device).manual_seed(0)
    plain = quantize_(make().requires_grad_(False), "int8", group_size=32, device=device.name)
    return plain, fuse_(copy.deepcopy(plain), inputs(device), **example)


def inputs(device=CPU, seed=0):
    return to_torch(gaussian((2, K), seed=seed), device)


def compare(plain, fused, x, *arguments, **options):
    """Gives the number of weights in each of the fused model's calls."""
    with counting_calls() as calls:
        y = fused(x, *arguments, **options)
    assert_snr(y, plain(x, *arguments, **options), 45 if y.is_cuda else 80)
    return [len(call.weights) for call in calls]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_layers_that_read_one_tensor_share_a_launch(library, mode):
    plain, fused = pair(library)
    with mode():
        assert compare(plain, fused, inputs(library, 1)) == [3, 2, 1]
        assert compare(fused, plain, inputs(library, 1)) == [1] * 6
        assert compare(plain, fused, inputs(library), lambda h, *_: (h.mean(), h.shape)) == [
            3,
            2,
            1,
        ]
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert isinstance(fused.mlp, Mlp)


def test_warmup_finds_a_models_weights():
    fused = pair()[1]
    assert {len(parts) for parts in _find_weights(fused)} == {1, 2, 3}
    assert list(_find_weights([fused.a.weight])) == [(fused.a.weight,)]


def test_cross_attention_fuses_only_what_reads_the_memory():
    plain, fused = pair(memory=inputs(seed=2))
    assert compare(plain, fused, inputs(), memory=inputs(seed=3)) == [1, 2, 2, 1]
    plain, fused = pair()
    assert compare(plain, fused, inputs(), memory=inputs(seed=3)) == [3, 1, 1, 2, 1]


CHANGES = {
    "a method": lambda h, view, x: h.mul_(2),
    "an index": lambda h, view, x: h.__setitem__(0, 3.0),
    "an option": lambda h, view, x: F.relu(h, True),
    "out": lambda h, view, x: torch.neg(x, out=h),
    "a new view": lambda h, view, x: h.view(-1).neg_(),
    "an old view": lambda h, view, x: view.neg_(),
    "data": lambda h, view, x: h.data.neg_(),
    "the norm's input": lambda h, view, x: x.add_(1),
}
EAGER_CHANGES = CHANGES | {
    "numpy": lambda h, view, x: h.numpy().fill(1),
    "a list": lambda h, view, x: torch._foreach_neg_([h]),
    "an operator": lambda h, view, x: torch.ops.aten.neg_.default(h),
    "cuqmv": lambda h, view, x: cuqmv.linear(x, cuqmv.quantize(gaussian((K, K)), "int4"), out=h),
}


@pytest.mark.parametrize("change", EAGER_CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_between_two_layers_is_seen(change, mode):
    plain, fused = pair()
    with mode():
        compare(plain, fused, inputs(), EAGER_CHANGES[change], change == "an old view")


def test_a_change_in_the_example_keeps_layers_apart():
    plain, fused = pair(between=CHANGES["data"])
    assert compare(plain, fused, inputs(), CHANGES["data"]) == [1, 2, 2, 1]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "between"])
@torch.inference_mode()
def test_a_compiled_model_sees_a_change(change, when):
    plain, fused = pair()
    compiled = torch.compile(fused, **compile_options(CPU, backend="eager"))
    compare(plain, compiled, inputs(), aliased=True, **{when: CHANGES[change]})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_model_is_fused_with_its_norms(library, mode):
    plain, fused = pair(library)
    compiled = torch.compile(fused, **compile_options(library))
    with mode():
        with counting_calls() as calls:
            compiled(inputs(library))
        assert [(len(c.weights), c.gain is not None, c.is_gated) for c in calls] == [
            (3, True, False),
            (2, True, True),
            (1, False, False),
        ]
        for seed in range(3):
            compare(plain, compiled, inputs(library, seed))
        for count in 9, 20:
            compare(plain, compiled, to_torch(gaussian((count, K)), library))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.last = Norm(), Mlp(), nn.Linear(K, K)

    def forward(self, x):
        x = x + self.mlp(self.norm(x))
        return self.last(x) + x


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@torch.no_grad()
def test_inductor_gives_a_product_its_residual(library):
    plain, fused = pair(library, Residual)
    torch.compiler.reset()
    options = {"fx_graph_cache": False, "cpp.vec_isa_ok": False}  # Probing the CPU is slow.
    with counting_calls() as calls:
        y = torch.compile(fused, fullgraph=True, options=options)(inputs(library))
    assert [call.residual is not None for call in calls] == [False, True, True]
    assert_snr(y, plain(inputs(library)), 50)


@torch.no_grad()
def test_a_graph_break_between_two_layers():
    plain, fused = pair()
    compiled = torch.compile(fused, **compile_options(CPU, backend="eager", fullgraph=False))
    for seed in range(3):
        compare(plain, compiled, inputs(seed=seed), torch.compiler.disable(CHANGES["a method"]))


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(K, 8), nn.Linear(K, 8)])

    def forward(self, x, chosen=(0, 1)):
        return sum(self.layers[i](x) for i in chosen)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_result_that_no_layer_took_is_not_kept_for_the_next_call(compiles):
    (plain, fused), array = pair(make=Either), gaussian((2, K))
    fused = torch.compile(fused, **compile_options(CPU, backend="eager")) if compiles else fused
    x = torch.from_numpy(array)
    for chosen in (0,), (1,), (1, 0), (0, 0, 1, 1), (1,):
        assert_snr(fused(x, chosen), plain(torch.tensor(array), chosen), 80)
        array += 1
    assert type(x) is torch.Tensor


def test_threads_share_a_model_and_an_input():
    (plain, fused), xs = pair(make=Either), [inputs(seed=seed) for seed in range(2)] * 100
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(xs, list(pool.map(fused, xs)), strict=True):
            assert_snr(y, plain(x), 100)


def test_hooks_see_and_change_what_they_did():
    plain, fused = pair()
    for model in plain, fused:
        model.a.register_forward_hook(lambda layer, x, y: y * 2)
        model.b.register_forward_pre_hook(lambda layer, x: x[0] + 1)
        model.first.register_forward_hook(lambda layer, x, y: -y)
        model.mlp.bend.register_forward_hook(lambda layer, x, y: y + 1)
    compare(plain, fused, inputs())
    compare(plain, torch.compile(fused, **compile_options(CPU, backend="eager")), inputs())


def test_a_fused_model_follows_its_parts(library):
    plain, fused = pair()
    torch.manual_seed(5)
    other = quantize_(Block().requires_grad_(False), "int4")
    for model in plain, fused:
        model.load_state_dict(other.state_dict())
        model.to(library.name)
    for own in fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert compare(plain, own, inputs(library)) == [3, 2, 1]
    for model in plain, fused:
        model.mlp.bend, model.second.tiny = nn.Tanh(), 2.0
    assert compare(plain, fuse_(fused, inputs(library)), inputs(library)) == [3, 2, 1]


def test_dropping_a_fused_model_frees_its_weights_at_once():
    fused = pair(make=Either)[1]
    fused(inputs())
    gc.collect()
    watched = weakref.ref(fused.layers[0].weight)
    del fused
    assert watched() is None


class Clamped(Mlp):
    def forward(self, x):
        return self.three(self.two(x) * self.bend(self.one(x)).clamp(max=50))


class Switched(Mlp):
    def forward(self, x):
        y = self.three(self.two(x) * self.bend(self.one(x)))
        return -y if self.training else y


class Centred(Norm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class EpsilonOutside(Norm):
    def forward(self, x):
        return self.scale * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.tiny)


class Optional(Norm):
    def forward(self, x):
        return x if x.shape[0] == 7 else super().forward(x)


@pytest.mark.parametrize("kind", [Clamped, Switched, Centred, EpsilonOutside, Optional])
def test_a_module_that_only_looks_alike_keeps_its_code(kind):
    plain, fused = pair(make=lambda: nn.Sequential(kind(), nn.Linear(K, 8)).eval())
    assert type(fused[0]) is kind
    compare(plain.train(), fused.train(), inputs() * 1000)


@pytest.mark.parametrize("tracer", ["export", "jit.trace"])
def test_a_fused_model_can_be_traced(tracer):
    plain, fused = pair()
    if tracer == "export":
        traced = torch.export.export(fused, (inputs(),)).module()
    else:
        traced = torch.jit.trace(fused, inputs())
    compare(plain, traced, inputs(seed=1))


def test_autocast(library):
    plain, fused = pair(library, Either)
    with torch.autocast(library.name[:4], torch.float16):
        assert compare(plain, fused, inputs(library)) == [2]
        assert fused(inputs(library)).dtype == torch.float16
