"""A network with its drafter and its arrays, and the operations of each kind of pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from cuqmv._arrays import FLOAT32, Array
from cuqmv._backends.operations.base import Operation
from cuqmv._models.drafters import Drafter, DraftModel, MtpHead, TextLookUp
from cuqmv._models.layers.mtp import MtpLayer
from cuqmv._models.layers.network import Network
from cuqmv._models.memory import Memory, Room
from cuqmv._models.passes import Pass
from cuqmv._models.payoff import predicted_cost
from cuqmv._models.sampler import Filters, Sampler


@dataclass(frozen=True)
class Prefill:
    """A chunk of a prompt, for the model, the drafter or both."""

    rows: int
    by_model: bool = True
    by_drafter: bool = True


@dataclass(frozen=True)
class Scoring:
    """A few tokens that all get logits."""

    rows: int


@dataclass(frozen=True)
class Step:
    """It samples a token for each sequence, and leaves the next step its input on the device.

    With drafts it is a round of speculation: it checks some, and makes those of the next round.
    """

    filters: Filters
    sequences: int = 1
    is_skewed: bool = False  # See Attend.
    checks: int = 0
    drafts: int = 0
    among: int | None = None  # With this, the drafts have ids below it.
    is_read: bool = False  # Whether the drafter reads the new tokens though it makes no drafts.
    runs_layers: bool = True  # Otherwise it only ends a prompt, whose last row is in `hidden[0]`.

    @property
    def feeds_drafter(self) -> bool:
        return self.drafts > 0 or self.is_read


PassKind: TypeAlias = Prefill | Scoring | Step


class Decoder:
    def __init__(
        self,
        network: Network,
        draft: Network | MtpLayer | None,
        room: Room,
        suppressed: Iterable[int],
    ) -> None:
        """No text gets a token that is `suppressed`."""
        self._network, self.room, self.vocabulary = network, room, network.vocabulary
        self.memory = memory = Memory(network.states, room)
        self.sampler = Sampler(memory, self.vocabulary, room, suppressed)
        self.logits = room.device.empty((memory.step_rows, self.vocabulary), FLOAT32)
        self._costs: dict[PassKind, float] = {}
        self.drafter: Drafter
        if isinstance(draft, MtpLayer):
            self.drafter = MtpHead(draft, room, memory)
        else:
            self.drafter = DraftModel(draft, room) if draft else TextLookUp(self.vocabulary, room)
        # These passes are never run. They allocate the buffers that later ones borrow.
        self.hidden = network(Pass(memory, memory.rows))
        list(self.operations(Step(Filters(), drafts=1, runs_layers=False)))

    def operations(self, kind: PassKind) -> Iterator[Operation]:
        if isinstance(kind, Step):
            yield from self._step(kind)
        elif isinstance(kind, Scoring):
            yield from self._layers(kind.rows)
            yield from self.head(kind.rows, self.logits[: kind.rows])
        else:
            if kind.by_model:
                yield from self._layers(kind.rows)
            if kind.by_drafter:
                yield from self.drafter.read(self.hidden[: kind.rows])

    def cost(self, kind: PassKind) -> float:
        if kind not in self._costs:
            self._costs[kind] = predicted_cost(self.operations(kind))
        return self._costs[kind]

    def head(self, rows: int, logits: Array, sequences: int = 1) -> list[Operation]:
        """For as many of the pass's last rows as `logits` has."""
        p = Pass(self.memory, len(logits) // sequences, sequences)
        self._network.logits(p, self.hidden[rows - len(logits) : rows], logits)
        return p.operations

    def _layers(self, tokens: int, sequences: int = 1, is_skewed: bool = False) -> list[Operation]:
        self._network(p := Pass(self.memory, tokens, sequences, is_skewed=is_skewed))
        return p.operations

    def _step(self, step: Step) -> Iterator[Operation]:
        drafter, sequences, tokens = self.drafter, step.sequences, 1 + step.checks
        logits, hidden = (
            self.logits[: sequences * tokens],
            self.hidden[: min(tokens, drafter.most_rows)],
        )
        if step.runs_layers:
            yield from self._layers(tokens, sequences, step.is_skewed)
        yield from self.head(len(logits), logits, sequences)
        follower: dict[str, Any] = {}
        if step.feeds_drafter:
            follower = {
                "follower": tuple(drafter.memory.input.of(1, len(hidden))),
                "follower_lag": drafter.lag,
                "follower_vocabulary": drafter.vocabulary,
            }
        input, logits = (
            self.memory.input.of(sequences, tokens),
            logits.reshape(sequences, tokens, -1),
        )
        yield from self.sampler.sample(logits, input, step.filters, **follower)
        if step.drafts:
            among = step.among or drafter.vocabulary
            yield from drafter.draft(hidden, step.drafts, among, self.sampler, step.filters)
        elif step.is_read:
            yield from drafter.read(hidden)
