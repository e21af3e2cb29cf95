"""fuse_: fewer launches, and the same results whatever the model then does."""

import copy
import gc
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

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
EAGER = [1, 1, 1, 2, 1]  # The weights in each call of a fused Block. Only its MLP shares one.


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
    """`before` and `between` run before and after the first layer.

    They get the normed x, the view that `aliased` has made, and the norm's input.
    """

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(K, K), nn.Linear(K, K, bias=False), nn.Linear(K, K)
        self.first, self.second, self.mlp = Norm(), Norm(), Mlp()

    def forward(self, x, between=None, aliased=None, memory=None, before=None):
        x = x + 1
        h = self.first(x)
        view = aliased(h, x) if aliased else None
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


def compiled(model, **options):
    return torch.compile(model, **compile_options(CPU, backend="eager", **options))


def compare(plain, fused, x, *arguments, **options):
    """Gives the number of weights in each of the fused model's calls."""
    with counting_calls() as calls:
        y = fused(x, *arguments, **options)
    assert_snr(y, plain(x, *arguments, **options), 45 if y.is_cuda else 80)
    return [len(call.weights) for call in calls]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_gated_mlp_takes_one_launch_for_its_gate_and_up(library, mode):
    plain, fused = pair(library)
    with mode():
        assert compare(plain, fused, inputs(library, 1)) == EAGER
        assert compare(fused, plain, inputs(library, 1)) == [1] * 6
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert isinstance(fused.mlp, Mlp)


def test_warmup_finds_a_models_weights():
    fused = pair()[1]
    assert {len(parts) for parts in _find_weights(fused)} == {1, 2, 3}
    assert list(_find_weights([fused.a.weight])) == [(fused.a.weight,)]


def test_cross_attention_fuses_only_what_reads_the_memory():
    plain, fused = pair(memory=inputs(seed=2))
    assert compare(plain, compiled(fused), inputs(), memory=inputs(seed=3)) == [1, 2, 2, 1]
    plain, fused = pair()
    assert compare(plain, compiled(fused), inputs(), memory=inputs(seed=3)) == [3, 1, 1, 2, 1]


def first_row(h, x):
    return h[0]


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


def test_a_change_in_the_example_keeps_layers_apart():
    plain, fused = pair(between=CHANGES["data"])
    assert compare(plain, compiled(fused), inputs()) == [1, 2, 2, 1]


def double(tensor):
    """Like a kernel of a model's own, it writes without torch's knowledge."""
    np.from_dlpack(tensor)[...] *= 2


@torch.library.custom_op("cuqmv_tests::double", mutates_args=())  # It does not admit its write.
def double_operator(tensor: torch.Tensor) -> torch.Tensor:
    double(tensor)
    return torch.ones_like(tensor)


double_operator.register_fake(torch.empty_like)
MODES = [torch.no_grad, torch.inference_mode]


def outside_write(when, of_input=False):
    """The arguments of a Block that writes the last value of the norm's result, or its input."""
    return {
        "aliased": lambda h, x: np.from_dlpack(x if of_input else h),
        when: lambda h, view, x: view[-1, -1:].fill(9),
    }


@pytest.mark.parametrize("mode", MODES)
def test_an_outside_write_keeps_layers_apart(mode):
    with mode():
        plain, fused = pair(**outside_write("between"))
        compare(plain, fused, inputs(seed=1), **outside_write("between"))
        assert compare(plain, compiled(fused), inputs(seed=1)) == [1, 2, 2, 1]


@pytest.mark.parametrize("of_input", [False, True])
@torch.inference_mode()
def test_an_outside_write_keeps_a_norm_from_its_product(of_input):
    fused = pair(**outside_write("before", of_input))[1]
    with counting_calls() as calls:
        compiled(fused)(inputs())
    assert [call.gain is not None for call in calls] == [False, True, False]


