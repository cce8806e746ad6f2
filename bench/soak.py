"""A long run with checkpoints, evaluation and status polling. Memory, threads and files must stay flat."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

POLL_SECONDS = 1
# How far the last quarter's median may be above the second's. The first quarter is for warming up.
ALLOWANCES = {"MB": 2.0, "threads": 0.0, "files": 0.0}


def usage_of(pid: int) -> dict[str, float]:
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    files = len(list((process / "fd").iterdir()))
    return {"MB": int(status["VmRSS"].split()[0]) / 1024, "threads": int(status["Threads"]), "files": files}


def watch(folder: Path, job: subprocess.Popen[bytes], minutes: float) -> list[list[dict[str, float]]]:
    """Each poll's usage, by rank."""
    polls = []
    end = time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        time.sleep(POLL_SECONDS)
        if job.poll() is not None:
            raise SystemExit(f"the job ended early, with code {job.returncode}")
        if (folder / "cluster.json").exists():
            subprocess.run(["trainrun", "status", folder], check=True, stdout=subprocess.DEVNULL, timeout=60)
            polls.append(
                [usage_of(rank["pid"]) for rank in json.loads((folder / "cluster.json").read_text())["ranks"]]
            )
    return polls


def report(minutes: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = ["trainrun", "-np", "2", "trainer", "--num_epochs=1000000", f"--model_dir={folder}"]
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        try:
            polls = watch(folder, job, minutes)
        finally:
            job.terminate()
            job.wait(60)
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    epochs = sum(line["event"] == "eval" for line in lines)
    print(f"\n{minutes:g} minutes: {lines[-1]['step']} steps, {epochs} epochs, {len(polls)} polls")
    quarter, grown = len(polls) // 4, []
    for rank in range(2):
        for what, allowance in ALLOWANCES.items():
            values = [poll[rank][what] for poll in polls]
            early, late = median(values[quarter : 2 * quarter]), median(values[-quarter:])
            print(f"rank {rank}  {what:<8}{early:>8.1f} in the second quarter,{late:>8.1f} in the last")
            grown += [f"rank {rank}'s {what}"] * (late > early + allowance)
    if grown:
        raise SystemExit(f"grown: {', '.join(grown)}")
