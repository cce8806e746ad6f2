"""What the wheel is built with: the user's PyTorch, and conda-forge's compilers and libraries."""

import asyncio
import os
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ENVIRONMENT = Path(__file__).resolve().parents[2] / "environment-cuda.yml"
OLDEST_TORCH = (2, 11)
LOCATE_TORCH = "import importlib.util as u; print(u.find_spec('torch').origin)"


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: str | None  # the major version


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
    if (
        library.is_symlink()
        or not library.exists()
        or (about["cuda"] and not (folder.parent / "nvidia/nccl").exists())
    ):
        raise SystemExit(
            f"{folder} is not from PyTorch's wheel; beside conda's, take Lockstep's conda package"
        )
    return Torch(folder, version, about["cuda"] and about["cuda"].partition(".")[0])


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


def package_specs(cuda: str | None) -> list[str]:
    listed = ENVIRONMENT.read_text().partition("# Only for tests")[0]
    specs = []
    for name, version, build in re.findall(r"^  - ([^=\s]+)=([^=\s]+)=?(\S*)", listed, re.M):
        if name.startswith("cuda-"):
            if not cuda:
                continue
            if not version.startswith(f"{cuda}."):
                version = cuda
        specs.append(f"{name} {version.removesuffix('.*')}.* {build}".strip())
    return specs


def install_toolchain(prefix: Path, torch: Torch) -> None:
    """Distributions' own Protobuf, Abseil and compilers are too old, and their glibc too new for a wheel."""
    import rattler

    async def install() -> None:
        host = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], package_specs(torch.cuda), virtual_packages=host)
        await rattler.install(records, prefix, show_progress=False)

    asyncio.run(install())
