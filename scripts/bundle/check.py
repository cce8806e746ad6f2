"""Tests Lockstep on this host's GPUs, then measures it beside PyTorch. It goes on after a failure."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from bench.race import ON_GPUS
from bench.workloads import WORKLOADS

FIRST_SECONDS = 120
STAGE_SECONDS = 570
COMPILING_SECONDS = 480
ON_ANY_DEVICE = [
    "tests/test_tasks.py::test_ranks_and_array_members_train_alike",
    "tests/test_device.py",
    "tests/test_compile.py",
    "tests/test_job.py::test_a_loss_over_the_whole_batch_and_torch_distributed",
    "tests/test_native.py::test_collectives_contract",
]
# Each part is an expression for pytest's -k.
TESTS = {
    "first": "already_on_the_gpu or test_mnist or rules_of_capture or test_graph_matches_eager "
    "or models_graph or test_each_update",
    "collectives": "collectives_contract or torch_distributed",
    "agreement": "test_device and (matches_the_cpu or gpus_that) or test_mnist",
    "graphs": "test_device and (eager or replay) or rules_of_capture or capture_that_fails or rollback",
    "resume": "test_resume or virtual_ranks",
    "precision": "mixed_precision or overflow or loss_scale",
    "arrays": "fused_array",
    "tasks": "train_alike or each_task",
    "imported": "imported_model or vocabulary or cudnn or test_limits and (determin or repeat or operator)",
    "fit": "test_fit_on_gpu",
    "compile": "test_compile",
    "alone": "whole_gpu",
}
RACES = {f"bench-{name.removesuffix('_b')}": name for name in ON_GPUS}
ARRAYS = {"bench-arrays-small": ["1", "2", "4"], "bench-arrays-large": ["8", "16"]}


@dataclass(frozen=True)
class Stage:
    name: str
    module: list[str]
    seconds: int = STAGE_SECONDS

    @property
    def variables(self) -> dict[str, str]:
        """Tests run side by side, so their references on the CPU get a thread each."""
        return {"OMP_NUM_THREADS": "1"} if self.module[0] == "pytest" else {}


def test_files(device: str) -> list[str]:
    return ["tests/gpu"] * (device == "cuda") + ON_ANY_DEVICE


def test_stages(device: str, parts: list[str], jobs: int) -> Iterator[Stage]:
    """Most tests are small, and share the GPU. Other parts repeat `first`, which may run out of time."""

    def pytest(expression: str, processes: int) -> list[str]:
        return [
            "pytest",
            "-v",
            "-rfEsP",
            "--tb=short",
            f"-n{processes}",
            "-k",
            expression,
            *test_files(device),
        ]

    if "first" in parts:
        yield Stage("first", pytest(TESTS["first"], jobs), FIRST_SECONDS)
    if shared := [part for part in parts if part in TESTS and part not in ("first", "compile", "alone")]:
        chosen = " or ".join(f"({TESTS[part]})" for part in shared)
        yield Stage(", ".join(shared), pytest(f"({chosen}) and not whole_gpu and not test_compile", jobs))
    if "compile" in parts:
        yield Stage("compile", pytest(TESTS["compile"], jobs), COMPILING_SECONDS)
    if "alone" in parts:
        yield Stage("alone", pytest(TESTS["alone"], 0))


def bench_stages(device: str, parts: list[str], repeats: int) -> Iterator[Stage]:
    bench = ["bench", "--device", device, "--repeats"]
    if names := [name for name in WORKLOADS[device] if f"bench-{name}" in parts]:
        yield Stage(f"bench {' '.join(names)}", [*bench, str(repeats), *names])
    for part, name in RACES.items():
        if part in parts:
            yield Stage(part, [*bench, str(repeats), "race", "--families", name], COMPILING_SECONDS)
    if "bench-fit" in parts:
        yield Stage("bench-fit", [*bench, str(repeats), "fit_race"], COMPILING_SECONDS)
    for name, members in ARRAYS.items():
        if name in parts:
            yield Stage(name, [*bench, "1", "arrays", "--members", *members])


def parts_for(device: str) -> list[str]:
    tests = [name for name in TESTS if device == "cuda" or name not in ("imported", "fit", "alone")]
    races = [*RACES] if device == "cuda" else []
    return [*tests, *(f"bench-{name}" for name in WORKLOADS[device]), *races, "bench-fit", *ARRAYS]


def describe_host(device: str) -> str:
    """Refuses one that the programs can't run on."""
    built = (Path(os.environ["LOCKSTEP_BUNDLE"]) / "built-for-torch").read_text().strip()
    if version("torch").partition("+")[0] != built:
        raise SystemExit(
            f"the programs were built for torch {built}, but this is {version('torch')}; run ./rebuild"
        )
    host = f"torch {version('torch')}, {len(os.sched_getaffinity(0))} cores"
    if device == "cpu":
        return host
    probe = "import torch.cuda as cuda; print(cuda.device_count(), 'x', cuda.get_device_name())"
    gpus = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if gpus.returncode != 0:
        raise SystemExit("PyTorch sees no GPU here; --device cpu rehearses the check without one")
    return f"{host}, {gpus.stdout.strip()}"


