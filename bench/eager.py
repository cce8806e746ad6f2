"""Eager steps through lockstep.fit, beside tuned DDP on the same model and the same Dataset.

Each side is a process of its own: `python -m bench.eager SIDE MODEL FOLDER`.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.families import NAMES
from bench.throughput import TUNED_ALLOCATOR
from bench.workloads import ADAM_LR

RANKS = 2
MODELS = ("mlp", *NAMES)


def steps_of(name: str) -> tuple[int, int]:
    """Returns the steps that warm up, and all steps."""
    return (100, 1100) if name == "mlp" else (3, 9)


def work_of(name: str) -> tuple[Any, list[dict[str, Any]], int]:
    """Returns the model, the samples, and a rank's batch size."""
    import torch
    from torch import nn

    from bench.family_models import FAMILIES

    class Mlp(nn.Sequential):
        def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": nn.functional.cross_entropy(super().forward(x), labels)}

    torch.manual_seed(0)
    if name == "mlp":
        model = Mlp(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
        batch, fields = 32, {"x": torch.randn(6400, 64), "labels": torch.randint(10, (6400,))}
    else:
        family = FAMILIES[name]
        model, batch = family.model().to(memory_format=torch.channels_last), family.batch
        fields = family.samples(4 * RANKS * batch)
    samples = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    # One epoch outlasts the run, since fit would save at its end and the DDP script does not.
    return model, samples * (steps_of(name)[1] * RANKS * batch // len(samples) + 1), batch


class Recorder:
    """Writes when a rank's steps have ended, and its memory: its own peak, and what its data processes
    hold alone."""

    def __init__(self, name: str, folder: Path) -> None:
        self.warmup, self.last = steps_of(name)
        self.folder, self.caller = folder, os.getpid()

    def __call__(self, step: Any, model: Any = None) -> None:
        self.after(step.number + 1)

    def after(self, steps: int) -> None:
        import psutil

        if steps in (1, self.warmup, self.last):
            now, memory = time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            if steps == self.last:  # fit forks them from its caller, whose other child is the launcher.
                caller = psutil.Process(self.caller)
                forks = [one for one in caller.children(recursive=True) if one.cmdline() == caller.cmdline()]
                memory += sum(one.memory_full_info().uss for one in forks) // RANKS
            (self.folder / f"{steps}-{os.getpid()}.json").write_text(json.dumps([now, memory]))


def with_fit(name: str, folder: Path) -> None:
    import lockstep

    model, data, batch = work_of(name)
    (folder / "began").write_text(str(time.time()))
    lockstep.fit(
        model,
        data,
        callbacks=[Recorder(name, folder)],
        nproc=RANKS,
        model_dir=folder / "run",
        optimizer="adamw",
        lr=ADAM_LR,
        batch_size=batch,
        train_steps=steps_of(name)[1],
    )


def with_ddp(name: str, folder: Path) -> None:
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    model, data, batch = work_of(name)
    model = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    optimizer = torch.optim.AdamW(model.parameters(), ADAM_LR, weight_decay=0, fused=True)
    loader, recorder = DataLoader(data, batch, sampler=DistributedSampler(data)), Recorder(name, folder)
    for steps, batch in zip(range(1, recorder.last + 1), loader, strict=False):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
        recorder.after(steps)
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit.


def measure(side: str, name: str) -> tuple[float, float, float]:
    """Returns a step's milliseconds, the largest rank's MB, and the seconds from the launch to the first
    step's end."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as scratch:
        folder, (warmup, last) = Path(scratch), steps_of(name)
        (folder / "began").write_text(str(time.time()))
        command = [sys.executable, *torchrun * (side == "ddp"), "-m", "bench.eager", side, name, scratch]
        variables = os.environ | TUNED_ALLOCATOR if side == "ddp" else None
        subprocess.run(command, check=True, capture_output=True, timeout=900, env=variables)
        first, warm, end = (
            [max(column) for column in zip(*(json.loads(path.read_text()) for path in paths), strict=True)]
            for paths in (folder.glob(f"{steps}-*.json") for steps in (1, warmup, last))
        )
        began = float((folder / "began").read_text())
    return 1000 * (end[0] - warm[0]) / (last - warmup), end[1] / 1e6, first[0] - began


def report(repeats: int, names: list[str]) -> None:
    print(f"{'fit / DDP':<12}{'ms a step':>20}{'MB a rank':>20}{'s to first step':>20}")
    for name in names:
        rounds: dict[str, list[tuple[float, float, float]]] = {"fit": [], "ddp": []}
        for number in range(repeats):
            for side in list(rounds)[:: (-1) ** number]:  # Shared cores drift, so the sides take turns.
                rounds[side].append(measure(side, name))
        ours, theirs = (map(statistics.median, zip(*results, strict=True)) for results in rounds.values())
        cells = [f"{one:.4g} / {other:.4g}" for one, other in zip(ours, theirs, strict=True)]
        print(f"{name:<12}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


if __name__ == "__main__":
    (with_ddp if sys.argv[1] == "ddp" else with_fit)(sys.argv[2], Path(sys.argv[3]))
