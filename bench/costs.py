"""The trainer against itself: where a step's time goes, an import, ten times the size, virtual ranks."""

import collections
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench.contest import Contest
from bench.throughput import Setup, data_for, measure, real_data, train, verdict
from bench.workloads import WORKLOADS

EXPORT = """
import sys, torch, lockstep
from bench import models
lockstep.export(models.resnet("resnet18", "cifar", 10), torch.zeros(2, 3, 32, 32), sys.argv[1])
"""


def phase_shares(setup: Setup) -> dict[str, float]:
    """Percent of the timed steps, over all ranks, from the trainer's own trace."""
    work = setup.work
    traced = replace(setup, flags={"profile_step": work.warmup + 1, "profile_steps": work.steps - 1})
    with tempfile.TemporaryDirectory() as folder:
        command = traced.trainer_command(Path(folder), work.warmup + work.steps + 1)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=600)
        events = json.loads(next(Path(folder).glob("profile-*.json")).read_text())["traceEvents"]
    totals: dict[str, float] = collections.defaultdict(float)
    for event in events:
        totals[event["name"]] += event.get("dur", 0)
    return {name: 100 * time / sum(totals.values()) for name, time in totals.items() if time > 0}


def report_overhead(repeats: int) -> None:
    print(
        f"\nshare of a step in percent, median of {repeats}; collectives include waiting for the slower rank"
    )
    for name in ("mnist", "resnet18", "mlp"):
        with tempfile.TemporaryDirectory() as scratch:
            setup = Setup("cpu", name, 2, data_for(WORKLOADS["cpu"][name], Path(scratch)))
            runs = [phase_shares(setup) for _ in range(repeats)]
        shares = {phase: median(run.get(phase, 0) for run in runs) for phase in runs[0]}
        rest = median(100 - run["forward"] - run["backward"] for run in runs)
        goal = "" if name == "mlp" else f" (target under 5: {'met' if rest < 5 else 'MISSED'})"
        phases = ", ".join(f"{phase} {share:.1f}" for phase, share in shares.items())
        print(f"{name}: {phases}; all but forward and backward {rest:.1f}{goal}", flush=True)


def report_import(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-c", EXPORT, f"{scratch}/resnet18.pt2"], check=True, timeout=600)
        built_in = Setup("cpu", "resnet18", 2, data_for(WORKLOADS["cpu"]["resnet18"], Path(scratch)))
        imported = replace(built_in, flags={"model": f"{scratch}/resnet18.pt2", "stem": "imagenet"})
        rates = [[measure(setup, "trainer").rate for setup in (built_in, imported)] for _ in range(repeats)]
    ours, theirs = map(median, zip(*rates, strict=True))
    print(f"\nResNet-18 built in {ours:.1f} samples/s, imported {theirs:.1f}: {verdict(theirs / ours, 0.97)}")


def report_virtual_ranks(repeats: int) -> None:
    print(f"\n8 virtual ranks on 2, against the same micro-batches without them; median of {repeats}")
    sides: list[dict[str, object]] = [{"accumulation_steps": 4}, {"virtual_ranks": 8}]
    with tempfile.TemporaryDirectory() as scratch:
        resnet = Setup(
            "cpu", "resnet18", 2, data_for(WORKLOADS["cpu"]["resnet18"], Path(scratch)), shortened=3
        )
        decoder = Contest(Path(scratch), "decoder", steps=4)
        title = decoder.export()["title"]
        timers: dict[str, Callable[[dict[str, object]], float]] = {
            "ResNet-18": lambda flags: 1 / measure(replace(resnet, flags=flags), "trainer").rate,
            title: lambda flags: decoder.run("trainer", **flags, drop_last=True).seconds_a_step,
        }
        for name, timer in timers.items():
            rounds = [[timer(flags) for flags in sides] for _ in range(repeats)]
            plain, virtual = map(median, zip(*rounds, strict=True))
            print(f"{name}: a step takes {virtual / plain - 1:+.1%}; the target is at most +10%", flush=True)


def report_accuracy() -> None:
    print("\ntest accuracy of the mnist preset after 3 epochs, for seeds 1, 2 and 3")
    for datadir in (real_data("mnist"), Path("/usr/share/datasets/fashion-mnist")):
        for own in (True, False):
            flags = {"experiment": "mnist", "datadir": datadir, "num_epochs": 3, "own_kernels": own}
            with tempfile.TemporaryDirectory() as scratch:
                last = [train(Path(scratch, str(seed)), 2, seed=seed, **flags)[-1] for seed in (1, 2, 3)]
            print(f"{datadir.name}, own kernels {own}:", *(line["accuracy"] for line in last), flush=True)


def report_scale(repeats: int) -> None:
    print(f"\nten times the size, median of {repeats}")
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        work = replace(WORKLOADS["cpu"]["mnist"], model="noise")
        with ProcessPoolExecutor(1) as other:  # this process's peak memory would count as its children's
            list(other.map(data_for, (work, replace(work, samples=600_000)), (Path(small), Path(large))))
        mnist = Setup("cpu", "mnist", 2, Path(small))
        mlp = replace(mnist, name="mlp")
        setups = {
            "MNIST network, 60,000 images": mnist,
            "MNIST network, 600,000 images": replace(mnist, datadir=Path(large)),
            "MLP, 20M weights": mlp,
            "MLP, 200M weights": replace(mlp, flags={"hidden_sizes": "13750,13750"}, shortened=4),
        }
        for name, setup in setups.items():
            results = [measure(setup, "trainer") for _ in range(repeats)]
            rate, peak = median(result.rate for result in results), results[0].peak_megabytes
            print(f"{name:<32}{rate:>9.0f} samples/s{peak:>7.0f} MB per rank", flush=True)
