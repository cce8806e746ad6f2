"""Installed elsewhere, and at a terminal."""

import os
import pty
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import execute, flags_of
from scripts.wheel.toolchain import package_specs, usable_torch

ROOT = Path(__file__).parent.parent


def trains_the_demo(trainer, mpirun, folder):
    bare = [
        "env",
        "-i",
        "PATH=/usr/bin:/bin",
        f"HOME={folder}",
        mpirun,
        "--allow-run-as-root",
        "--oversubscribe",
    ]
    execute([*bare, "-np", 2, trainer, "--target_accuracy=90"], cwd=folder).expect(0, "2 ranks")
    assert (folder / "runs/demo/export/latest/model.safetensors").exists()


def repository_of(part, folder):
    """A git repository of the working tree, or of a part of it."""
    listed = subprocess.check_output(
        ["git", "ls-files", "-coz", "--exclude-standard", part], cwd=ROOT, text=True
    )
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    script = (
        "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm test"
    )
    execute(["sh", "-c", script], cwd=folder).expect(0)
    return folder.as_uri()


def test_the_installed_programs_can_move_and_need_no_build_folder(tmp_path):
    build = Path(shutil.which("trainer")).parent.parent
    execute(["cmake", "--install", build, "--prefix", tmp_path / "first", "--component", "programs"]).expect(
        0
    )
    moved = (tmp_path / "first").rename(tmp_path / "moved here")
    for program in ("trainer", "trainrun"):
        assert str(ROOT) not in execute(["ldd", moved / "bin" / program]).expect(0, "libc.so").out
        assert (moved / "share/bash-completion/completions" / program).exists()
    trains_the_demo(moved / "bin/trainer", shutil.which("mpirun"), tmp_path)
    variables = {"PATH": f"{moved}/bin:{sys.prefix}/bin:{os.defpath}", "PYTHONPATH": ROOT / "python"}
    command = [sys.executable, ROOT / "tests/beside_others.py", "last"]
    execute(command, env=variables, cwd=tmp_path).expect(0, moved / "lib/lockstep")


def test_the_helper_installs_from_a_git_url(tmp_path):
    url = f"git+{repository_of('python', tmp_path / 'origin')}#subdirectory=python"
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    execute([*pip, "--target", tmp_path / "site", url]).expect(0)
    export = "lockstep.export(torch.nn.Linear(3, 2), torch.zeros(2, 3), 'a.pt2')"
    script = f"import lockstep, torch; {export}; print(lockstep)"
    execute([sys.executable, "-c", script], env={"PYTHONPATH": tmp_path / "site"}, cwd=tmp_path).expect(
        0, tmp_path / "site"
    )


@pytest.mark.large
@pytest.mark.timeout(3600)
def test_a_clone_installs(tmp_path):
    execute(["git", "clone", repository_of(".", tmp_path / "origin"), tmp_path / "clone"]).expect(0)
    install = ["./run", "exec", "cmake", "--install", "build/cpu", "--prefix", tmp_path / "installed"]
    execute(install, 3000, cwd=tmp_path / "clone").expect(0)
    shutil.rmtree(tmp_path / "clone")
    trains_the_demo(tmp_path / "installed/bin/trainer", shutil.which("mpirun"), tmp_path)


@pytest.mark.large
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("kind", "device"), [("conda", "cpu"), ("conda-cuda", "cuda")])
def test_the_conda_package_installs(kind, device, tmp_path, unless):
    unless(shutil.which("micromamba"), "micromamba")
    execute([ROOT / "run", "package", kind], 3000).expect(0)
    packages = ["-c", ROOT / "build/package", "-c", "conda-forge", f"lockstep=*={device}*"]
    driver = {"CONDA_OVERRIDE_CUDA": "13.0"}
    execute(["micromamba", "create", "-y", "-p", tmp_path / "env", *packages], 600, env=driver).expect(0)
    assert ("libnccl" in execute(["ldd", tmp_path / "env/bin/trainer"]).out) == (device == "cuda")
    trains_the_demo(tmp_path / "env/bin/trainer", tmp_path / "env/bin/mpirun", tmp_path)


OTHERS = [
    "pillow",
    "pyarrow",
    "torchvision",
]  # Each brings its own copy of libraries that the engine has too.


