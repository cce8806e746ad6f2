"""Packs the CUDA build with all that it needs but a driver and PyTorch's wheel.

Usage: pack.py ENVIRONMENT BUILD_FOLDER ARCHIVE

The bundle is laid out as an installation prefix, so that it also serves CMake for a rebuild on the host.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from scripts.libraries import isolate, needed_libraries, output_of, private_name, relocate

ROOT = Path(__file__).resolve().parents[2]
LIMIT_MIB = 40
PROGRAMS = ["trainer", "trainrun", "test_trainer", "contract_mpi", "contract_nccl", "capture_rules"]
TOOLS = ["mpirun", "prte", "prted", "prterun", "protoc", "protoc-*"]
# What fit and its race need, beyond what PyTorch and Transformers bring to the host.
PYTHON_PACKAGES = ["accelerate", "cloudpickle", "peft", "psutil", "safetensors"]
# The packages that CMakeLists.txt looks for, and Open MPI's own files.
PACKAGES = {
    "cli11", "cpp-httplib", "fmt", "giflib", "gmock", "gtest", "libabseil", "libarchive", "libcrc32c",
    "libcurl", "libhwloc", "libjpeg-turbo", "libhwy", "libpmix", "libpng", "libprotobuf", "libtiff",
    "libutf8proc", "libwebp-base", "nlohmann_json", "openmpi", "openssl", "rapidcheck", "spdlog", "xxhash",
    "yaml-cpp", "zlib",
}  # fmt: skip
WANTED = re.compile(
    r"include/.*\.(h|hpp|inc|def|proto|cc)$|lib/cmake/|share/.*(cmake|help-|rapidcheck)|etc/.*mca-params"
)
FROM_THE_WHEEL = re.compile(r"lib(cud|gomp)")
# ./activate points python-site at the folder that holds PyTorch.
SEARCH_PATH = ["lib", "python-site/torch/lib", "python-site/nvidia/cu13/lib", "python-site/nvidia/nccl/lib"]


def copy(source: Path, target: Path) -> None:
    """A link comes with what it points to."""
    if os.path.lexists(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target, follow_symlinks=False)
    if source.is_symlink():
        copy(source.parent / source.readlink(), target.parent / source.readlink())


def binaries_in(folder: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink() and is_elf(path)]


def copy_packages(environment: Path, bundle: Path) -> None:
    """Headers, CMake files and the libraries that those name."""
    for record in (environment / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        if package["name"] not in PACKAGES:
            continue
        library = (
            r"lib/(libmpi\.so|pmix/)"
            if package["name"] in ("openmpi", "libpmix")
            else r"lib/lib[^/]*\.(so|a)"
        )
        for name in package["files"]:
            if WANTED.match(name) or re.match(library, name):
                copy(environment / name, bundle / name)
    for pattern in TOOLS:
        for path in (environment / "bin").glob(pattern):
            copy(path, bundle / path.relative_to(environment))
    (bundle / "lib/libstdc++.so").symlink_to("libstdc++.so.6")


def make_self_contained(environment: Path, bundle: Path) -> None:
    engines = binaries_in(bundle / "lib/lockstep")
    for library in needed_libraries(environment, binaries_in(bundle), FROM_THE_WHEEL):
        copy(library, bundle / "lib" / library.name)
    for binary in binaries_in(bundle):
        top = os.path.relpath(bundle, binary.parent)
        folders = SEARCH_PATH if binary.name in PROGRAMS or binary in engines else SEARCH_PATH[:1]
        relocate(environment, binary, [f"{top}/{folder}" for folder in folders])
    # The public names stay too, for CMake.
    libraries = [
        bundle / "lib" / path.name for path in needed_libraries(environment, engines, FROM_THE_WHEEL)
    ]
    isolate(environment, libraries, binaries_in(bundle))
    for library in libraries:
        library.with_name(private_name(library.name)).symlink_to(library.name)


def copy_source(bundle: Path) -> None:
    for name in output_of(
        "git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    ).split("\0"):
        if (ROOT / name).is_file():
            copy(ROOT / name, bundle / "source" / name)
    for script in ("activate", "gpu-check", "rebuild"):
        copy(ROOT / "scripts/bundle" / script, bundle / script)
    (bundle / "built-for-torch").write_text(version("torch").partition("+")[0] + "\n")


def main() -> None:
    environment, build, archive = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch) / "lockstep-bundle"
        for program in PROGRAMS:
            copy(build / "bin" / program, bundle / "bin" / program)
        shutil.copytree(build / "lib/lockstep", bundle / "lib/lockstep")
        copy_packages(environment, bundle)
        make_self_contained(environment, bundle)
        copy_source(bundle)
        install = [sys.executable, "-m", "pip", "install", "--no-compile", "--target", str(bundle / "python")]
        output_of(*install, "pytest==9.*", "pytest-xdist==3.*")
        output_of(*install, "--no-deps", *(f"{name}=={version(name)}" for name in PYTHON_PACKAGES))
        output_of(
            "tar", "-C", scratch, "--owner=0", "--group=0", "-I", "xz -T0 -6", "-cf", archive, bundle.name
        )
    size = archive.stat().st_size / 2**20
    print(f"{archive}: {size:.1f} MiB")
    if size > LIMIT_MIB:
        raise SystemExit(f"the bundle is over its limit of {LIMIT_MIB} MiB")


if __name__ == "__main__":
    main()
