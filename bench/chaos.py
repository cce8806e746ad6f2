"""Kills, freezes, signals and resizes a job again and again. It must end as an undisturbed rank does."""

import contextlib
import json
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

VIRTUAL_RANKS = 4
PATIENCE = 60
MOST_STEPS_LOST = 2
EXPORT = """
import sys, torch, lockstep
from torch import nn
features = nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
lockstep.export(nn.Sequential(*features, nn.Linear(1152, 10)), torch.zeros(2, 1, 28, 28), sys.argv[1])
"""
# With an evaluation and a checkpoint each epoch, of 32 steps.
TRAINER = shlex.split(
    f"trainer --device cpu --virtual_ranks {VIRTUAL_RANKS} --crop_padding 2 --optimizer adam --lr 1e-3 "
    "--batch_size 8 --generated_samples 1000 --generated_eval_samples 200 --log_steps 1 "
    "--collective_timeout 2"
)
FAULTS = [
    *(("rank", number) for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGUSR1)),
    *(("launcher", number) for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)),
    ("saving rank", signal.SIGKILL),
]
Fault = tuple[str, signal.Signals]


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


def set_ranks(folder: Path, ranks: int) -> None:
    folder.with_suffix(".new").write_text(f"localhost slots={ranks}\n")
    folder.with_suffix(".new").replace(folder.with_suffix(".hosts"))


def trainrun(folder: Path, steps: int, on_streams: bool) -> Launch:
    launcher = [
        "trainrun",
        "--hostfile",
        folder.with_suffix(".hosts"),
        "--max-restarts",
        1000,
        "--backoff",
        0,
    ]
    flags = ["--model", folder.with_name("model.pt2"), "--model_dir", folder, "--train_steps", steps]
    script = [sys.executable, "-m", "bench.chaos_stream", folder, steps, VIRTUAL_RANKS]
    return Launch(
        [*map(str, [*launcher, *(script if on_streams else [*TRAINER, *flags])])], folder.with_suffix(".log")
    )


def ranks_of(folder: Path) -> int:
    return len(json.loads((folder / "cluster.json").read_text())["ranks"])


def rank_pid(folder: Path, rank: int) -> int:
    return json.loads((folder / "cluster.json").read_text())["ranks"][rank]["pid"]


def wait_for_a_new_step(folder: Path, earlier_pid: int) -> None:
    wait_until(lambda: (folder / "cluster.json").exists() and rank_pid(folder, 0) != earlier_pid, "a start")
    started = (folder / "cluster.json").stat().st_mtime
    wait_until(
        lambda: any(line["time"] > started for line in logged(folder / "metrics.jsonl")[-1:]), "a step"
    )


def loses_a_rank(fault: Fault) -> bool:
    return fault[0] != "launcher" and fault[1] in (signal.SIGKILL, signal.SIGSTOP)


