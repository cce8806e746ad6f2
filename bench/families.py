"""Imported models of today's families: the trainer beside tuned and compiled DDP, and where its time goes."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from bench.throughput import TUNED_ALLOCATOR, physical_cores, torchrun, verdict
from bench.workloads import ADAM_LR

NAMES = ("resnet", "depthwise", "convnext", "vit", "decoder", "bert", "unet", "excitation")
RANKS, WARMUP, STEPS = 2, 3, 8
LEAST_TARGET, MEAN_TARGET = 1.3, 1.5
SIDES: dict[str, dict[str, object] | None] = {  # the trainer's flags, or None for PyTorch
    "trainer": {},
    "no own kernels": {"own_kernels": False},
    "tuned": None,
    "compiled": None,
}
PRODUCT_RATE = """
import timeit, torch
a, b = torch.randn(2, 1024, 1024)
print(2 * 1024**3 / min(timeit.repeat(lambda: a @ b, number=1, repeat=50)))
"""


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


def trainer_command(folder: Path, flags: dict[str, object]) -> list[str]:
    settings = {
        "mode": "train", "device": "cpu", "model": folder / "model.pt2", "datadir": folder / "data",
        "model_dir": folder / "run", "batch_size": json.loads((folder / "about.json").read_text())["batch"],
        "optimizer": "adamw", "momentum": 0, "lr": ADAM_LR, "train_steps": WARMUP + STEPS, "log_steps": 1,
        "checkpoint_interval": WARMUP + STEPS, "task": "custom",
    }  # fmt: skip
    return ["mpirun", "-np", str(RANKS), "trainer", *(f"--{k}={v}" for k, v in (settings | flags).items())]


def seconds_a_step(folder: Path, side: str, **more_flags: object) -> float:
    """The median step of one run."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    if (flags := SIDES[side]) is not None:
        run(trainer_command(folder, flags | more_flags))
    else:
        (folder / "run").mkdir()
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(physical_cores() // RANKS or 1)}
        script = ["-m", "bench.family_peer", side, folder.name, str(folder), str(WARMUP + STEPS)]
        run([*torchrun(RANKS), *script], variables | TUNED_ALLOCATOR)
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    times = {line["step"]: line["time"] for line in lines}
    return float(median(times[step + 1] - times[step] for step in range(WARMUP, WARMUP + STEPS)))


def short_name(span: str) -> str:
    """Without a fused chain's number, and without autograd's wrapping."""
    if node := re.search(r"(\w+?)(Node|::Function)?>$", span):
        return f"{node[1]} backward"
    return re.sub(r"^.* |\.\d+$", "", span)


def profile(folder: Path) -> Counter[str]:
    """Rank 0's seconds a step, by outermost operator. What lies outside any goes to the step's phase."""
    seconds_a_step(folder, "trainer", profile_step=WARMUP + 1, profile_steps=2, profile_operators=True)
    events = json.loads((folder / "run" / f"profile-step-{WARMUP + 1}.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X" and event["pid"] == 0]
    seconds: Counter[str] = Counter()
    enclosing: list[dict[str, Any]] = []
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        enclosing = [outer for outer in enclosing if span["ts"] < outer["ts"] + outer["dur"]]
        if len(enclosing) < 2:
            seconds[short_name(span["name"])] += span["dur"] / 2e6
        if len(enclosing) == 1:
            seconds[short_name(enclosing[0]["name"])] -= span["dur"] / 2e6
        enclosing.append(span)
    return seconds


def compare(folder: Path, repeats: int, product_rate: float) -> float:
    about = json.loads((folder / "about.json").read_text())
    print(f"\n{about['title']}; {RANKS} x batch {about['batch']}, median of {repeats}", flush=True)
    # Shared cores drift, so the sides take turns.
    rounds = [{side: seconds_a_step(folder, side) for side in SIDES} for _ in range(repeats)]
    rates = {side: RANKS * about["batch"] / median(times[side] for times in rounds) for side in SIDES}
    for side, rate in rates.items():
        share = rate * about["flops"] / product_rate
        print(f"  {side:<16}{rate:8.1f} samples/s{share:6.0%} of the product rate")
    ratio = rates["trainer"] / max(rates["tuned"], rates["compiled"])
    print(f"  against hand-tuned: {verdict(ratio, LEAST_TARGET)}")
    seconds = profile(folder)
    for name, part in seconds.most_common(10):
        print(f"  {part / seconds.total():6.1%} {name}", flush=True)
    return float(ratio)


def report(repeats: int, names: list[str]) -> None:
    product_rate = physical_cores() * float(
        run([sys.executable, "-c", PRODUCT_RATE], {"OMP_NUM_THREADS": "1"})
    )
    print(f"LibTorch multiplies large matrices at {product_rate / 1e9:.0f} GFLOP/s on these cores")
    ratios = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, name)
            folder.mkdir()
            run([sys.executable, "-m", "bench.family_peer", "export", name, str(folder)])
            ratios.append(compare(folder, repeats, product_rate))
    print(f"\ngeometric mean: {verdict(geometric_mean(ratios), MEAN_TARGET)}")
