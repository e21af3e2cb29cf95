"""A gated MLP across several GPUs, with one all-reduce through NCCL.

    pip install ".[cuda13]" nvidia-nccl-cu13
    python examples/tensor_parallel.py --ranks 2

Gate and up are cut along N, so each rank computes its own slice of the hidden activations. Down is
cut along K, so that it takes just that slice. The ranks' results then only need adding up.

This has run with one rank, and not yet on several GPUs.
"""

import argparse
import multiprocessing
import sys

import numpy as np

import cuqmv

WIDTH, HIDDEN, TOKENS = 1024, 4096, 4


def run_rank(rank, ranks, port, gate_up, down, x):
    import cupy
    from cupyx.distributed import init_process_group

    if ranks > (count := cupy.cuda.runtime.getDeviceCount()):
        sys.exit(f"--ranks is {ranks}, but each needs a GPU of its own, and there are {count}")
    cupy.cuda.Device(rank).use()
    own_gate_up = gate_up.shard(0, rank, ranks).to("cuda")
    own_down = down.shard(1, rank, ranks).to("cuda")
    group = init_process_group(ranks, rank, port=port)
    try:
        y = cuqmv.linear(cuqmv.glu(cupy.asarray(x), own_gate_up), own_down)
        y = y.astype(np.float32)  # So that the sum over ranks is rounded only once.
        group.all_reduce(y, y)
        snr = cuqmv.testing.snr_db(y, cuqmv.linear(cuqmv.glu(x, gate_up), down))
        print(f"rank {rank} of {ranks}: {snr:.1f} dB against the whole MLP on the CPU")
    finally:
        group.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1, choices=[1, 2, 4, 8], help="GPUs to use")
    parser.add_argument("--port", type=int, default=13333, help="where the ranks meet")
    options = parser.parse_args()

    random = np.random.default_rng(0)
    gate, up, down = (
        cuqmv.quantize(random.normal(0, 0.03, shape), "q4_k")
        for shape in [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    )
    x = random.standard_normal((TOKENS, WIDTH)).astype(np.float16)

    # cupyx.distributed needs fork, which is safe as long as this process has not used CUDA.
    multiprocessing.set_start_method("fork")
    shared = options.ranks, options.port, cuqmv.fuse(gate, up), down, x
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
