"""All-reduce between two ranks of one host, beside Gloo and a plain copy."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

from bench.throughput import TUNED_ALLOCATOR, torchrun, verdict

SIZES = {88_000: (500, 20.0), 45_000_000: (21, 2.5)}  # bytes: repeats, and the target against Gloo


def seconds_of(command: list[str]) -> float:
    environment = os.environ | TUNED_ALLOCATOR | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return float(subprocess.check_output(command, env=environment, timeout=300))


def report(repeats: int) -> None:
    print(f"\nall-reduce on 2 ranks, in ms; median of {repeats} medians")
    print(f"{'bytes':>10}{'ours':>9}{'MPI':>9}{'Gloo':>9}{'a copy':>9}  against Gloo")
    for size, (count, target) in SIZES.items():
        ours = ["mpirun", "-np", "2", "bench_all_reduce", str(size), str(count)]
        peer = [*torchrun(2), "-m", "bench.all_reduce", str(size), str(count)]
        commands = [ours, [*ours, "mpi"], [*peer, "gloo"], [*peer, "copy"]]
        rounds = [[seconds_of(command) for command in commands] for _ in range(repeats)]
        times = [1000 * median(column) for column in zip(*rounds, strict=True)]
        print(f"{size:>10}{''.join(f'{t:>9.3f}' for t in times)}  {verdict(times[2] / times[0], target)}")


def peer(size: int, count: int, kind: str) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    values, other = torch.zeros(size // 4), torch.zeros(size // 4)
    action: Callable[[], object] = (
        (lambda: dist.all_reduce(values)) if kind == "gloo" else (lambda: other.copy_(values))
    )
    times = []
    for _ in range(count):
        dist.barrier()
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    if dist.get_rank() == 0:
        print(median(times), flush=True)
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


if __name__ == "__main__":
    peer(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
