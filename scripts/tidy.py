"""Runs clang-tidy on the given sources, skipping those that passed before with the same inputs.

Usage: tidy.py CACHE_FOLDER [--alone] FILE...

Sources are linted in the build's batches, since parsing their headers takes most of the time. With --alone,
each is linted by itself, so that a missing include shows.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


def sources_of(unit: Path) -> list[Path]:
    """A batch only includes sources."""
    if unit.parent.name != "batches":
        return [unit]
    return [ROOT / name for name in INCLUDE.findall(unit.read_text())]


def compile_commands() -> dict[Path, tuple[Path, list[str]]]:
    """Each source's unit and command in the CPU build, or failing that, in the CUDA build."""
    commands: dict[Path, tuple[Path, list[str]]] = {}
    for build in ("cpu", "cuda"):
        for entry in json.loads((ROOT / "build" / build / "compile_commands.json").read_text()):
            for source in sources_of(Path(entry["file"])):
                commands.setdefault(source, (Path(entry["file"]), shlex.split(entry["command"])))
    return commands


def clang_flags(command: list[str], source: Path) -> list[str]:
    """What clang needs of a GCC or nvcc command to parse the source against the same headers."""
    prefix = Path(command[0]).parents[1]
    target = "x86_64-conda-linux-gnu"
    flags = [
        "-std=c++20",
        f"--target={target}",
        f"--gcc-toolchain={prefix}",
        f"--sysroot={prefix / target / 'sysroot'}",
    ]
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word.startswith(("-D", "-I")):
            flags.append(word)
        elif word in ("-isystem", "-idirafter"):
            flags += [word, following]
    if source.suffix == ".cu":
        # clang's own CUDA wrapper wants the whole toolkit, so the few built-ins in use are declared instead.
        flags += ["-xc++", "-isystem", str(prefix / "targets/x86_64-linux/include")]
        flags += ["-include", str(ROOT / "scripts/cuda_builtins.h")]
    return flags


@functools.cache
def direct_includes(file: Path) -> list[Path]:
    names = [name.replace(".pb.h", ".proto") for name in INCLUDE.findall(file.read_text())]
    folders = [ROOT, ROOT / "tests", file.parent, ROOT / "tests/collectives/double"]
    return [folder / name for name in names for folder in folders if (folder / name).is_file()]


def fingerprint(source: Path, flags: list[str]) -> str:
    """Outside headers need no reading: their environment's name, in the flags, is its checksum."""
    inputs = [source, ROOT / ".clang-tidy", ROOT / "environment-lint.yml"]
    for file in inputs:
        inputs += [included for included in direct_includes(file) if included not in inputs]
    digest = hashlib.sha256(" ".join(flags).replace(str(ROOT), "").encode())
    for file in inputs:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def passes(source: Path, command: list[str], cache: Path) -> bool:
    flags = clang_flags(command, source)
    marker = cache / fingerprint(source, flags)
    if marker.exists():
        return True
    tidy = ["clang-tidy", "--quiet"]
    if sources_of(source) != [source]:
        tidy += [f"--config-file={ROOT / '.clang-tidy'}", "--checks=-bugprone-suspicious-include"]
    result = subprocess.run([*tidy, source, "--", *flags], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    marker.touch()
    return True


def main() -> int:
    cache = Path(sys.argv[1])
    cache.mkdir(parents=True, exist_ok=True)
    commands = compile_commands()
    alone = sys.argv[2] == "--alone"
    sources = [ROOT / name for name in sys.argv[2 + alone :] if not name.endswith(".h")]
    if unbuilt := [str(source) for source in sources if source not in commands]:
        print(f"in no build, and so not linted: {', '.join(unbuilt)}")
        return 1
    units = {source if alone else commands[source][0]: commands[source][1] for source in sources}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: passes(unit, units[unit], cache), units))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
