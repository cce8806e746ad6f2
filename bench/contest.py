"""An imported model, trained by the trainer and by PyTorch DDP in turn."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from bench.throughput import CAPTURED, TUNED_ALLOCATOR, physical_cores, torchrun
from bench.workloads import ADAM_LR

WARMUP = 3
SIDES: dict[str, dict[str, object] | None] = {  # the trainer's flags, or None for PyTorch
    "trainer": {},
    "no own kernels": {"own_kernels": False},
    "with --compile": {"compile": True, "python": sys.executable},
    "tuned": None,
    "compiled": None,
}


def run(command: list[str], variables: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        ["timeout", "-k5", "900", *command],
        env=os.environ | (variables or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(command)} exited {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout


@dataclass(frozen=True)
class Outcome:
    seconds_a_step: float  # the median
    losses: list[float]
    seconds_to_start: float  # from the launch to the first step's end


@dataclass(frozen=True)
class Contest:
    """One model, whose first weights and batches are the same for every side. A GPU takes bfloat16."""

    folder: Path
    name: str
    device: str = "cpu"
    ranks: int = 2
    steps: int = 8  # that are timed

    def peer_script(self, action: str) -> list[str]:
        words = [action, self.device, self.name, self.folder, self.ranks, WARMUP + self.steps]
        return ["-m", "bench.family_peer", *map(str, words)]

    def export(self) -> dict[str, Any]:
        run([sys.executable, *self.peer_script("export")])
        return self.about

    @property
    def about(self) -> dict[str, Any]:
        return json.loads((self.folder / "about.json").read_text())

    def trainer_command(self, flags: dict[str, object]) -> list[str]:
        folder, steps = self.folder, WARMUP + self.steps
        settings = {
            "mode": "train", "device": self.device, "model": folder / "model.pt2", "datadir": folder / "data",
            "model_dir": folder / "run", "cache_dir": folder, "batch_size": self.about["batch"],
            "optimizer": "adamw", "momentum": 0, "lr": ADAM_LR, "train_steps": steps, "log_steps": 1,
            "checkpoint_interval": steps, "task": "custom", "shuffle": False,
            "mixed_precision_dtype": "bfloat16" if self.device == "cuda" else "none", "tf32": True,
        }  # fmt: skip
        return [
            "mpirun",
            "-np",
            str(self.ranks),
            "trainer",
            *(f"--{k}={v}" for k, v in (settings | flags).items()),
        ]

    def run(self, side: str, **more_flags: object) -> Outcome:
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        launched = time.time()
        if (flags := SIDES[side]) is not None:
            output = run(self.trainer_command(flags | more_flags))
            if "--compile leaves to the interpreter" in output:
                raise SystemExit(f"{side} did not compile all blocks:\n{output[-4000:]}")
            if self.device == "cuda" and CAPTURED not in output:
                raise SystemExit(f"{side} did not capture its step:\n{output[-4000:]}")
        else:
            (self.folder / "run").mkdir()
            threads = physical_cores() // self.ranks or 1 if self.device == "cpu" else 1
            variables = {
                "GLOO_SOCKET_IFNAME": "lo",
                "NCCL_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": str(threads),
            }
            run([*torchrun(self.ranks), *self.peer_script(side)], variables | TUNED_ALLOCATOR)
        lines = list(map(json.loads, (self.folder / "run" / "metrics.jsonl").read_text().splitlines()))
        times = [line["time"] for line in lines]
        step = median(after - before for before, after in pairwise(times[WARMUP - 1 :]))
        return Outcome(step, [line["loss"] for line in lines], times[0] - launched)

    def rounds(self, sides: tuple[str, ...], repeats: int) -> dict[str, list[Outcome]]:
        print(
            f"\n{self.about['title']}; {self.ranks} x batch {self.about['batch']}, median of {repeats}",
            flush=True,
        )
        # Shared cores drift, so the sides take turns.
        turns = [{side: self.run(side) for side in sides} for _ in range(repeats)]
        return {side: [turn[side] for turn in turns] for side in sides}

    def rate(self, outcomes: list[Outcome]) -> float:
        return float(
            self.ranks * self.about["batch"] / median(outcome.seconds_a_step for outcome in outcomes)
        )
