"""The share of a job's time that goes into steps which it keeps, while a rank is killed again and again."""

import os
import signal
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench.chaos import Launch, logged, wait_until
from bench.recovery import restarting_command, second_rank
from bench.throughput import Setup, data_for
from bench.workloads import WORKLOADS

KILL_INTERVAL = 30
PEER_SAVE_STEPS = (2, 4, 8)
NEVER = 10**9


def share_of_time(setup: Setup, variant: str, folder: Path, save_steps: int, rounds: int) -> float:
    """A round lasts from one kill to the next. Each new step counts as long as one without a save."""
    folder.mkdir()
    metrics, reached = folder / "metrics.jsonl", []
    command = restarting_command(setup, variant, folder, save_steps)
    with Launch(command, folder / "log", setup.environment(variant)) as launcher:
        try:
            wait_until(lambda: len(logged(metrics)) > max(PEER_SAVE_STEPS), "the first steps")
            began = time.monotonic()
            for done in range(rounds + 1):
                time.sleep(max(0, began + done * KILL_INTERVAL - time.monotonic()))
                reached.append(logged(metrics)[-1]["step"])
                if done < rounds:
                    os.kill(second_rank(variant, folder), signal.SIGKILL)
        finally:
            launcher.terminate()
    step = median(
        after["time"] - before["time"]
        for before, after in pairwise(logged(metrics))
        if after["step"] == before["step"] + 1 and after["step"] % save_steps != 0
    )
    return median(after - before for before, after in pairwise(reached)) * step / KILL_INTERVAL


def report(rounds: int) -> None:
    print(
        f"\nResNet-18 on 2 ranks with a kill every {KILL_INTERVAL} s: time spent training, median of {rounds}"
    )
    with tempfile.TemporaryDirectory() as name:
        setup = Setup("cpu", "resnet18", 2, data_for(WORKLOADS["cpu"]["resnet18"], Path(name)))
        for variant, save_steps in (("trainer", NEVER), *(("tuned", steps) for steps in PEER_SAVE_STEPS)):
            share = share_of_time(setup, variant, Path(name) / f"{variant}{save_steps}", save_steps, rounds)
            side = "trainrun" if variant == "trainer" else f"torchrun, saving every {save_steps} steps"
            print(f"{side:<34}{share:.0%}", flush=True)
