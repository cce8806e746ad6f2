"""The deployment recipes that can be checked without their platform. tests/test_slurm.py runs Slurm's."""

import shlex
import shutil
from pathlib import Path

import yaml

from harness import execute

DEPLOY = Path(__file__).parents[1] / "deploy"


def test_systemd_accepts_the_unit(unless):
    unless(shutil.which("systemd-analyze"), "systemd")
    result = execute(["systemd-analyze", "verify", DEPLOY / "lockstep@.service"]).expect(0)
    assert [
        line for line in result.err.splitlines() if "lockstep" in line
    ] == []  # it only warns of a wrong key


def test_a_worker_pod_saves_before_it_goes(new_run, unless):
    pod = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c"]
    unless(execute([*pod, "command -v pkill"]).code == 0, "process namespaces (root) and procps")
    job = yaml.safe_load((DEPLOY / "mpijob.yaml").read_text())
    (worker,) = job["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
    run = new_run(train_steps=10**6, checkpoint_interval=10**6, mode="train")
    script = (
        f"trainrun -np 2 --oversubscribe {shlex.join(run.command())} & "
        f"until [ -s {run.folder}/metrics.jsonl ]; do sleep 0.1; done; "
        + shlex.join(worker["lifecycle"]["preStop"]["exec"]["command"])
    )
    execute([*pod, script])  # its end kills all that is left, as a pod's does
    assert [path.name for path in run.checkpoints()] == [f"step-{run.column('step')[-1]:08}"]
