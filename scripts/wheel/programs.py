"""Builds the programs and the engine, and lays them out with their libraries as the wheel holds them.

LOCKSTEP_TOOLCHAIN may name a conda environment to build with, and CMAKE_ARGS adds options.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from scripts.libraries import isolate, needed_libraries, private_name, relocate
from scripts.wheel.toolchain import PYTHON, Torch, install_toolchain

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/wheel"
FROM_OTHER_WHEELS = re.compile(r"lib(cud|gomp|mpi\.|nccl)")


def compile_programs(toolchain: Path, torch: Torch, with_cuda: bool) -> None:
    """The two trainers differ in a few files, so they share a build folder."""
    compiler = toolchain / "bin/x86_64-conda-linux-gnu"
    options = {
        "CMAKE_C_COMPILER": f"{compiler}-gcc",
        "CMAKE_CXX_COMPILER": f"{compiler}-g++",
        "CMAKE_PREFIX_PATH": toolchain,
        "CMAKE_EXE_LINKER_FLAGS": f"-Wl,--as-needed,--disable-new-dtags,-rpath,{toolchain}/lib",
        "LibTorch_ROOT": torch.folder,
        "Python_EXECUTABLE": toolchain / f"bin/python{PYTHON}",
        "LOCKSTEP_TESTS": "OFF",
        "LOCKSTEP_CUDA": "ON" if with_cuda else "OFF",
    }
    if with_cuda:
        options |= {
            "CMAKE_CUDA_COMPILER": toolchain / "bin/nvcc",
            "CMAKE_CUDA_HOST_COMPILER": f"{compiler}-g++",
        }
    variables = {k: v for k, v in os.environ.items() if k not in ("CFLAGS", "CXXFLAGS", "LDFLAGS")}
    variables["PATH"] = f"{toolchain}/bin:{os.environ['PATH']}"
    configure = ["-S", ROOT, "-B", BUILD, "--preset", "cpu", *(f"-D{k}={v}" for k, v in options.items())]
    jobs = os.environ.get("LOCKSTEP_JOBS", len(os.sched_getaffinity(0)))
    for arguments in (
        [*configure, "--fresh", *shlex.split(os.environ.get("CMAKE_ARGS", ""))],
        ["--build", BUILD, "--target", "programs", "--parallel", jobs],
    ):
        subprocess.run([toolchain / "bin/cmake", *map(str, arguments)], env=variables, check=True)


def copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, target))


def copy_licences(toolchain: Path, libraries: list[Path], folder: Path) -> None:
    files = {str(library.resolve().relative_to(toolchain.resolve())) for library in libraries}
    for record in (toolchain / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        if files.isdisjoint(package["files"]):
            continue
        own = folder / f"{package['name']}-{package['version']}"
        own.mkdir(parents=True)
        (own / "SPDX").write_text(package["license"] + "\n")
        if (texts := Path(package["extracted_package_dir"]) / "info/licenses").exists():
            shutil.copytree(texts, own, dirs_exist_ok=True)


def build_programs(torch: Torch) -> Path:
    """Returns a folder with lockstep_programs/ and share/."""
    toolchain = Path(os.environ.get("LOCKSTEP_TOOLCHAIN", ROOT / "build/wheel-toolchain"))
    if "LOCKSTEP_TOOLCHAIN" not in os.environ:
        install_toolchain(toolchain, torch)
    shutil.rmtree(staged := BUILD / "staged", ignore_errors=True)
    package = staged / "lockstep_programs"

    programs = []
    for build in ("cpu", "cuda") if torch.cuda else ("cpu",):
        compile_programs(toolchain, torch, with_cuda=build == "cuda")
        programs.append(copy(BUILD / "bin/trainer", package / build / "trainer"))
        (engine,) = BUILD.glob(f"lib/lockstep/_lockstep.cpython-{PYTHON.replace('.', '')}-*.so")
        programs.append(copy(engine, package / build / engine.name))
    # Apart, since trainrun prefers a trainer that lies beside it.
    programs.append(copy(BUILD / "bin/trainrun", package / "launcher/trainrun"))
    libraries = needed_libraries(toolchain, programs, FROM_OTHER_WHEELS)
    copies = [copy(library, package / "lib" / library.name) for library in libraries]
    for binary in programs + copies:
        relocate(toolchain, binary, ["../lib"])
    isolate(toolchain, copies, programs + copies)
    for library in copies:
        library.rename(library.with_name(private_name(library.name)))

    copy_licences(toolchain, libraries, package / "licences")
    built_for = {"torch": torch.version, "cuda": torch.cuda and torch.cuda.partition(".")[0]}
    (package / "built-for.json").write_text(json.dumps(built_for))
    for name in ("trainer", "trainrun"):
        copy(ROOT / "deploy/completion.bash", staged / "share/bash-completion/completions" / name)
    return staged
