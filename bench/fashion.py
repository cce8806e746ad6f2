"""The fashion preset beside the same recipe in tuned DDP: seconds to 93% on Fashion-MNIST's test set."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.throughput import TUNED_ALLOCATOR, torchrun, train, verdict

DATA = Path("/usr/share/datasets/fashion-mnist")
TARGET = 93


class Result(NamedTuple):
    accuracy: float
    seconds: float  # from the launch to the evaluation's end
    seconds_after_first_step: float  # which leaves out starting and compiling


def result_of(accuracy: float, launched: float, first_step: float, evaluated: float) -> Result:
    return Result(accuracy, evaluated - launched, evaluated - first_step)


def ours(folder: Path, seed: int) -> Result:
    launched = time.time()
    lines = train(folder, 2, experiment="fashion", device="cpu", datadir=DATA, seed=seed, log_steps=1)
    return result_of(lines[-1]["accuracy"], launched, lines[0]["time"], lines[-1]["time"])


def theirs(folder: Path, variant: str) -> Result:
    """Takes the recipe from the trainer's run in `folder`."""
    script = ["-m", "bench.fashion_ddp", str(folder / "params.yaml"), str(folder / "peer.json"), variant]
    variables = os.environ | TUNED_ALLOCATOR | {"GLOO_SOCKET_IFNAME": "lo"}
    launched = time.time()
    subprocess.run([*torchrun(2), *script], env=variables, check=True, capture_output=True, timeout=1800)
    return result_of(launched=launched, **json.loads((folder / "peer.json").read_text()))


def report(repeats: int) -> None:
    if not DATA.is_dir():
        raise SystemExit("this benchmark needs Debian's dataset-fashion-mnist")
    print("\nfashion: test accuracy, and seconds from the launch and from the first step")
    results: dict[str, list[Result]] = {"trainer": [], "tuned": [], "compiled": []}
    for seed in range(1, repeats + 1):
        with tempfile.TemporaryDirectory() as name:
            for variant, found in results.items():
                found.append(ours(Path(name), seed) if variant == "trainer" else theirs(Path(name), variant))
                print(
                    "  seed {}  {:<10}{:.2f}%{:>8.1f}{:>8.1f}".format(seed, variant, *found[-1]), flush=True
                )
    for variant, found in results.items():
        reached = sum(result.accuracy >= TARGET for result in found)
        print(f"{variant} reached {TARGET}% with {reached} of {repeats} seeds")
    for field in Result._fields[1:]:
        own, *peers = (median(getattr(result, field) for result in found) for found in results.values())
        print(f"{field.replace('_', ' ')}, against hand-tuned: {verdict(min(peers) / own, None)}")
