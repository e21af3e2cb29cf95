"""A delta net on any device, and the same recurrence in float64."""

import numpy as np

from cuqmv._arrays import FLOAT32, to_numpy
from cuqmv._backends.gpu.program import Program, plan
from cuqmv._backends.gpu.steps import SCRATCH
from cuqmv._backends.operations.delta import Delta
from cuqmv._models.recurrent import DeltaState
from cuqmv._plan.delta import STEP_TOKENS
from cuqmv._runtime.device import CPU
from tests.support import BFLOAT16

EPS = 1e-6


def columns(layout):
    """Where qkv, the gate, beta and alpha lie in a row of the projection."""
    sizes = layout.channels, layout.value_heads * layout.value_size, *[layout.value_heads] * 2
    ends = np.cumsum(sizes).tolist()
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]


def random_text(layout, tokens, seed=0):
    """Rows of the projection."""
    width = -(-columns(layout)[-1].stop // 4) * 4
    return np.random.default_rng(seed).standard_normal((tokens, width), FLOAT32)


def random_weights(layout, rates=(1e-3, 3)):
    random, heads = np.random.default_rng(1), layout.value_heads
    weights = {
        "conv": random.normal(0, 0.5, (layout.channels, layout.taps)),
        "rates": -np.geomspace(*rates, heads),
        "dt_bias": random.normal(0, 1, heads),
        "gain": random.uniform(0.5, 1.5, layout.value_size),
    }
    return {name: array.astype(FLOAT32) for name, array in weights.items()}


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def reference(layout, weights, text):
    """The result for a whole text, one head and one token at a time."""
    qkv, gate, beta, alpha = (text[:, own].astype(np.float64) for own in columns(layout))
    conv, rates, dt_bias, gain = (array.astype(np.float64) for array in weights.values())
    padded = np.pad(qkv, [(layout.taps - 1, 0), (0, 0)])
    mixed = sum(padded[tap:][: len(text)] * conv[:, tap] for tap in range(layout.taps))
    keys = layout.key_heads * layout.key_size
    q, k, v = np.split(mixed * sigmoid(mixed), [keys, 2 * keys], axis=1)
    q, k = (a.reshape(len(text), layout.key_heads, -1) for a in (q, k))
    q, k = (a / np.sqrt(np.sum(a**2, -1, keepdims=True) + 1e-6) for a in (q, k))
    spread = np.tile if layout.is_tiled else np.repeat
    v = v.reshape(len(text), layout.value_heads, -1)
    decays, rates = np.exp(rates * np.logaddexp(0, alpha + dt_bias)), sigmoid(beta)
    read = np.empty_like(v)
    for h, key_head in enumerate(spread(range(layout.key_heads), layout.group)):
        s = np.zeros((layout.key_size, layout.value_size))
        for t, (query, key) in enumerate(zip(q[:, key_head], k[:, key_head], strict=True)):
            s *= decays[t, h]
            s += np.outer(key, rates[t, h] * (v[t, h] - key @ s))
            read[t, h] = query @ s / np.sqrt(layout.key_size)
    normed = read / np.sqrt(np.mean(read**2, -1, keepdims=True) + EPS) * gain
    return normed.reshape(gate.shape) * gate * sigmoid(gate)


class Net:
    """One layer and its store. All that a pass may not read holds NaNs."""

    def __init__(self, device, layout, weights=None):
        self.device, self.layout, self.weights = device, layout, weights or random_weights(layout)
        self._uploaded = {name: device.upload(array) for name, array in self.weights.items()}
        self._queue, states = device.queue(), [DeltaState(layout), DeltaState(layout)]
        self._store = states[0].make_store(states, 1 << 20, device, self._queue)
        self._state = self._store.arrays[states[1]]
        self._state[0][...] = 255

    def ask(self, method, *arguments):
        """Calls a method of the store, and waits for it."""
        self._wait()
        with self._queue.active():
            answer = getattr(self._store, method)(*arguments)
            self._queue.mark()()
        return answer

    def read(self, text, start=0, rows=None, slot=0, is_tentative=False):
        return self.read_many({slot: (start, text)}, rows or len(text), is_tentative)[0]

    def read_in_passes(self, text, lengths, padding=0):
        """A pass has as much of the padding as leaves a step a step."""
        ends, results = np.cumsum(lengths).tolist(), []
        for length, end in zip(lengths, ends, strict=True):
            rows = min(length + padding, STEP_TOKENS) if length <= STEP_TOKENS else length + padding
            results.append(self.read(text[end - length : end], end - length, rows))
        return np.concatenate(results)

    def read_many(self, sequences, rows, is_tentative=False):
        """`sequences` has a start and some rows for each slot. It gives each one's results."""
        device, layout = self.device, self.layout
        texts = [text for _, text in sequences.values()]
        inputs = np.full((len(texts), rows, texts[0].shape[1]), np.nan, FLOAT32)
        for own, (slot, (start, text)) in zip(inputs, sequences.items(), strict=True):
            own[rows - len(text) :] = text
            if start != -1:
                self.ask("reserve", slot, start, start + len(text))
        seats = [(slot, rows - len(text)) for slot, text in zip(sequences, texts, strict=True)]
        starts = [start for start, _ in sequences.values()]
        shape = len(texts), rows, layout.value_heads * layout.value_size
        y = device.upload(np.full(shape, np.nan, FLOAT32 if device is CPU else BFLOAT16))
        self._run(
            self.operation(
                *map(device.upload, (inputs, *map(np.int32, (starts, seats)))), y, is_tentative
            )
        )
        results = []
        for own, start, (_, padding) in zip(
            to_numpy(y).astype(FLOAT32), starts, seats, strict=True
        ):
            assert not own[: rows if start == -1 else padding].any()
            results.append(own[padding:])
        return results

    def operation(self, inputs, starts, seats, y, is_tentative=False):
        views = (inputs[..., own] for own in columns(self.layout))
        return Delta(
            **dict(zip(("qkv", "gate", "beta", "alpha"), views, strict=True)),
            **self._uploaded,
            layout=self.layout,
            eps=EPS,
            starts=starts,
            seats=seats,
            is_tentative=is_tentative,
            state=self._state,
            results=(y,),
        )

    def _run(self, operation):
        if (gpu := self.device) is CPU:
            return operation.run_on_cpu()
        planned = plan(operation, gpu)
        scratch = gpu.upload(np.full(planned.steps.scratch_bytes + 1, 255, np.uint8))
        program = Program(gpu, [planned], [SCRATCH])
        program.fill([gpu.address(scratch)])
        for launch in program.launches:
            gpu.launch(*launch)
        return self._wait()

    def _wait(self):
        if self.device is not CPU:
            self.device.synchronize()
