"""Kills, freezes and signals a job again and again. It must end with the weights of an undisturbed run."""

import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

RANKS = 2
PATIENCE = 60
# Dropout, augmentation and Adam, with a save due so often that most faults meet one.
TRAINER = shlex.split(
    "trainer --device cpu --model mlp --dropout 0.1 --crop_padding 2 --optimizer adam --lr 1e-3 "
    "--batch_size 16 --generated_samples 1000 --generated_eval_samples 200 --log_steps 1 "
    "--checkpoint_interval 3 --collective_timeout 2"
)
FAULTS = [
    *(("rank", number) for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGUSR1)),
    *(("launcher", number) for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)),
    ("saving rank", signal.SIGKILL),
]


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s for {what}")
        time.sleep(0.001)


def session_members(session: int) -> list[int]:
    members = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == session and (entry / "cmdline").read_bytes():
                members.append(int(entry.name))
    return members


def logged(metrics: Path) -> list[dict[str, float]]:
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [json.loads(line) for line in lines if '"eval"' not in line]


class Launch:
    """A command in a session of its own. Leaving it checks that nothing of it is left."""

    def __init__(self, command: list[str], log: Path, environment: dict[str, str] | None = None) -> None:
        with log.open("a") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )

    def __enter__(self) -> subprocess.Popen[bytes]:
        return self.process

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self.process.wait(PATIENCE)
                wait_until(lambda: not session_members(self.process.pid), "orphans to end")
        finally:
            for pid in session_members(self.process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()


def trainrun(folder: Path, steps: int) -> Launch:
    launcher = ["trainrun", "-np", str(RANKS), "--oversubscribe", "--max-restarts", "1000", "--backoff", "0"]
    return Launch(
        [*launcher, *TRAINER, "--model_dir", str(folder), "--train_steps", str(steps)],
        folder.with_suffix(".log"),
    )


def rank_pid(folder: Path, rank: int) -> int:
    return json.loads((folder / "cluster.json").read_text())["ranks"][rank]["pid"]


def wait_for_a_new_step(folder: Path, earlier_pid: int) -> None:
    wait_until(lambda: (folder / "cluster.json").exists() and rank_pid(folder, 0) != earlier_pid, "a start")
    started = (folder / "cluster.json").stat().st_mtime
    wait_until(
        lambda: any(line["time"] > started for line in logged(folder / "metrics.jsonl")[-1:]), "a step"
    )


def disturb(folder: Path, plan: list[tuple[str, signal.Signals]], chance: random.Random) -> None:
    first_pid = 0
    while plan:
        with trainrun(folder, 10**9) as launcher:
            restarts = True
            while restarts and plan:
                wait_for_a_new_step(folder, first_pid)
                first_pid = rank_pid(folder, 0)
                target, number = plan.pop()
                time.sleep(chance.uniform(0, 0.1))
                if target == "saving rank":
                    wait_until((folder / "checkpoints/.scratch").exists, "a save")
                pids = {
                    "launcher": launcher.pid,
                    "saving rank": first_pid,
                    "rank": rank_pid(folder, chance.randrange(RANKS)),
                }
                os.kill(pids[target], number)
                restarts = target != "launcher" and number in (signal.SIGKILL, signal.SIGSTOP)
            if restarts:
                wait_for_a_new_step(folder, first_pid)
                first_pid = rank_pid(folder, 0)
                launcher.terminate()
        if launcher.returncode not in (75, -signal.SIGKILL):
            raise AssertionError(f"{number.name} to the {target} ended the job with {launcher.returncode}")


def survive(scratch: Path, faults: int, seed: int) -> Counter[str]:
    """Returns how often each fault was dealt."""
    chance = random.Random(seed)
    plan = (FAULTS * faults)[:faults]
    chance.shuffle(plan)
    dealt = Counter(f"{number.name} to the {target}" for target, number in plan)
    disturbed, calm = scratch / "disturbed", scratch / "calm"
    disturb(disturbed, plan, chance)

    steps = len(logged(disturbed / "metrics.jsonl")) + 10
    for folder in (disturbed, calm):
        with trainrun(folder, steps) as launcher:
            launcher.wait(PATIENCE + steps / 10)
        if launcher.returncode != 0:
            raise AssertionError(folder.with_suffix(".log").read_text()[-2000:])

    def outcome(folder: Path) -> object:
        files = sorted((folder / "checkpoints" / f"step-{steps:08}").glob("*.safetensors"))
        curve = [(line["step"], line["loss"]) for line in logged(folder / "metrics.jsonl")]
        return [path.read_bytes() for path in (*files, folder / "export/latest/model.safetensors")], curve

    if outcome(disturbed) != outcome(calm):
        raise AssertionError("the disturbed run differs from the undisturbed one")
    return dealt


def report(faults: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        dealt = survive(Path(scratch), faults, seed)
        steps = len(logged(Path(scratch) / "calm/metrics.jsonl"))
    print(
        f"\nchaos, seed {seed}: " + ", ".join(f"{count} x {fault}" for fault, count in sorted(dealt.items()))
    )
    print(
        f"after {steps} steps the weights, optimizer state and losses are bit-identical; no hang, no orphan"
    )
