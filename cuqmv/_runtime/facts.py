"""What the planner knows of a GPU."""

from typing import NamedTuple


class Override(NamedTuple):
    """How tests and benchmarks force a plan or a build."""

    rank: int = 0  # Among the plans by cost. Beyond the last, it is the last.
    batch_rank: int | None = None  # If given, likewise among the sizes of experts' batches.
    racecheck: bool = False  # See kReleasingLanes in kernels_cu/pipeline/pipeline.cuh.


class Facts(NamedTuple):
    capability: int  # 90 for sm_90.
    processors: int  # SMs
    clusters: tuple[int, ...]  # How many of 2, 3 and more SMs fit. It differs from chip to chip.
    shared_bytes: int  # The most that one block may have.
    peak_bytes_per_ns: float  # Of the memory, by its clock and its bus.
    pdl: bool  # Whether a kernel may start before the one ahead of it ends, if the card can.
    wgmma: bool  # Whether the card has it, and NVRTC can compile it.
    override: Override = Override()

    @property
    def is_hopper_or_later(self) -> bool:
        """Whether it has TMA, clusters and PDL."""
        return self.capability >= 90

    @property
    def card(self) -> str:
        """The struct in kernels_cu/pipeline/cards.cuh."""
        return "Hopper" if self.is_hopper_or_later else "Ampere"

    @property
    def macros(self) -> tuple[str, ...]:
        """The compiler's options that select this card's branches in the kernels."""
        arch = f"-DCUQMV_ARCH={10 * self.capability}"
        return (arch, "-DCUQMV_RACECHECK") if self.override.racecheck else (arch,)

    @property
    def uses_pdl(self) -> bool:
        return self.pdl and self.is_hopper_or_later

    def room(self, cluster: int) -> int:
        """How many clusters of this size fit at once, with one block to an SM."""
        if cluster == 1:
            return self.processors
        return self.clusters[cluster - 2] if self.is_hopper_or_later else 0
