"""Training arrays beside the same runs in PyTorch: one after another, as processes, and under vmap."""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench.throughput import Setup, data_for, measure, verdict
from bench.workloads import WORKLOADS

MEMBERS = (1, 2, 4, 8, 16)
# The workload, and the array whose ratio to runs in turn has a target.
TARGETS = {"cpu": ("mnist", 8, 2.5), "cuda": ("resnet18", 16, 6.0)}


def report(device: str, ranks: int, repeats: int, members: tuple[int, ...] = MEMBERS) -> None:
    name, judged, target = TARGETS[device]
    work = WORKLOADS[device][name]
    other = "on" if device == "cpu" else "off"
    print(f"\narrays of {name} on {device}: {ranks} x batch {work.batch}")
    print(f"samples x members a second; the trainer's and those in turn are medians of {repeats}")
    print(f"members   trainer    MB{'fusion ' + other:>12}   in turn  processes      vmap  against in turn")
    with tempfile.TemporaryDirectory() as scratch:
        solo = Setup(device, name, ranks, data_for(work, Path(scratch)))
        # Runs one after another have the rate of one.
        in_turn = median(measure(solo, "tuned").rate for _ in range(repeats))
        for count in members:
            array = replace(solo, members=count)
            ours = [measure(array, "trainer") for _ in range(repeats)]
            rate = median(result.rate for result in ours)
            others = [measure(replace(array, flags={"fusion": other}), "trainer").rate, in_turn]
            # A process for each member, on one GPU or on all the cores.
            others += [
                measure(replace(solo, ranks=count, shortened=count), "independent").rate,
                measure(array, "vmap").rate,
            ]
            cells = "".join(
                f"{value:>{width}.0f}" for value, width in zip(others, (12, 10, 11, 10), strict=True)
            )
            ratio = verdict(rate / in_turn, target if count == judged else None)
            print(f"{count:>7}{rate:>10.0f}{ours[0].peak_megabytes:>6.0f}{cells}  {ratio}", flush=True)
