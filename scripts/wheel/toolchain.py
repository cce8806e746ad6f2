"""What the wheel is built with: the user's PyTorch, and conda-forge's compilers and libraries."""

import asyncio
import itertools
import os
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

ENVIRONMENT = Path(__file__).resolve().parents[2] / "environment-cuda.yml"
FIRST_FOR_TESTS = "gtest"  # The wheel is built with the packages before this one.
# The engine is built against this version's headers from conda-forge, since a system's Python often has none.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
OLDEST_TORCH = (2, 11)
LOCATE_TORCH = "import importlib.util as u; print(u.find_spec('torch').origin)"


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: str | None  # as in "13.0"

    @property
    def has_nccl(self) -> bool:
        """A source build, or the PyTorch of NVIDIA's containers, has none of NVIDIA's wheels beside it."""
        return (self.folder.parent / "nvidia/nccl").exists()


def default_torch_version() -> str:
    return re.findall(r"- torch==(\S+)", ENVIRONMENT.read_text())[0]


def usable_torch(folder: Path) -> Torch:
    about = runpy.run_path(str(folder / "version.py"))
    version = about["__version__"].partition("+")[0]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        raise SystemExit(
            f"Lockstep needs PyTorch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or later, not {version}"
        )
    library = folder / "lib/libtorch_cpu.so"
    if library.is_symlink() or not library.exists():
        raise SystemExit(
            f"{folder} is not from PyTorch's wheel; beside conda's, take Lockstep's conda package"
        )
    return Torch(folder, version, about["cuda"])


def find_torch() -> Torch | None:
    """That of the user's environment, which pip hides from a build; or else the build's own."""
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    candidates = [(sys.executable, unhidden), (sys.executable, dict(os.environ))]
    if active := os.environ.get("VIRTUAL_ENV"):  # uv builds in an environment of its own
        candidates.insert(1, (f"{active}/bin/python", unhidden))
    for python, variables in candidates:
        found = subprocess.run([python, "-c", LOCATE_TORCH], env=variables, capture_output=True, text=True)
        if found.returncode == 0:
            return usable_torch(Path(found.stdout.strip()).parent)
    return None


def package_specs(torch: Torch) -> list[str]:
    """The CUDA compiler has PyTorch's own minor version, which the host's driver is known to serve."""
    listed = yaml.safe_load(ENVIRONMENT.read_text())["dependencies"]
    specs = [f"python {PYTHON}.*"]
    for entry in itertools.takewhile(lambda entry: not entry.startswith(FIRST_FOR_TESTS), listed):
        name, version, build = (entry + "=").split("=")[:3]
        if name.startswith("cuda-"):
            if not torch.cuda:
                continue
            version = torch.cuda
        specs.append(f"{name} {version.removesuffix('.*')}.* {build}".strip())
    # This one is only built against. At run time, the system's NCCL serves.
    return [*specs, "nccl"] if torch.cuda and not torch.has_nccl else specs


def install_toolchain(prefix: Path, torch: Torch) -> None:
    """Distributions' own Protobuf, Abseil and compilers are too old, and their glibc too new for a wheel."""
    import rattler

    async def install() -> None:
        host = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], package_specs(torch), virtual_packages=host)
        await rattler.install(records, prefix, show_progress=False)

    asyncio.run(install())