class Looped(nn.Module):
    """Only its second pass writes, to x or to a bias."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(K, K), nn.Linear(K, K)

    def forward(self, x, written=None):
        for is_second in False, True:
            x = x + 1
            view = written and np.from_dlpack(x if written == "x" else self.b.bias)
            first = self.a(x)
            if written and is_second:
                view *= -1
            x = first + self.b(x)
        return x


@pytest.mark.parametrize(
    ("written", "launches"), [(None, [2, 2]), ("x", [1] * 4), ("bias", [1] * 4)]
)
def test_an_outside_write_in_a_later_pass(written, launches):
    fused = pair(make=Looped, written=written)[1]
    with counting_calls() as calls:
        compiled(fused)(inputs())
    assert [len(call.weights) for call in calls] == launches


def double_real_input(x, written):
    """The samples from which fuse_ guesses a formula have other shapes, and so do not show it."""
    if x.shape[:-1] in [(2,), (1, 2)]:
        double(written)
    return written


class DoublingSilu(nn.Module):
    def forward(self, x):
        return double_real_input(x, F.silu(x))


class DoublesItsProduct(Mlp):
    def __init__(self):
        super().__init__()
        self.bend = DoublingSilu()


class DoublesItsResult(Norm):
    def forward(self, x):
        return double_real_input(x, super().forward(x))


class DoublesItsInput(Norm):
    def forward(self, x):
        y = super().forward(x)
        double_real_input(x, x)
        return y


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.last = inner, nn.Linear(K, K)

    def forward(self, x):
        x = x + 1
        return self.last(self.inner(x)) + x


@pytest.mark.parametrize("kind", [DoublesItsProduct, DoublesItsResult, DoublesItsInput])
@pytest.mark.parametrize("mode", MODES)
def test_a_module_with_an_outside_write_keeps_its_code(kind, mode):
    with mode():
        plain, fused = pair(make=lambda: Around(kind()))
        compare(plain, fused, inputs(seed=1))


@pytest.mark.parametrize(
    ("kind", "sizes"), [("qwen3", [3, 2] * 2), ("whisper", [3, 3] + [3, 2] * 2)]
)
def test_the_made_up_input_of_a_loaded_model_finds_its_groups(kind, sizes):
    from cuqmv._transformers import example
    from tests.frameworks.models import make

    example.fuse(model := quantize_(make(kind), "int8"))
    groups = dict.fromkeys(getattr(module, "_group", None) for module in model.modules())
    assert [len(group) for group in groups if group] == sizes


@torch.no_grad()
def test_the_made_up_input_of_a_loaded_model_shows_an_outside_write():
    from cuqmv._transformers import example
    from tests.frameworks.models import IDS, check_logits, make

    plain = quantize_(make("llama"), "int8")
    plain.model.layers[0].mlp.act_fn = DoublingSilu()
    example.fuse(fused := copy.deepcopy(plain))
    with counting_calls() as calls:
        fused(IDS[:, 2:4])
    assert sum(getattr(call, "is_gated", False) for call in calls) == 1
    check_logits(fused, plain, IDS[:, 2:4])


def without_mlp():
    """A Block that is quicker to trace."""
    block = Block()
    block.second = block.mlp = nn.Identity()
    return block


COMPILED_CHANGES = CHANGES | {"a custom operator": lambda h, view, x: double_operator(h)}


@pytest.mark.parametrize("change", COMPILED_CHANGES)
@pytest.mark.parametrize("when", ["before", "between"])
@torch.inference_mode()
def test_a_compiled_model_sees_a_change(change, when):
    plain, fused = pair(make=without_mlp)
    compare(plain, compiled(fused), inputs(), aliased=first_row, **{when: COMPILED_CHANGES[change]})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_model_is_fused_with_its_norms(library, mode):
    plain, fused = pair(library)
    fused = torch.compile(fused, **compile_options(library))
    with mode():
        with counting_calls() as calls:
            fused(inputs(library))
        assert [(len(c.weights), c.gain is not None, c.is_gated) for c in calls] == [
            (3, True, False),
            (2, True, True),
            (1, False, False),
        ]
        for seed in range(3):
            compare(plain, fused, inputs(library, seed))
        for count in 9, 20:
            compare(plain, fused, to_torch(gaussian((count, K)), library))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.last = Norm(), Mlp(), nn.Linear(K, K)

    def forward(self, x):
        x = x + self.mlp(self.norm(x))
        x = self.last(x) + x
        return self.last(x) + double_operator(x) if x.is_cpu else x


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@torch.no_grad()
def test_inductor_gives_a_product_its_residual(library):
    plain, fused = pair(library, Residual)
    torch.compiler.reset()
    options = {"fx_graph_cache": False, "cpp.vec_isa_ok": False}  # Probing the CPU is slow.
    with counting_calls() as calls:
        y = torch.compile(fused, fullgraph=True, options=options)(inputs(library))
    assert [call.residual is not None for call in calls] == [False, True, True] + [False] * y.is_cpu
    assert_snr(y, plain(inputs(library)), 50)


@torch.no_grad()
def test_a_graph_break_between_two_layers():
    plain, fused = pair()
    fused = compiled(fused, fullgraph=False)
    for seed in range(3):
        compare(plain, fused, inputs(seed=seed), torch.compiler.disable(CHANGES["a method"]))


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(K, 8), nn.Linear(K, 8)])

    def forward(self, x, chosen=(0, 1)):
        return sum(self.layers[i](x) for i in chosen)


def test_a_result_that_no_layer_took_is_not_kept_for_the_next_call():
    (plain, fused), array = pair(make=Either), gaussian((2, K))
    fused = compiled(fused)
    x = torch.from_numpy(array)
    for chosen in (0,), (1,), (1, 0), (0, 0, 1, 1), (1,):
        assert_snr(fused(x, chosen), plain(torch.tensor(array), chosen), 80)
        array += 1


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
    compare(plain, compiled(fused), inputs())


def test_a_fused_model_follows_its_parts(library):
    plain, fused = pair()
    torch.manual_seed(5)
    other = quantize_(Block().requires_grad_(False), "int4")
    for model in plain, fused:
        model.load_state_dict(other.state_dict())
        model.to(library.name)
    for own in fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert compare(plain, own, inputs(library)) == EAGER
    assert compare(plain, compiled(own), inputs(library)) == [3, 2, 1]
    for model in plain, fused:
        model.mlp.bend, model.second.tiny = nn.Tanh(), 2.0
    assert compare(plain, fuse_(fused, inputs(library)), inputs(library)) == [1] * 6


def test_a_pickle_of_the_first_release_opens():
    fused = pickle.loads(Path(__file__).with_name("fused-model.pickle").read_bytes())
    plain = pair(make=Residual)[0]
    plain.load_state_dict(fused.state_dict())
    assert compare(plain, fused, inputs()) == [2, 1, 1, 1]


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
    fused = compiled(fused)
    with torch.autocast(library.name[:4], torch.float16):
        assert compare(plain, fused, inputs(library)) == [2]
        assert fused(inputs(library)).dtype == torch.float16
