"""A real Slurm, with munge, in network namespaces of its own."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from bench.network import Network, can_make_hosts
from harness import execute, wait_for

DAEMONS = {name: f"/usr/sbin/{name}" for name in ("munged", "slurmctld", "slurmd")}
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1({first})
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=20
MailProg=/bin/true
PartitionName=all Nodes=ALL Default=YES
"""


def can_run_slurm():
    return can_make_hosts() and all(map(os.path.exists, DAEMONS.values())) and shutil.which("sbatch")


class Cluster:
    """A single node talks to itself on loopback."""

    def __init__(self, network):
        self.network, folder = network, network.folder
        addresses = ["127.0.0.1"] if len(network.hosts) == 1 else [f"10.77.0.{i}" for i in network.hosts]
        nodes = "".join(
            f"NodeName=node{i} NodeAddr={address} CPUs=4\n" for i, address in enumerate(addresses, 1)
        )
        (folder / "slurm.conf").write_text(nodes + CONFIGURATION.format(folder=folder, first=addresses[0]))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which, unlike 2, it never opens
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self.start(1, "munged", "--force", f"--socket={folder}/munge", *files)
        self.start(1, "slurmctld")
        for host in network.hosts:
            self.start(host, "slurmd")
        wait_for(lambda: self.run("sinfo", "-h", "-o", "%T %D").out.split() == ["idle", str(len(addresses))])

    def start(self, host, daemon, *arguments):
        command = self.network.on(host, [DAEMONS[daemon], *arguments])
        subprocess.run(command, env=os.environ | self.variables, check=True, timeout=30)

    def run(self, *command, env=None, cwd=None):
        return execute(self.network.on(1, command), env=self.variables | (env or {}), cwd=cwd)

    def submit(self, folder, *arguments, env=None):
        """The job's output goes to `folder`."""
        result = self.run("sbatch", "--parsable", "--output=job.log", *arguments, env=env, cwd=folder)
        return BatchJob(self, result.expect(0).out.strip(), folder / "job.log")


class BatchJob:
    def __init__(self, cluster, number, log):
        self.cluster, self.number, self.log = cluster, number, log

    def about(self):
        words = self.cluster.run("scontrol", "show", "job", self.number).expect(0).out.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def finish(self):
        """Returns its state, its exit code and how often it was requeued."""
        wait_for(lambda: self.about()["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"), 150, 0.5)
        about = self.about()
        return about["JobState"], int(about["ExitCode"].split(":")[0]), int(about["Restarts"])


@contextlib.contextmanager
def running_cluster(nodes):
    # Not in pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder), nodes) as network:
        yield Cluster(network)
