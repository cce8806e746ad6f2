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
    print(f"\narrays of {name} on {device}: {ranks} x batch {work.batch}; samples x members a second")
    print(f"the first three rates are medians of {repeats} rounds, in each of which they ran back to back")
    titles = ("array", "our solo", "in turn", f"fusion {other}", "processes", "vmap", "MB")
    print("members" + "".join(f"{title:>11}" for title in titles) + "  against in turn")
    with tempfile.TemporaryDirectory() as scratch:
        solo = Setup(device, name, ranks, data_for(work, Path(scratch)))
        for count in members:
            array = replace(solo, members=count)
            # Runs one after another have the rate of one.
            paired = ((array, "trainer"), (solo, "trainer"), (replace(solo, shortened=2), "tuned"))
            rounds = [[measure(*entry) for entry in paired] for _ in range(repeats)]
            rates = [median(speed.rate for speed in column) for column in zip(*rounds, strict=True)]
            rates += [
                measure(replace(array, flags={"fusion": other}), "trainer").rate,
                # A process for each member, on one GPU or on all the cores.
                measure(replace(solo, ranks=count, shortened=2 * count), "independent").rate,
                measure(replace(array, shortened=2), "vmap").rate,
            ]
            cells = "".join(f"{value:>11.0f}" for value in (*rates, rounds[0][0].peak_megabytes))
            ratio = verdict(rates[0] / rates[2], target if count == judged else None)
            print(f"{count:>7}{cells}  {ratio}", flush=True)
