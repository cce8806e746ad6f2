"""Runs one workload in the trainer or in a PyTorch variant, and times it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from bench.idx import write_split
from bench.workloads import ADAM_LR, HIDDEN_SIZES, LR, MEAN, MOMENTUM, STDDEV, WORKLOADS, Workload

TIME_LIMIT = 420
CAPTURED = "replay as one CUDA graph"
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def torchrun(ranks: int) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def verdict(ratio: float, target: float | None) -> str:
    return f"{ratio:.2f}x" + (
        f" (target {target:g}x: {'met' if ratio >= target else 'MISSED'})" if target else ""
    )


@dataclass(frozen=True)
class Setup:
    device: str
    name: str
    ranks: int
    datadir: Path
    members: int = 1
    flags: dict[str, object] = field(default_factory=dict)  # for the trainer
    shortened: int = 1  # divides the steps

    @property
    def work(self) -> Workload:
        return WORKLOADS[self.device][self.name]

    def trainer_command(self, folder: Path, steps: int) -> list[str]:
        work = self.work
        flags: dict[str, object] = {
            "mode": "train", "device": self.device, "model": work.model, "model_dir": folder,
            "batch_size": work.batch, "drop_last": True, "lr": LR,
            "momentum": MOMENTUM, "train_steps": steps, "log_steps": work.warmup,
            "checkpoint_interval": steps, "mixed_precision_dtype": "bfloat16" if work.bfloat16 else "none",
        }  # fmt: skip
        flags |= {"tf32": True} if self.device == "cuda" else {}  # as the tuned peers have it
        flags |= {"datadir": self.datadir, "image_size": work.size, "channels": work.channels}
        flags |= {"num_classes": work.classes, "mean": MEAN, "stddev": STDDEV}
        if work.model != "mnist":
            widths = ",".join(map(str, HIDDEN_SIZES))
            flags |= {"hidden_sizes": widths} if work.model == "mlp" else {"stem": work.stem}
        flags |= {"optimizer": "adam", "momentum": 0, "lr": ADAM_LR} if work.adam else {}
        flags |= {"lr": ",".join([str(flags["lr"])] * self.members)} | self.flags
        return [
            "mpirun",
            "-np",
            str(self.ranks),
            "trainer",
            *(f"--{key}={value}" for key, value in flags.items()),
        ]

    def torchrun_command(self, variant: str, folder: Path, steps: int) -> list[str]:
        script = [
            "-m",
            "bench.ddp",
            self.device,
            self.name,
            variant,
            self.datadir,
            folder / "metrics.jsonl",
            steps,
        ]
        return [*torchrun(self.ranks), *map(str, script), f"--members={self.members}"]

    def environment(self, variant: str) -> dict[str, str]:
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if variant != "trainer":
            # The same cores as the trainer takes; torchrun's own default is one thread.
            environment["OMP_NUM_THREADS"] = str(
                physical_cores() // self.ranks or 1 if self.device == "cpu" else 1
            )
        return environment | ({} if variant in ("trainer", "usual") else TUNED_ALLOCATOR)


@dataclass(frozen=True)
class Timing:
    seconds_at: dict[int, float]  # from the launch, by step
    peak_megabytes: float  # of the largest process


def physical_cores() -> int:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})


def run_once(setup: Setup, variant: str, steps: int) -> Timing:
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        folder = Path(name)
        own = variant == "trainer"
        command = (
            setup.trainer_command(folder, steps) if own else setup.torchrun_command(variant, folder, steps)
        )
        launched = time.time()
        process = subprocess.Popen(
            ["timeout", "-k5", str(TIME_LIMIT), *command],
            env=setup.environment(variant),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
        if process.returncode != 0:
            raise SystemExit(f"{' '.join(command)} exited {process.returncode}:\n{output[-4000:]}")
        if own and setup.device == "cuda" and steps > setup.work.warmup and CAPTURED not in output:
            raise SystemExit(f"{' '.join(command)} did not capture its step:\n{output[-4000:]}")
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return Timing({line["step"]: line["time"] - launched for line in lines}, usage.ru_maxrss / 1024)


@dataclass(frozen=True)
class Speed:
    rate: float  # samples x members a second
    peak_megabytes: float


def measure_rounds(setup: Setup, variant: str, rounds: int) -> list[Speed]:
    """One run, whose steps after the warm-up are cut into rounds."""
    work = setup.work
    steps = max(work.warmup, work.steps // (setup.shortened * setup.members))
    timing = run_once(setup, variant, work.warmup + rounds * steps)
    times = [timing.seconds_at[work.warmup + done * steps] for done in range(rounds + 1)]
    samples = steps * work.batch * setup.ranks * setup.members
    return [Speed(samples / (end - begin), timing.peak_megabytes) for begin, end in pairwise(times)]


def measure(setup: Setup, variant: str) -> Speed:
    return measure_rounds(setup, variant, 1)[0]


def train(folder: Path, ranks: int = 2, **flags: object) -> list[dict[str, Any]]:
    """A whole run of the trainer. Returns the lines of its metrics.jsonl."""
    arguments = [f"--{name}={value}" for name, value in (flags | {"model_dir": folder}).items()]
    command = ["mpirun", "-np", str(ranks), "trainer", *arguments]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, timeout=3600)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def real_data(name: str) -> Path:
    folder = Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset")) / name
    if not folder.exists():
        raise SystemExit(f"this benchmark needs {name}: set LOCKSTEP_TEST_DATA to the folder that holds it")
    return folder


def data_for(work: Workload, scratch: Path) -> Path:
    """Real MNIST where it is at hand. Noise of the same shape takes the same time."""
    real = Path(os.environ.get("LOCKSTEP_TEST_DATA", scratch)) / "mnist"
    if work.model == "mnist" and real.is_dir():
        return real
    random = np.random.default_rng(0)
    shape = (work.samples, work.size, work.size) + ((3,) if work.channels == 3 else ())
    write_split(
        scratch,
        "train",
        random.integers(256, size=shape, dtype=np.uint8),
        random.integers(10, size=work.samples),
    )
    return scratch