class Chaos:
    """Deals the faults in turn, and after each gives the job another number of ranks."""

    def __init__(self, folder: Path, plan: list[Fault], chance: random.Random) -> None:
        self.folder, self.plan, self.chance = folder, plan, chance
        self.first_pid = 0
        self.steps_lost: Counter[int] = Counter()
        self.rank_counts: Counter[int] = Counter()

    def choose_ranks(self) -> None:
        """A rank that is to be lost needs a survivor."""
        least = 2 if self.plan and loses_a_rank(self.plan[-1]) else 1
        now = ranks_of(self.folder) if self.first_pid else 0
        self.ranks = self.chance.choice([count for count in range(least, VIRTUAL_RANKS + 1) if count != now])
        set_ranks(self.folder, self.ranks)

    def await_start(self) -> None:
        wait_for_a_new_step(self.folder, self.first_pid)
        self.first_pid = rank_pid(self.folder, 0)
        if ranks_of(self.folder) != self.ranks:  # it had started again before the hostfile changed
            self.await_start()

    def deal(self, fault: Fault, launcher: int) -> None:
        target, number = fault
        self.rank_counts[self.ranks] += 1
        time.sleep(self.chance.uniform(0, 0.1))
        victim = (
            launcher if target == "launcher" else rank_pid(self.folder, self.chance.randrange(self.ranks))
        )
        if target == "saving rank":
            victim = self.first_pid
            wait_until((self.folder / "checkpoints/.scratch").exists, "a save")
        os.kill(victim, number)

    def count_steps_lost(self, log: str) -> None:
        """The step that was under way counts as lost."""
        finished = re.search(r"^error: rank \d+ on \S+, step (\d+)", log, re.M)
        resumed = re.search(r"resuming from step (\d+)", log)
        if finished is None:
            raise AssertionError(f"no line names the lost rank:\n{log[-2000:]}")
        shown = map(int, re.findall(r"^[\d:]+ step (\d+)", log[: resumed.start() if resumed else None], re.M))
        lost = max([int(finished[1]), *shown]) + 1 - (int(resumed[1]) if resumed else 0)
        if lost > MOST_STEPS_LOST:
            raise AssertionError(f"a lost rank cost {lost} steps:\n{log[finished.start() :][:2000]}")
        self.steps_lost[lost] += 1

    def run_until_it_ends(self, launcher: subprocess.Popen[bytes]) -> None:
        log = self.folder.with_suffix(".log")
        self.await_start()
        while self.plan:
            before, fault = log.stat().st_size, self.plan.pop()
            self.deal(fault, launcher.pid)
            if not loses_a_rank(fault):
                return
            self.choose_ranks()
            self.await_start()
            self.count_steps_lost(log.read_bytes()[before:].decode())
        launcher.terminate()

    def run(self, on_streams: bool) -> None:
        while self.plan:
            self.choose_ranks()
            with trainrun(self.folder, 10**9, on_streams) as launcher:
                self.run_until_it_ends(launcher)
            if launcher.returncode not in (75, -signal.SIGKILL):
                log = self.folder.with_suffix(".log").read_text()
                raise AssertionError(f"the job ended with {launcher.returncode}:\n{log[-2000:]}")


def outcome(folder: Path, steps: int) -> object:
    """The streams' positions are left out, since a reader takes its snapshots when it has the time."""
    files = sorted((folder / "checkpoints" / f"step-{steps:08}").glob("*.safetensors"))
    files = [path for path in files if path.stem != "state"]
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curves = [line | {"time": 0, "rate": 0} for line in lines]
    return [path.read_bytes() for path in (*files, folder / "export/latest/model.safetensors")], curves


def survive(scratch: Path, faults: int, seed: int, on_streams: bool = False) -> Chaos:
    subprocess.run([sys.executable, "-c", EXPORT, scratch / "model.pt2"], check=True, timeout=600)
    chance = random.Random(seed)
    plan = (FAULTS * faults)[:faults]
    chance.shuffle(plan)
    disturbed, calm = scratch / "disturbed", scratch / "calm"
    chaos = Chaos(disturbed, plan, chance)
    chaos.run(on_streams)

    steps = len(logged(disturbed / "metrics.jsonl")) + 10
    set_ranks(calm, 1)
    for folder in (disturbed, calm):
        with trainrun(folder, steps, on_streams) as launcher:
            launcher.wait(PATIENCE + steps / 10)
        if launcher.returncode != 0:
            raise AssertionError(folder.with_suffix(".log").read_text()[-2000:])
    if outcome(disturbed, steps) != outcome(calm, steps):
        raise AssertionError("the disturbed run differs from the undisturbed one")
    return chaos


def report(faults: int, seed: int) -> None:
    report_on("an image set", faults, seed, on_streams=False)
    report_on("streams", -(-faults // 10), seed, on_streams=True)  # Python ranks take longer to start.


def report_on(data: str, faults: int, seed: int, on_streams: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        chaos = survive(Path(scratch), faults, seed, on_streams)
        steps = len(logged(Path(scratch) / "calm/metrics.jsonl"))
    dealt = Counter(f"{number.name} to the {target}" for target, number in (FAULTS * faults)[:faults])
    print(
        f"\nchaos on {data}, seed {seed}: "
        + ", ".join(f"{count} x {fault}" for fault, count in sorted(dealt.items()))
    )
    print("faults by the number of ranks:", dict(sorted(chaos.rank_counts.items())))
    print("lost ranks by the steps that they cost:", dict(sorted(chaos.steps_lost.items())))
    print(f"after {steps} steps the weights, optimizer state, losses and metrics have the bits of one rank's")
    print("no hang, no orphan")
