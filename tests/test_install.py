"""Installed elsewhere, and at a terminal."""

import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import execute, flags_of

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
def test_the_conda_package_installs(tmp_path, unless):
    unless(shutil.which("micromamba"), "micromamba")
    execute([ROOT / "run", "package"], 3000).expect(0)
    channels = ["-c", ROOT / "build/package", "-c", "conda-forge"]
    execute(["micromamba", "create", "-y", "-p", tmp_path / "env", *channels, "lockstep"], 600).expect(0)
    trains_the_demo(tmp_path / "env/bin/trainer", tmp_path / "env/bin/mpirun", tmp_path)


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
        ("trainrun re", "report"),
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
def test_only_a_terminal_gets_the_progress_bar(new_run, no_colour):
    run = new_run(train_steps=3)
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "NO_COLOR": no_colour}
    subprocess.run(["trainer", *flags_of(run.options)], stdout=theirs, env=variables, check=True, timeout=60)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert (b"\x1b" in terminal.read(4096)) == (not no_colour)
    assert "\x1b" not in (run.folder / "logs/trainer.log").read_text()
    assert "\x1b" not in run.attempt(2, env=variables, train_steps=6).expect(0).out