class Results:
    """All that is printed also goes to one file, line by line, so that a check that is killed leaves it."""

    def __init__(self, path: Path) -> None:
        try:
            self.file = path.open("a", buffering=1)
        except OSError as error:
            raise SystemExit(f"cannot write {path}: {error.strerror}") from None

    def write(self, line: str) -> None:
        print(line)
        print(line, file=self.file)

    def run(self, stage: Stage, environment: dict[str, str]) -> bool:
        title = f"### {stage.name}, on {environment['LOCKSTEP_TEST_DEVICE']}"
        self.write(f"\n{title}")
        began = time.monotonic()
        # An interrupt lets pytest report, and end the ranks that it started.
        command = ["timeout", "-sINT", "-k10", str(stage.seconds), sys.executable, "-u", "-m", *stage.module]
        with subprocess.Popen(
            command,
            env={**environment, **stage.variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                self.write(line.rstrip("\n"))
        verdict = {0: "passed", 124: "RAN OUT OF TIME"}.get(process.returncode, "FAILED")
        self.write(f"{title}: {verdict} in {time.monotonic() - began:.0f} s")
        return process.returncode == 0


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--device", choices=list(WORKLOADS), default="cuda", help="cpu rehearses the check")
    parser.add_argument("--only", nargs="+", metavar="PART", help=f"of: {', '.join(parts_for('cuda'))}")
    parser.add_argument("--repeats", type=positive, default=3, help="rounds of each benchmark")
    jobs = min(len(os.sched_getaffinity(0)), 12)
    parser.add_argument("--jobs", type=positive, default=jobs, help=f"tests at a time (here: {jobs})")
    parser.add_argument(
        "--results", type=Path, default="gpu-check.txt", metavar="FILE", help="appended to (gpu-check.txt)"
    )
    args = parser.parse_args()
    known = parts_for(args.device)
    parts = args.only or known
    if unknown := [part for part in parts if part not in known]:
        parser.error(f"unknown part {unknown[0]}; on {args.device} there are: {', '.join(known)}")

    host = describe_host(args.device)
    path = args.results.resolve()
    results = Results(path)
    results.write(f"gpu-check on {args.device}, {time.strftime('%F %T')}: {host}")
    environment = os.environ | {"LOCKSTEP_TEST_DEVICE": args.device}
    if data := os.environ.get("LOCKSTEP_TEST_DATA"):
        environment |= {"LOCKSTEP_TEST_DATA": str(Path(data).resolve()), "LOCKSTEP_NO_SKIPS": "1"}
    os.chdir(Path(__file__).resolve().parents[2])
    stages = [*test_stages(args.device, parts, args.jobs), *bench_stages(args.device, parts, args.repeats)]
    failed = [stage.name for stage in stages if not results.run(stage, environment)]
    results.write(
        f"\ngpu-check on {args.device}: " + (f"FAILED: {'; '.join(failed)}" if failed else "passed")
    )
    print(f"the results are in {path}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
