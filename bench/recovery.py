"""What a failure and a checkpoint cost."""

import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from bench.chaos import Launch, logged, rank_pid, wait_until
from bench.throughput import Setup, data_for
from bench.workloads import WORKLOADS


def restarting_command(setup: Setup, variant: str, folder: Path, save_steps: int) -> list[str]:
    """It logs every step."""
    if variant == "trainer":
        flags = setup.trainer_command(folder, 10**9)[1:]
        return [
            "trainrun",
            "--max-restarts=100",
            *flags,
            "--log_steps=1",
            f"--checkpoint_interval={save_steps}",
        ]
    command = [*setup.torchrun_command(variant, folder, 10**9), f"--save_steps={save_steps}"]
    command.insert(3, "--max-restarts=100")
    return command


def second_rank(variant: str, folder: Path) -> int:
    return rank_pid(folder, 1) if variant == "trainer" else int((folder / "pid-1").read_text())


def kill_to_new_step(setup: Setup, variant: str, folder: Path) -> float:
    folder.mkdir()
    command = restarting_command(setup, variant, folder, 20)
    metrics = folder / "metrics.jsonl"
    with Launch(command, folder / "log", setup.environment(variant)) as launcher:
        try:
            wait_until(lambda: len(logged(metrics)) >= 25, "the first steps")
            victim = second_rank(variant, folder)
            killed = time.time()
            os.kill(victim, signal.SIGKILL)
            # A step in progress may still end; no start is that quick.
            while not (
                new := [line["time"] - killed for line in logged(metrics) if line["time"] > killed + 0.2]
            ):
                if launcher.poll() is not None or time.time() > killed + 120:
                    raise SystemExit(f"{variant} did not recover:\n{(folder / 'log').read_text()[-3000:]}")
                time.sleep(0.1)
        finally:
            launcher.terminate()
    return new[0]


def restart_times(repeats: int) -> None:
    times: dict[str, list[float]] = {"trainer": [], "tuned": []}
    with tempfile.TemporaryDirectory() as name:
        setup = Setup("cpu", "mnist", 2, data_for(WORKLOADS["cpu"]["mnist"], Path(name)))
        for repeat in range(repeats):
            for variant, values in times.items():
                values.append(kill_to_new_step(setup, variant, Path(name) / f"{variant}{repeat}"))
    ours, theirs = map(median, times.values())
    print(
        f"\nkill to first new step, MNIST on 2 ranks, median of {repeats}: "
        f"trainrun {ours:.2f} s, torchrun {theirs:.2f} s"
    )
    print(f"ratio {ours / theirs:.2f}; the target is at most 0.33", flush=True)


def checkpoint_pause() -> None:
    with tempfile.TemporaryDirectory() as name:
        flags = "--experiment cifar10 --device cpu --fake_data --mode train --batch_size 8 --train_steps 25"
        flags += f" --checkpoint_interval 4 --profile_step 6 --profile_steps 19 --model_dir {name}"
        subprocess.run(
            ["mpirun", "-np", "2", "trainer", *flags.split()], check=True, capture_output=True, timeout=400
        )
        events = json.loads((Path(name) / "profile-step-6.json").read_text())["traceEvents"]
        size = sum(path.stat().st_size for path in Path(name).glob("checkpoints/step-00000025/*.safetensors"))
    pause = median(
        event["dur"] / 1000 for event in events if event["name"] == "checkpoint" and event["pid"] == 0
    )

    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    copies = []
    for _ in range(9):
        began = time.perf_counter()
        np.copyto(target, source)
        copies.append(1000 * (time.perf_counter() - began))
    print(
        f"\nResNet-18 checkpoint of {size / 1e6:.0f} MB: training pauses {pause:.1f} ms; "
        f"a memory copy takes {median(copies):.1f} ms"
    )
    print(f"ratio {pause / median(copies):.2f}; the target is at most 2", flush=True)


def report(repeats: int) -> None:
    checkpoint_pause()
    restart_times(repeats)
