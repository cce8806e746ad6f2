"""deploy/slurm.sh, trainrun and fit under Debian's Slurm."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from harness import assert_same_run, execute, wait_for
from slurm_cluster import can_run_slurm, running_cluster

ROOT = Path(__file__).parents[1]
FLAGS = dict(dtype="float32", dropout=0.2, virtual_ranks=4, checkpoint_interval=10**6, mode="train")


def cluster_of(nodes, unless):
    unless(can_run_slurm(), "root, OpenSSH, munge, slurmctld and slurmd")
    return running_cluster(nodes)


@pytest.fixture
def one_node(unless):
    with cluster_of(1, unless) as cluster:
        yield cluster


@pytest.fixture
def two_nodes(unless):
    with cluster_of(2, unless) as cluster:
        yield cluster


@pytest.fixture
def submit(one_node, tmp_path):
    """deploy/slurm.sh on two tasks without GPUs, with a trainer that is slow while a file `slow` is there."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "slow").touch()
    (tmp_path / "bin/trainer").write_text(
        f'#!/bin/sh\n[ -e slow ] && export TEST_SLEEP=0.1\nexec {shutil.which("test_trainer")} "$@"\n'
    )
    (tmp_path / "bin/trainer").chmod(0o755)
    lines = (ROOT / "deploy/slurm.sh").read_text().splitlines(keepends=True)
    (tmp_path / "slurm.sh").write_text("".join(line for line in lines if "--gpus-per-node" not in line))
    sizes = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1"]
    path = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    return lambda run, *options: one_node.submit(
        tmp_path, *sizes, *options, "slurm.sh", *run.command()[1:], env=path
    )


def ranks_of(run):
    return json.loads((run.folder / "cluster.json").read_text())["ranks"]


def hurry_after_a_step(run):
    """Its later starts are fast."""
    wait_for(lambda: len(run.lines("train")) > 1)
    (run.folder.parent / "slow").unlink()


def test_the_script_runs_to_the_end(submit, new_run):
    run = new_run(**FLAGS, train_steps=3)
    job = submit(run)
    assert job.finish() == ("COMPLETED", 0, 0), job.log.read_text()
    assert "2 ranks over MPI with shared memory" in job.log.read_text()
    assert_same_run(run, new_run(**FLAGS, train_steps=3).train())


def test_at_the_time_limit_it_saves_is_requeued_and_ends_with_the_same_bits(submit, new_run):
    run = new_run(**FLAGS, train_steps=1000)
    job = submit(run, "--time=1", "--signal=B:USR1@55")
    hurry_after_a_step(run)
    assert job.finish() == ("COMPLETED", 0, 1), job.log.read_text()
    assert "stopped on request after the checkpoint" in job.log.read_text()
    assert_same_run(run, new_run(**FLAGS, train_steps=1000).train())


def test_after_a_rank_is_killed_the_survivor_saves_and_it_is_requeued(submit, new_run):
    run = new_run(**FLAGS, train_steps=200)
    job = submit(run)
    hurry_after_a_step(run)
    os.kill(ranks_of(run)[1]["pid"], signal.SIGKILL)
    assert job.finish() == ("COMPLETED", 0, 1), job.log.read_text()
    saved = re.search(r"rank 0 has saved step (\d+),", job.log.read_text())
    assert f"resuming from step {saved[1]}" in job.log.read_text()
    assert_same_run(run, new_run(**FLAGS, train_steps=200).train())


@pytest.mark.parametrize(("how", "state"), [("scancel", "CANCELLED"), ("trainrun stop", "FAILED")])
def test_a_job_that_is_ended_saves_and_stays_ended(how, state, submit, one_node, new_run):
    run = new_run(**FLAGS, train_steps=10**6)
    job = submit(run)
    hurry_after_a_step(run)
    one_node.run(*how.split(), job.number if how == "scancel" else run.folder).expect(0)
    assert job.finish() == (state, 75, 0), job.log.read_text()
    assert [path.name for path in run.checkpoints()] == [f"step-{run.column('step')[-1]:08}"]


def test_tasks_that_mpi_does_not_join_are_refused_and_others_keep_to_their_cpus(one_node, new_run):
    for kind in ("none", "pmi2"):
        result = one_node.run("srun", "-n2", f"--mpi={kind}", *new_run().command())
        assert (result.code, "alone in MPI" in result.errors[0]) == (2, True), result.err
    assert "2 copies of trainrun" in one_node.run("srun", "-n2", "trainrun", "trainer").errors[0]
    one_node.run("srun", "-n1", "-c1", "--mpi=pmix", *new_run().command()).expect(0, "1 compute thread")


def test_an_interactive_shell_has_the_whole_job_unless_its_gpus_are_bound_to_tasks():
    job = {
        "SLURM_JOB_ID": 1,
        "SLURM_JOB_NODELIST": "a.test,b.test",
        "SLURM_STEP_NUM_TASKS": 4,
        "SLURM_PTY_PORT": 1,
    }
    command = ["trainrun", "--dry-run", "-np", 4, "trainer"]
    execute(command, env=job).expect(0, "a.test slots=2\nb.test slots=2")
    execute(command, env=job | {"SLURM_GPUS_PER_TASK": 1}).expect(2, "--gpus-per-node")


def test_two_nodes_need_no_hostfile(two_nodes, new_run, tmp_path):
    alone = new_run(**FLAGS).train()
    for launcher, hosts in (
        (["srun", "-N2", "-n3", "--mpi=pmix"], "112"),
        (["salloc", "-N2", "--ntasks-per-node=2", "trainrun"], "1122"),
        (["salloc", "-N2", "trainrun"], "12"),
        (["salloc", "-N2", "-n2", "trainrun", "-np", 3], "112"),
        (["salloc", "-N2", "srun", "--nodelist=node2", "-N1", "-n1", "trainrun", "-np", 2], "22"),
        (["salloc", "--nodelist=node2", "trainrun", "-np", 2], "22"),  # from a login node
    ):
        run = new_run(**FLAGS)
        two_nodes.run(*launcher, *run.command(), env={"PRTE_MCA_plm_ssh_agent": "false"}).expect(0)
        assert [rank["host"] for rank in ranks_of(run)] == [f"node{i}" for i in hosts], launcher
        assert_same_run(run, alone)

    (tmp_path / "fit.py").write_text(
        "import lockstep, torch\n"
        "data = [(x, int(x[0] > 0)) for x in torch.randn(20, 3)]\n"
        "lockstep.fit(torch.nn.Linear(3, 2), data, epochs=1, model_dir='fitted')\n"
    )
    job = two_nodes.submit(
        tmp_path, "-N2", f"--wrap={sys.executable} fit.py", env={"PYTHONPATH": ROOT / "python"}
    )
    assert job.finish() == ("COMPLETED", 0, 0), job.log.read_text()
    assert '"node2"' in (tmp_path / "fitted/cluster.json").read_text()