class VirtualEnvironment:
    """Made by `python` or the system's, and used with no compiler, MPI, conda or ssh on PATH."""

    def __init__(self, folder, python=None):
        self.folder, self.bin = folder, folder / "venv/bin"
        others = [place for place in os.get_exec_path() if not place.startswith(sys.prefix)]
        python = python or shutil.which("python3", path=os.pathsep.join(others))
        execute([python, "-m", "venv", folder / "venv"], env={"PYTHONPATH": ""}).expect(0)
        (folder / "tools").mkdir()
        for tool in Path("/usr/bin").iterdir():
            if not re.search(r"cc|\+\+|clang|mpi|orte|ssh|rsh|conda|mamba|python|make", tool.name):
                (folder / "tools" / tool.name).symlink_to(tool)

    def install(self, *packages):
        variables = {"PYTHONPATH": "", "PATH": os.defpath}
        execute([self.bin / "pip", "install", *packages], 3000, env=variables).expect(0)

    def run(self, program, *arguments):
        # A Python from conda would otherwise bring a newer C++ run time than users have.
        preload = "LD_PRELOAD=/usr/lib/x86_64-linux-gnu/libstdc++.so.6" * (program == "python")
        bare = ["env", "-i", f"PATH={self.folder}/tools", f"HOME={self.folder}", *filter(None, [preload])]
        return execute([*bare, self.bin / program, *arguments], cwd=self.folder)

    def does_the_main_job(self):
        """Returns the seconds that the README's example took."""
        example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[1]
        began = time.monotonic()
        self.run("python", "-c", example + "assert run.metrics['accuracy'] > 90").expect(0, "2 ranks")
        seconds = time.monotonic() - began
        self.run("trainrun", "--allow-run-as-root", "-np", 2, "trainer", "--train_steps=3").expect(
            0, "2 ranks"
        )
        trains_the_demo(self.bin / "trainer", self.bin / "mpirun", self.folder)
        for order in ("first", "last"):
            self.run("python", ROOT / "tests/beside_others.py", order).expect(0, "2 ranks", "1 rank")
        return seconds


@pytest.mark.large
@pytest.mark.timeout(3600)
def test_the_wheel_installs(tmp_path):
    execute([ROOT / "run", "package", "wheel"], 3000).expect(0)
    environment = VirtualEnvironment(tmp_path, sys.executable)
    environment.install(*(ROOT / "build/package").glob("lockstep-*-cp*.whl"), *OTHERS)
    print(f"fit took {environment.does_the_main_job():.0f} s")
    licences = {path.read_text() for path in tmp_path.glob("venv/lib/*/*/lockstep_programs/licences/*/SPDX")}
    assert len(licences) > 5
    # GCC's run-time libraries have an exception, and a choice of licences leaves another.
    assert [name for name in licences if name.startswith("GPL") and not re.search(" (WITH|OR) ", name)] == []
    assert "CPU build" not in environment.run("trainer", "--device=cuda", "--train_steps=1").err

    (about,) = tmp_path.glob("venv/lib/*/site-packages/torch/version.py")
    about.write_text(about.read_text() + "\ncuda = None\n")
    environment.run("trainer", "--device=cuda").expect(2, "CPU build")
    about.write_text(about.read_text() + "\n__version__ = '2.9.1+cpu'\n")
    for launcher in (["trainer"], ["trainrun", "--allow-run-as-root", "-np", 2, "trainer"]):
        environment.run(*launcher).expect(2, "but 2.9.1 is installed")


@pytest.mark.large
@pytest.mark.timeout(3600)
def test_pip_builds_the_repository_for_the_installed_pytorch(tmp_path):
    environment = VirtualEnvironment(tmp_path)
    environment.install("torch", *OTHERS)
    version = ("python", "-c", "import torch; print(torch.__version__)")
    before = environment.run(*version).expect(0).out
    environment.install(f"git+{repository_of('.', tmp_path / 'origin')}")
    assert environment.run(*version).out == before
    environment.does_the_main_job()


def torch_in(folder, version, cuda):
    (folder / "torch/lib").mkdir(parents=True)
    (folder / "torch/lib/libtorch_cpu.so").touch()
    (folder / "torch/version.py").write_text(f"__version__, cuda = {version!r}, {cuda!r}")
    return folder / "torch"


