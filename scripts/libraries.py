"""Gathers a program's shared libraries from a conda environment, so that it runs without that."""

import re
import subprocess
from pathlib import Path


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def needed_libraries(environment: Path, binaries: list[Path], left_out: re.Pattern[str]) -> list[Path]:
    """By the names that the loader asks for. What the environment lacks is glibc's or the driver's."""
    found: list[Path] = []
    pending = list(binaries)
    for binary in pending:
        for name in output_of(environment / "bin/patchelf", "--print-needed", binary).split():
            library = environment / "lib" / name
            if library.exists() and library not in found and not left_out.match(name):
                found.append(library)
                pending.append(library)
    return found


def relocate(environment: Path, binary: Path, folders: list[str]) -> None:
    """Strips it, and has it look for its libraries in `folders`, which are relative to its own."""
    binary.chmod(0o755)
    output_of(environment / "bin/x86_64-conda-linux-gnu-strip", "--strip-unneeded", binary)
    search_path = ":".join(f"$ORIGIN/{folder}" for folder in folders)
    output_of(environment / "bin/patchelf", "--force-rpath", "--set-rpath", search_path, binary)


def private_name(soname: str) -> str:
    return soname.replace(".so", "-lockstep.so", 1)


def isolate(environment: Path, libraries: list[Path], binaries: list[Path]) -> None:
    """Has `binaries` ask for `libraries` by their private names, under which the caller must provide them.

    The loader keeps one library of each name in a process. Within Python, the engine would otherwise get
    whichever libcrypto or libjpeg another package has loaded first, and that may be too old.
    """
    patchelf = environment / "bin/patchelf"
    for library in libraries:
        output_of(patchelf, "--set-soname", private_name(library.name), library)
    names = {library.name for library in libraries}
    for binary in binaries:
        needed = sorted(names.intersection(output_of(patchelf, "--print-needed", binary).split()))
        if options := [word for name in needed for word in ("--replace-needed", name, private_name(name))]:
            output_of(patchelf, *options, binary)
