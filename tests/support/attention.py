"""Attention through the public call, beside a float64 reference that keeps whole texts."""

import numpy as np

import cuqmv
from cuqmv._arrays import FLOAT32, to_numpy
from cuqmv._backends.operations.attend import Attend
from cuqmv._interop.caller import Caller
from cuqmv._ops.kv_cache import memory_of
from cuqmv._ops.running import run_views
from cuqmv._runtime.device import CPU
from tests.support import gaussian

EPS = 0.01, 0.3


def run(device, operation):
    """For records that no public function makes."""
    lead = next(iter(operation.arrays.values()))
    with Caller(lead, "the first input", device) as caller:
        run_views(operation, caller)


def rope_table(context, pairs):
    angles = np.outer(np.arange(context), 100.0 ** (-np.arange(pairs) / pairs))
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(FLOAT32)


class Texts:
    """A cache, and all that its sequences were given. Values lie far beyond float16's range."""

    def __init__(
        self,
        device,
        context,
        *,
        sequences=1,
        kv_heads=1,
        group=1,
        size=64,
        window=None,
        dtype=FLOAT32,
        rotated=None,
        normed=False,
        sinks=False,
        scale=None,
    ):
        self.device, self.dtype, self.window, self.scale = device, dtype, window, scale
        self.cache = cuqmv.KvCache(sequences, context, kv_heads, size, window=window, device=device)
        self.shapes = [(heads, size) for heads in (kv_heads * group, kv_heads, kv_heads)]
        self.kept, self.calls = np.zeros((2, sequences, context, kv_heads, size)), 0
        pairs = size // 2 if rotated is None else rotated // 2
        self.cos_sin = rope_table(context, pairs) if pairs else None
        self.sinks = gaussian(kv_heads * group, dtype, seed=3, scale=3) if sinks else None
        self.gains = [(1 + gaussian(size, seed=i, scale=0.3)).astype(dtype) for i in (1, 2)]
        self.gains = self.gains if normed else None

    def options(self, upload):
        arrays = {"cos_sin": self.cos_sin, "sinks": self.sinks}
        options = {name: upload(array) for name, array in arrays.items() if array is not None}
        if self.gains:
            pairs = zip(self.gains, EPS, strict=True)
            options["norms"] = tuple(cuqmv.RmsNorm(upload(gain), eps=eps) for gain, eps in pairs)
        return options | {"scale": self.scale}

    def inputs(self, sequences, tokens):
        self.calls += 1
        scales = 1.5, 1.5, 1 if self.dtype == np.float16 else 1e6
        return [
            gaussian((sequences, tokens, *shape), self.dtype, seed=3 * self.calls + i, scale=scale)
            for i, (shape, scale) in enumerate(zip(self.shapes, scales, strict=True))
        ]

    def attend(self, q, k, v, starts):
        """Into a poisoned result."""
        upload = self.device.upload
        out = upload(np.full(q.shape, np.nan, q.dtype))
        arrays = *map(upload, (q, k, v)), self.cache, upload(np.array(starts))
        assert cuqmv.attention(*arrays, **self.options(upload), out=out) is out
        return to_numpy(out)

    def expected(self, q, k, v, starts):
        y, (q, k, v) = np.zeros(q.shape), map(np.float64, (q, k, v))
        for b, start in ((b, start) for b, start in enumerate(starts) if start != -1):
            end = start + q.shape[1]
            self.kept[:, b, start:end] = self._turned(k[b], 1, start), v[b]
            keys, values = np.repeat(self.kept[:, b, :end], q.shape[2] // k.shape[2], 2)
            scores = self._turned(q[b], 0, start).swapaxes(0, 1) @ keys.transpose(1, 2, 0)
            scores *= self.scale or q.shape[3] ** -0.5
            back = np.subtract.outer(np.arange(start, end), np.arange(end))
            weights = np.exp(scores) * ((back >= 0) & (back < (self.window or end)))
            sinks = 0 if self.sinks is None else np.exp(np.float64(self.sinks))[:, None, None]
            weights /= weights.sum(-1, keepdims=True) + sinks
            y[b] = (weights @ values.swapaxes(0, 1)).swapaxes(0, 1)
        return y

    def _turned(self, heads, role, start):
        if self.gains:
            heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + EPS[role])
            heads = heads * np.float64(self.gains[role])
        if self.cos_sin is None:
            return heads
        turns, pairs = (
            self.cos_sin[start : start + len(heads), None] @ [1, 1j],
            len(self.cos_sin[0]),
        )
        turned = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * turns
        return np.concatenate([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)

    def check(self, starts, tokens):
        inputs = self.inputs(len(starts), tokens)
        y = self.attend(*inputs, starts)
        check_heads(y, self.expected(*inputs, starts), self.device)
        return y

    def skip(self, tokens):
        """Writes the start of the first sequence, with no norm or RoPE. It attends to little."""
        _, k, v = self.inputs(1, tokens)
        memory, upload = memory_of(self.cache), self.device.upload
        self.kept[:, 0, :tokens] = k[0], v[0]
        k, v, starts = upload(k), upload(v), upload(np.int32([0]))
        layout, y = (
            memory.layout._replace(window=1, has_ring=False),
            upload(np.zeros(k.shape, k.dtype)),
        )
        op = Attend(
            cache=layout, state=memory.arrays, q=k, k=k, v=v, starts=starts, scale=1, results=(y,)
        )
        run(self.device, op)

    def check_in_chunks(self, lengths):
        """One sequence, which comes in chunks of these lengths."""
        for end, length in zip(np.cumsum(lengths).tolist(), lengths, strict=True):
            self.check([end - length], length)


def check_heads(y, right, device):
    """Each head of each token is bounded, so that one wrong edge cannot hide among the others."""
    errors, sizes = (np.linalg.norm(a, axis=-1) for a in (np.float64(y) - right, right))
    if right.shape[-1] < 16:  # A few values can cancel by chance, so the largest head is the scale.
        sizes = np.where(sizes > 0, sizes.max(), 0)
    bound = 1e-4 if device is CPU and y.dtype == FLOAT32 else 0.012
    worst = np.max(errors / np.maximum(sizes, 1e-30))
    assert worst < bound, f"a head is off by {worst}, where {bound} is allowed"