def test_pip_refuses_a_pytorch_that_it_cannot_build_for(tmp_path):
    with pytest.raises(SystemExit, match=r"2\.11 or later, not 2\.9\.1"):
        usable_torch(torch_in(tmp_path / "old", "2.9.1", None))
    library = torch_in(tmp_path / "conda", "2.13.0", "13.0") / "lib/libtorch_cpu.so"
    library.symlink_to(library.rename(tmp_path / "libtorch_cpu.so"))
    with pytest.raises(SystemExit, match="conda package"):
        usable_torch(library.parents[1])


def test_pip_takes_pytorchs_own_cuda_and_an_nccl_where_none_lies_beside_it(tmp_path):
    torch = usable_torch(torch_in(tmp_path, "2.11.0+cu126", "12.6"))
    assert {"cuda-nvcc 12.6.*", "cuda-cudart-dev 12.6.*", "nccl"} < set(package_specs(torch))
    (tmp_path / "nvidia/nccl").mkdir(parents=True)
    assert "nccl" not in package_specs(torch)


MULTI_RANK = ["parity", "resume", "virtual_ranks", "numerical_faults", "native"]
UNDER_TRAINRUN = ["hosts", "launcher", "lost_ranks", "mpirun_options", "survivors"]


@pytest.mark.large
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("mpi", "names"), [("openmpi", MULTI_RANK + UNDER_TRAINRUN), ("mpich", MULTI_RANK)])
def test_debians_own_mpi(mpi, names, unless):
    unless(os.path.exists(compiler := f"/usr/bin/mpicxx.{mpi}"), f"lib{mpi}-dev")
    command = [ROOT / "run", "test", "-q", "-n", 2, *(f"tests/test_{name}.py" for name in names)]
    if mpi == "mpich":  # these call fit
        command += ["-k", "not (python_data or uneven_lengths or adapters)"]
    execute(command, 3000, env={"LOCKSTEP_MPICXX": compiler}).expect(0, " passed")


def test_the_package_has_the_project_s_version_and_libraries():
    recipe, environment = ((ROOT / name).read_text() for name in ("deploy/recipe.yaml", "environment.yml"))
    version = execute(["trainer", "--version"]).out.split()[-1]
    assert f"version: {version}\n" in recipe
    assert f'version = "{version}"' in (ROOT / "python/pyproject.toml").read_text()
    pins = re.findall(r"- (\S+) ([\d.]+)\.\*", recipe)
    assert len(pins) > 20
    assert [name for name, pin in pins if f"- {name}={pin}" not in environment] == []


@pytest.mark.parametrize("program", ["trainer", "trainrun"])
def test_help_fits_a_screen(program):
    lines = execute([program, "--help"]).expect(0, "-np 2 trainer").out.splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("trainer --early", "--early_stopping_patience --early_stopping_min_delta"),
        ("trainer --optimizer = adam", "adam adamw"),
        ("trainer --experiment point", "pointnet_cls pointnet_seg"),
        ("trainer --datadir x", ""),
        ("trainrun re", "resize report"),
        ("trainrun --max", "--max-restarts"),
        ("trainrun logs --f", "--follow"),
        ("trainrun -np 2 trainer --model resnet1", "resnet18 resnet101 resnet152"),
    ],
)
def test_completion(line, offered):
    program = line.split()[0]
    script = f"""source {ROOT}/deploy/completion.bash; COMP_WORDS=({line}); COMP_CWORD={len(line.split()) - 1}
                 _lockstep_{program} {program}; echo "${{COMPREPLY[*]}}" """
    assert execute(["bash", "-c", script]).expect(0).out.strip() == offered


@pytest.mark.parametrize("no_colour", ["", "1"])
@pytest.mark.parametrize("launcher", [[], ["trainrun", "-np", "2", "--oversubscribe"]])
def test_only_a_terminal_gets_the_progress_bar(new_run, launcher, no_colour):
    run = new_run(train_steps=3)
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "NO_COLOR": no_colour}
    subprocess.run(
        [*launcher, "trainer", *flags_of(run.options)], stdout=theirs, env=variables, check=True, timeout=60
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert (b"\x1b" in terminal.read(4096)) == (not no_colour)
    assert "\x1b" not in (run.folder / "logs/trainer.log").read_text()
    assert "\x1b" not in run.attempt(2, env=variables, train_steps=6).expect(0).out
