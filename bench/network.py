"""Hosts as network namespaces on a bridge of their own, each with a host name and a real sshd."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

SSHD = "/usr/sbin/sshd"


def can_make_hosts() -> bool:
    tools = Path(SSHD).exists() and shutil.which("ip") and shutil.which("ssh")
    return (
        bool(tools)
        and subprocess.run(["unshare", "--net", "true"], stderr=subprocess.DEVNULL).returncode == 0
    )


def sh(line: str) -> str:
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True, timeout=30).stdout


class Network:
    """Host i is node<i>, at 10.77.0.<i>. Each sees a folder of its own at `private`."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder, self.hosts = folder, range(1, count + 1)
        self.prefix = f"lockstep{os.getpid()}-"
        self.private = folder / "private"
        self.ssh = ["--mca", "plm_rsh_args", f"-F {folder}/ssh_config"]

    def __enter__(self) -> Self:
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self) -> None:
        folder, hub = self.folder, f"{self.prefix}hub"
        self.private.mkdir()
        sh(f"ssh-keygen -q -t ed25519 -N '' -f {folder}/key")
        (folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"10.77.0.{i} node{i}\n" for i in range(1, 10))
        )
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/key\nStrictHostKeyChecking no\n"
            "UserKnownHostsFile /dev/null\nLogLevel ERROR\n"
            "KexAlgorithms curve25519-sha256\nConnectTimeout 3\n"
        )
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\nPidFile none\n"
            f"PasswordAuthentication no\nSetEnv HOME={folder}\n"
        )
        sh(f"ip netns add {hub} && ip -n {hub} link add hub type bridge && ip -n {hub} link set hub up")
        for i in self.hosts:
            (folder / f"node{i}").mkdir()
            name = f"{self.prefix}{i}"
            sh(
                f"ip netns add {name} && "
                f"ip -n {hub} link add port{i} up master hub type veth peer name eth0 netns {name}"
            )
            sh(
                f"ip -n {name} addr add 10.77.0.{i}/24 dev eth0 && "
                f"ip -n {name} link set eth0 up && ip -n {name} link set lo up"
            )
            subprocess.run(self.on(i, [SSHD, "-f", folder / "sshd_config"]), check=True, timeout=30)
            deadline = time.monotonic() + 60
            while ":22" not in sh(f"ip netns exec {name} ss -ltn"):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"sshd does not listen in {name}")
                time.sleep(0.02)

    def on(self, host: int, command: Sequence[object]) -> list[str]:
        setup = (
            f"hostname node{host} && mount --bind {self.folder}/hosts /etc/hosts && "
            "mount -t tmpfs none /dev/shm && "
            f"mount -t tmpfs none /run && mkdir /run/sshd && "
            f"mount --bind {self.folder}/node{host} {self.private}"
        )
        enter = ["ip", "netns", "exec", f"{self.prefix}{host}", "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", f'{setup} && exec "$@"', "-", *map(str, command)]

    def trainrun(self, *arguments: object, host: int = 1) -> list[str]:
        return self.on(host, ["trainrun", *self.ssh, *arguments])

    def cut_off(self, host: int) -> None:
        sh(f"ip -n {self.prefix}hub link set port{host} down")

    def reconnect(self, host: int) -> None:
        sh(f"ip -n {self.prefix}hub link set port{host} up")

    def add_decoys(self) -> None:
        """The same unconnected bridge on every host, as Docker makes."""
        for i in self.hosts:
            ip = f"ip -n {self.prefix}{i}"
            sh(
                f"{ip} link add docker0 up type veth peer name far && "
                f"{ip} link set far up && {ip} addr add 172.17.0.1/16 dev docker0"
            )

    def processes(self, host: int | str) -> dict[int, str]:
        """{pid: name} of the living."""
        found = {}
        for pid in sh(f"ip netns pids {self.prefix}{host}").split():
            with contextlib.suppress(OSError):
                found[int(pid)] = Path(f"/proc/{pid}/comm").read_text().strip()
        return found

    def workers(self) -> list[int]:
        return [
            pid for i in self.hosts for pid, name in self.processes(i).items() if name.endswith("trainer")
        ]

    def __exit__(self, *_: object) -> None:
        for host in (*self.hosts, "hub"):
            with contextlib.suppress(subprocess.CalledProcessError):
                for pid in self.processes(host):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                sh(f"ip netns del {self.prefix}{host}")
