"""What trainrun hands to mpirun: mappings, users, and which mpirun it takes."""

import fcntl
import json
import shutil
import subprocess

import pytest

from harness import execute

REPORT = ["sh", "-c", "echo @ $OMPI_COMM_WORLD_RANK $(taskset -cp $$ | cut -d: -f2)"]


@pytest.fixture
def cores(unless):
    unless(execute(["mpirun", "-np", 2, "--bind-to", "core", "true"]).code == 0, "two cores")


@pytest.mark.parametrize(
    "options",
    [
        "-np 2 --bynode",
        "--npersocket 2",
        "--pernode",
        "-np 1 --cpus-per-proc 2",
        "-np 1 --cpu-set 1",
        "--rankfile ranks",
    ],
)
@pytest.mark.usefixtures("cores")
def test_mpiruns_older_mappings_place_the_ranks_as_it_does(options, tmp_path):
    (tmp_path / "ranks").write_text("rank 0=localhost slot=1\nrank 1=localhost slot=0  # swapped\n")

    def placed(launcher):
        lines = execute([launcher, *options.split(), *REPORT], cwd=tmp_path).expect(0).out.splitlines()
        binds = "cpu" in options or "rankfile" in options
        return sorted(line.split()[1 : 3 if binds else 2] for line in lines if line.startswith("@"))

    assert placed("trainrun") == placed("mpirun") != []


@pytest.mark.usefixtures("cores")
def test_cpus_per_proc_is_not_dropped_beside_a_cpu_set():
    """Open MPI 5 takes the two together, and 4.1 refuses them."""

    def outcome(launcher):
        result = execute([launcher, "-np", 1, "--cpu-set", "0,1", "--cpus-per-proc", 2, *REPORT])
        return result.code, [line for line in result.out.splitlines() if line.startswith("@")]

    assert outcome("trainrun") == outcome("mpirun") != (0, [])


@pytest.mark.parametrize("line", ["w1.test username=first.last", "first.last@w1", "first_last@w1.test"])
def test_ssh_gets_the_users_name(line, tmp_path):
    (tmp_path / "hosts").write_text(line)
    (tmp_path / "agent").write_text(
        '#!/bin/sh\necho "$1 $2 $3" >>calls\necho 1 1 0 =all\n[ $(wc -l <calls) = 1 ]\n'
    )
    (tmp_path / "agent").chmod(0o755)
    execute(
        ["trainrun", "--mca", "plm_rsh_agent", tmp_path / "agent", "--hostfile", "hosts", "true"],
        cwd=tmp_path,
    )
    host = "w1.test" if "test" in line else "w1"
    by_mpirun = (tmp_path / "calls").read_text().splitlines()[1]
    assert by_mpirun.startswith(line if "_" in line else f"-l first.last {host}")


def test_a_users_name_with_a_dot_must_be_every_hosts():
    execute(["trainrun", "--dry-run", "-H", "a.b@w1.test,w2.test", "true"]).expect(
        2, "w2.test has another", ".ssh/config"
    )


def test_another_mpis_launcher_is_named(unless, tmp_path, new_run):
    unless(hydra := shutil.which("mpirun.mpich"), "MPICH")
    (tmp_path / "mpirun").symlink_to(hydra)
    execute([shutil.copy(shutil.which("trainrun"), tmp_path), "true"]).expect(2, "HYDRA", "Open MPI 4.1 or 5")
    result = execute([hydra, "-np", 2, *new_run().command()])
    assert (result.code, "alone in MPI" in result.errors[0], "Open MPI v" in result.errors[0]) == (
        2,
        True,
        True,
    )


def test_stop_never_signals_the_number_of_another_hosts_process(tmp_path):
    """On Lustre, a lock that is held elsewhere looks like this one."""
    (tmp_path / "logs").mkdir()
    (tmp_path / "cluster.json").write_text(json.dumps({"ranks": []}))
    (tmp_path / "control.token").write_text("token")
    with (tmp_path / "logs/.trainrun.lock").open("w") as lock:
        print("another-host", end="", file=lock, flush=True)
        hold = lambda: fcntl.lockf(lock, fcntl.LOCK_EX)  # noqa: E731
        with subprocess.Popen(["sleep", "60"], preexec_fn=hold, pass_fds=[lock.fileno()]) as bystander:
            try:
                execute(["trainrun", "stop", tmp_path, "--timeout", 1]).expect(69, "no rank")
                assert bystander.poll() is None
            finally:
                bystander.kill()
