"""Runs the device's tests, then the benchmark beside PyTorch, printing each row as it finishes."""

import argparse
import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from bench.workloads import WORKLOADS

PART_SECONDS = 470
TESTS = {
    "collectives": ["tests/test_native.py::test_collectives_contract"],
    "agreement": ["tests/test_device.py", "-k", "matches_the_cpu or gpus_that"],
    "graphs": ["tests/test_device.py", "-k", "eager"],
    "resume": ["tests/test_device.py", "-k", "resume"],
    "precision": [
        "tests/test_device.py",
        "-k",
        "not (matches_the_cpu or gpus_that or eager or resume or array)",
    ],
    "arrays": ["tests/test_device.py", "-k", "array"],
    "tasks": ["tests/test_tasks.py::test_ranks_and_array_members_train_alike"],
}


def parts_for(device: str, repeats: int) -> dict[str, list[str]]:
    tests = {name: ["pytest", "-v", "--no-header", "--tb=short", *words] for name, words in TESTS.items()}
    bench = ["bench", "--device", device, "--repeats", str(repeats)]
    arrays = ["bench", "--device", device, "--repeats", "1", "arrays", "--members"]
    return (
        tests
        | {f"bench-{name}": [*bench, name] for name in WORKLOADS[device]}
        | {"bench-arrays-small": [*arrays, "1", "2", "4"], "bench-arrays-large": [*arrays, "8", "16"]}
    )


def refuse_unfit_host(device: str) -> None:
    built = (Path(os.environ["LOCKSTEP_BUNDLE"]) / "built-for-torch").read_text().strip()
    if version("torch").partition("+")[0] != built:
        raise SystemExit(
            f"the programs were built for torch {built}, but this is {version('torch')}; run ./rebuild"
        )
    if device == "cuda":
        probe = "import torch.cuda as cuda; print(cuda.device_count(), 'x', cuda.get_device_name())"
        if subprocess.run([sys.executable, "-c", probe], stderr=subprocess.DEVNULL).returncode != 0:
            raise SystemExit("PyTorch sees no GPU here; --device cpu rehearses the check without one")


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--device", choices=list(WORKLOADS), default="cuda")
    parser.add_argument("--only", metavar="NAME", help=f"one part: {', '.join(parts_for('cuda', 1))}")
    parser.add_argument("--repeats", type=int, default=3, help="of each benchmark")
    args = parser.parse_args()
    parts = parts_for(args.device, args.repeats)
    if args.only and args.only not in parts:
        parser.error(f"unknown part {args.only}; there are: {', '.join(parts)}")
    refuse_unfit_host(args.device)

    environment = os.environ | {"LOCKSTEP_TEST_DEVICE": args.device, "LOCKSTEP_NO_SKIPS": "1"}
    failed = []
    for name in [args.only] if args.only else parts:
        print(f"\n### {name}")
        began = time.monotonic()
        # An interrupt lets pytest end the ranks that it started.
        command = ["timeout", "-sINT", "-k5", str(PART_SECONDS), sys.executable, "-m", *parts[name]]
        code = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL).returncode
        verdict = {0: "passed", 124: "RAN OUT OF TIME"}.get(code, "FAILED")
        print(f"### {name}: {verdict} in {time.monotonic() - began:.0f} s")
        failed += [name] if code != 0 else []
    print(f"\ngpu-check on {args.device}: " + (f"FAILED: {', '.join(failed)}" if failed else "passed"))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
