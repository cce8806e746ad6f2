"""Samples a second, time to the first step and peak memory: the trainer and each PyTorch variant, in turn."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from bench.throughput import Setup, Speed, data_for, measure_rounds, run_once, verdict
from bench.workloads import WORKLOADS


def prepare(setups: list[Setup]) -> None:
    """For a GPU, fills Inductor's cache. The GPU idles meanwhile, so they all overlap.

    What fails here fails its own workload later, when that is measured.
    """
    with ThreadPoolExecutor(len(setups)) as pool:
        for setup in setups:
            if setup.device == "cuda":
                pool.submit(run_once, setup, "compiled", 1)


def compare(setup: Setup, repeats: int) -> None:
    work = setup.work
    speeds: dict[str, list[Speed]] = {variant: [] for variant in ("trainer", *work.variants)}
    starts: dict[str, list[float]] = {variant: [] for variant in speeds}
    title = f"{setup.name} on {setup.device}: {setup.ranks} x batch {work.batch}, {work.steps} steps"
    print(f"\n{title}, median of {repeats}", flush=True)
    # Shared cores drift, so there the variants take turns. A GPU is steady, and slow to start on.
    runs, rounds = (repeats, 1) if setup.device == "cpu" else (1, repeats)
    for _ in range(runs):
        for variant in speeds:
            measured = measure_rounds(setup, variant, rounds)
            speeds[variant] += measured
            if setup.name == "mnist" and variant != "compiled":
                starts[variant].append(run_once(setup, variant, 1).seconds_at[1])
            rates = "".join(f"{speed.rate:>12.1f}" for speed in measured)
            print(f"  {variant:<10}{rates} samples/s", flush=True)

    medians = {variant: median(speed.rate for speed in found) for variant, found in speeds.items()}
    print(f"{'':<10}{'samples/s':>10}{'first step':>12}{'MB per rank':>13}  the trainer is")
    for variant, rate in medians.items():
        start = f"{median(starts[variant]):.2f} s" if starts[variant] else ""
        peak = max(speed.peak_megabytes for speed in speeds[variant])
        ratio = verdict(medians["trainer"] / rate, work.targets.get(variant))
        print(f"{variant:<10}{rate:>10.1f}{start:>12}{peak:>13.0f}  {ratio}")
    ratio = verdict(
        medians["trainer"] / max(medians["tuned"], medians["compiled"]), work.targets["hand-tuned"]
    )
    print(f"against hand-tuned: {ratio}", flush=True)


def report(device: str, names: list[str], ranks: int, repeats: int) -> bool:
    """Goes on after a workload that fails. Returns whether all ran."""
    all_ran = True
    with tempfile.TemporaryDirectory() as scratch:
        setups = [
            Setup(device, name, ranks, data_for(WORKLOADS[device][name], Path(scratch, name)))
            for name in names
        ]
        prepare(setups)
        for setup in setups:
            try:
                compare(setup, repeats)
            except SystemExit as failure:
                print(failure, file=sys.stderr, flush=True)
                all_ran = False
    return all_ran
