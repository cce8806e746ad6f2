"""lockstep.fit on a PyTorch Dataset, beside tuned DDP with a DataLoader, and the trainer's own loader.

Each side is a process of its own: `python -m bench.fit SIDE WORKLOAD FOLDER`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.idx import read_split, write_split
from bench.throughput import TUNED_ALLOCATOR

RANKS, LR, MOMENTUM = 2, 0.01, 0.9


@dataclass(frozen=True)
class Work:
    summary: str
    shape: tuple[int, ...]
    batch: int  # for each rank
    warmup: int
    steps: int
    sides: tuple[str, ...]


WORKS = {
    "mnist": Work(
        "MNIST network, where Python's loading is the limit", (28, 28), 128, 20, 140, ("fit", "ddp")
    ),
    "resnet18": Work(
        "CIFAR ResNet-18, where it is not", (32, 32, 3), 32, 3, 23, ("fit", "own", "ddp", "resumed")
    ),
}


def model_and_data(name: str, folder: Path) -> tuple[Any, Any]:
    from bench import models
    from bench.ddp import PillowImages

    images, labels = read_split(folder, "train")
    data = PillowImages(np.array(images).reshape(-1, *WORKS[name].shape), np.array(labels))
    return (models.MnistNetwork() if name == "mnist" else models.resnet(name, "cifar", 10)), data


def with_fit(side: str, name: str, folder: Path) -> None:
    import lockstep

    model, data = model_and_data(name, folder)
    work = WORKS[name]
    print(json.dumps({"step": 0, "time": time.time()}), file=sys.stderr)
    lockstep.fit(
        model,
        folder if side == "own" else data,
        on_event=lambda line: print(json.dumps(line), file=sys.stderr),
        nproc=RANKS,
        model_dir=folder / ("own" if side == "own" else "fit"),
        mode="train",
        engine="graph",
        image_size=work.shape[0] if side == "own" else None,
        lr=LR,
        momentum=MOMENTUM,
        batch_size=work.batch,
        train_steps=work.steps + (side == "resumed"),
        log_steps=1,
    )


def with_ddp(name: str, folder: Path) -> None:
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    model, data = model_and_data(name, folder)
    work = WORKS[name]
    model = torch.nn.parallel.DistributedDataParallel(
        model.to(memory_format=torch.channels_last), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=True)
    for step, (x, y) in enumerate(
        DataLoader(data, work.batch, sampler=DistributedSampler(data), num_workers=1), start=1
    ):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            model(x.contiguous(memory_format=torch.channels_last)), y
        ).backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(json.dumps({"step": step, "time": time.time()}), file=sys.stderr, flush=True)
        if step == work.steps:
            break
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


def measure(side: str, name: str, folder: Path) -> tuple[float, float]:
    """Samples a second, and the seconds from the call or torchrun's launch to the first step's end."""
    work, began = WORKS[name], time.time()
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    command = [sys.executable, *torchrun * (side == "ddp"), "-m", "bench.fit", side, name, str(folder)]
    variables = os.environ | TUNED_ALLOCATOR if side == "ddp" else None
    output = subprocess.run(
        command, check=True, capture_output=True, text=True, timeout=900, env=variables
    ).stderr
    times = {
        line["step"]: line["time"]
        for line in (json.loads(row) for row in output.splitlines() if row.startswith("{"))
    }
    began = times.pop(0, began)
    if side == "resumed":
        return float("nan"), min(times.values()) - began
    return (work.steps - work.warmup) * work.batch * RANKS / (times[work.steps] - times[work.warmup]), times[
        1
    ] - began


def report(repeats: int) -> None:
    titles = {
        "fit": "fit",
        "ddp": "tuned DDP, DataLoader",
        "own": "fit, own loader",
        "resumed": "fit, resumed",
    }
    for name, work in WORKS.items():
        rounds: dict[str, list[tuple[float, float]]] = {side: [] for side in work.sides}
        for number in range(repeats):
            with tempfile.TemporaryDirectory() as scratch:
                random, count = np.random.default_rng(0), (work.steps + 8) * work.batch * RANKS
                images = random.integers(256, size=(count, *work.shape), dtype=np.uint8)
                write_split(Path(scratch), "train", images, random.integers(10, size=count))
                # Shared cores drift, so the first two take turns.
                for side in (*work.sides[:2][:: (-1) ** number], *work.sides[2:]):
                    rounds[side].append(measure(side, name, Path(scratch)))
        print(f"\n{work.summary}")
        for side, results in rounds.items():
            rate, first = map(statistics.median, zip(*results, strict=True))
            print(
                f"  {titles[side]:<22} {first:5.1f} s to the first step"
                + f" {rate:9.1f} samples/s" * (side != "resumed"),
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1] == "ddp":
        with_ddp(sys.argv[2], Path(sys.argv[3]))
    with_fit(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
