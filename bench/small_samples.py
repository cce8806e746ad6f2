"""Data that costs more to load than to train on, through lockstep.fit and beside PyTorch.

tabular: an MLP on a TensorDataset, beside a tuned loop that slices its tensors, on 1 and 2 ranks.
stream: a small model on an IterableDataset that parses JSON lines, beside a DataLoader with as many workers.

Each side is a process of its own: python -m bench.small_samples SIDE WORK RANKS FOLDER
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.throughput import TUNED_ALLOCATOR
from bench.workloads import ADAM_LR

FEATURES, CLASSES, BATCH, WORKERS = 54, 7, 256, 2
STEPS = {"tabular": (500, 2500), "stream": (50, 450)}  # The first number of steps warm up.
ROWS = 700_000  # The run ends before an epoch does on one rank.
RACES = (("tabular", 1), ("tabular", 2), ("stream", 1))


def work_of(work: str, ranks: int) -> tuple[Any, Any]:
    import torch
    from torch import nn
    from torch.utils.data import IterableDataset, TensorDataset, get_worker_info

    class Lines(IterableDataset[Any]):
        def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
            info = get_worker_info()
            for number in range(info.id, 1 << 40, info.num_workers):
                yield torch.tensor(json.loads(lines[number % len(lines)])), number % CLASSES

    torch.manual_seed(0)
    lines = [json.dumps(row) for row in torch.randn(1000, FEATURES).tolist()]
    model = nn.Sequential(
        nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, CLASSES)
    )
    if work == "stream":
        return model, Lines()
    return model, TensorDataset(torch.randn(ROWS * ranks, FEATURES), torch.randint(CLASSES, (ROWS * ranks,)))


def with_fit(work: str, ranks: int, folder: Path) -> list[float]:
    import lockstep

    (model, data), (warmup, last) = work_of(work, ranks), STEPS[work]
    run = lockstep.fit(
        model,
        data,
        nproc=ranks,
        model_dir=folder / "run",
        optimizer="adamw",
        lr=ADAM_LR,
        batch_size=BATCH,
        train_steps=last,
        log_steps=warmup,
        streams=WORKERS if work == "stream" else None,
    )
    return [line["time"] for line in run.history if line["step"] in (warmup, last)]


def with_pytorch(work: str, ranks: int, folder: Path) -> list[float]:
    import torch
    import torch.distributed as dist

    (model, data), times = work_of(work, ranks), []
    if ranks > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), ADAM_LR, weight_decay=0, fused=True)
    if work == "stream":
        batches = iter(torch.utils.data.DataLoader(data, BATCH, num_workers=WORKERS))
    else:
        order = torch.randperm(len(data))[dist.get_rank() if ranks > 1 else 0 :: ranks]
        batches = ([tensor.index_select(0, ids) for tensor in data.tensors] for ids in order.split(BATCH))
    for step, (x, y) in zip(range(1, STEPS[work][1] + 1), batches, strict=False):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step in STEPS[work]:
            times.append(time.time())
    if ranks > 1:
        dist.barrier()
    return times


def rate_of(side: str, work: str, ranks: int) -> float:
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    launcher, variables = (
        (torchrun * (ranks > 1), os.environ | TUNED_ALLOCATOR) if side == "pytorch" else ([], None)
    )
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, "-m", "bench.small_samples", side, work, str(ranks), folder]
        subprocess.run(command, check=True, capture_output=True, timeout=900, env=variables)
        began, ended = json.loads(next(Path(folder).glob("times-*")).read_text())
    return (STEPS[work][1] - STEPS[work][0]) * BATCH * ranks / (ended - began)


def report(repeats: int) -> None:
    print(f"{'samples a second':<20}{'fit':>10}{'PyTorch':>10}{'ratio':>8}")
    for work, ranks in RACES:
        rounds: dict[str, list[float]] = {"fit": [], "pytorch": []}
        for number in range(repeats):
            for side in list(rounds)[:: (-1) ** number]:  # Shared cores drift, so the sides take turns.
                rounds[side].append(rate_of(side, work, ranks))
        ours, theirs = map(statistics.median, rounds.values())
        print(f"{f'{work} on {ranks}':<20}{ours:>10,.0f}{theirs:>10,.0f}{ours / theirs:>8.2f}", flush=True)


if __name__ == "__main__":
    side, work, ranks, folder = sys.argv[1:]
    times = (with_fit if side == "fit" else with_pytorch)(work, int(ranks), Path(folder))
    Path(folder, f"times-{os.getpid()}").write_text(json.dumps(times))
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit.
