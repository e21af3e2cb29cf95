"""A gated MLP and a mixture of experts across several GPUs, each with one all-reduce through NCCL.

    pip install ".[cuda13]" nvidia-nccl-cu13
    python examples/tensor_parallel.py --ranks 2
    python examples/tensor_parallel.py --ranks 4 --one-gpu

Each rank works out its share of a layer's result, and the shares then only need adding up.

This has run with ranks that share one GPU, and not yet on several GPUs.
"""

import argparse
import multiprocessing
import os
import sys
from typing import NamedTuple

import numpy as np

import cuqmv

WIDTH, HIDDEN, TOKENS = 1024, 4096, 4
EXPERTS, EXPERT_HIDDEN, TOP_K = 8, 256, 2


class Mlp(NamedTuple):
    gate_up: cuqmv.FusedWeight
    down: cuqmv.QuantizedWeight

    def share(self, rank, ranks, device):
        """Gate and up are cut along N, so each rank computes its own slice of the hidden
        activations. Down is cut along K, so that it takes just that slice."""
        gate_up, down = self.gate_up.shard(0, rank, ranks), self.down.shard(1, rank, ranks)
        return Mlp(gate_up.to(device), down.to(device))

    def __call__(self, x, xp):
        return cuqmv.linear(cuqmv.glu(x, self.gate_up), self.down)


class Mixture(NamedTuple):
    router: np.ndarray
    gate_up: cuqmv.FusedWeight
    down: cuqmv.QuantizedWeight
    first: int = 0  # The router's number for the first of these experts.

    def share(self, rank, ranks, device):
        """Each rank holds some whole experts, and all of the router."""
        count = self.down.shape[0] // ranks
        own = slice(rank * count, (rank + 1) * count)
        gate, up, down = (w[own].to(device) for w in (*self.gate_up.parts, self.down))
        return Mixture(self.router, cuqmv.fuse(gate, up), down, own.start)

    def __call__(self, x, xp):
        """Every rank makes the same choice. The others' experts become -1, which adds nothing."""
        ids, weights = cuqmv.route(x, xp.asarray(self.router), TOP_K)
        ids = ids - self.first
        own_ids = xp.where((ids >= 0) & (ids < self.down.shape[0]), ids, -1)
        return cuqmv.moe(x, self.gate_up, self.down, own_ids, weights)


def make_layers(width=WIDTH, hidden=HIDDEN):
    random = np.random.default_rng(0)

    def matrices(*experts, hidden):
        gate, up, down = (
            cuqmv.quantize(random.normal(0, 0.03, (*experts, *shape)), "q4_k")
            for shape in [(hidden, width), (hidden, width), (width, hidden)]
        )
        return cuqmv.fuse(gate, up), down

    router = random.normal(0, 0.03, (EXPERTS, width)).astype(np.float16)
    return {
        "MLP": Mlp(*matrices(hidden=hidden)),
        "mixture": Mixture(router, *matrices(EXPERTS, hidden=EXPERT_HIDDEN)),
    }


def run_rank(rank, options, layers, x):
    if options.one_gpu:
        # NCCL refuses two ranks on one GPU of one host. These pose as hosts, and meet on loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    import cupy
    from cupyx.distributed import init_process_group

    ranks, count = options.ranks, cupy.cuda.runtime.getDeviceCount()
    if ranks > count and not options.one_gpu:
        sys.exit(f"--ranks is {ranks}, but without --one-gpu each needs a GPU; there are {count}")
    cupy.cuda.Device(0 if options.one_gpu else rank).use()
    shares = {name: layer.share(rank, ranks, "cuda") for name, layer in layers.items()}
    group = init_process_group(ranks, rank, port=options.port)
    try:
        for name, share in shares.items():
            y = share(cupy.asarray(x), cupy)
            y = y.astype(np.float32)  # So that the sum over ranks is rounded only once.
            group.all_reduce(y, y)
            snr = cuqmv.testing.snr_db(y, layers[name](x, np))
            print(f"rank {rank} of {ranks}: {snr:.1f} dB against the whole {name} on the CPU")
    finally:
        group.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1, choices=[1, 2, 4, 8], help="GPUs to use")
    parser.add_argument("--one-gpu", action="store_true", help="let all ranks share the first GPU")
    parser.add_argument("--port", type=int, default=13333, help="where the ranks meet")
    options = parser.parse_args()
    x = np.random.default_rng(1).standard_normal((TOKENS, WIDTH)).astype(np.float16)

    # cupyx.distributed needs fork, which is safe as long as this process has not used CUDA.
    multiprocessing.set_start_method("fork")
    shared = options, make_layers(), x
    workers = [
        multiprocessing.Process(target=run_rank, args=(r, *shared)) for r in range(options.ranks)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return any(worker.exitcode for worker in workers)


if __name__ == "__main__":
    sys.exit(main())
