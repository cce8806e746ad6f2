"""Forks the ranks' data processes from the script that has called fit, as a DataLoader forks its workers.

The data is then neither pickled nor copied, and has the script's module settings, open files and closures.
lockstep/_serve.py is the other side.
"""

import contextlib
import fcntl
import functools
import os
import secrets
import signal
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from lockstep._launch import LAUNCHERS
from lockstep._loading.forks import in_child
from lockstep._loading.processes import supervise
from lockstep._loading.source import Source
from lockstep._loading.worker import Worker
from lockstep._orphans import outlast_stop_signals
from lockstep._serve import DESCRIPTORS_PER_WORKER, NUMBER

CREDENTIALS = struct.Struct("3i")  # These are a process's pid, uid and gid.


def new_address() -> str:
    return f"lockstep-data-{secrets.token_hex(8)}"


def serve_rank(connection: socket.socket, rank: int, source: Source, kind: type[Worker]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    os.sched_setaffinity(0, os.sched_getaffinity(rank))
    variables = dict(
        entry.partition("=")[::2]
        for entry in os.fsdecode(Path(f"/proc/{rank}/environ").read_bytes()).split("\0")
    )
    os.environ.update({name: variables[name] for names in LAUNCHERS for name in names if name in variables})
    (workers,) = NUMBER.unpack(connection.recv(NUMBER.size))
    messages = [socket.recv_fds(connection, 1, DESCRIPTORS_PER_WORKER) for _ in range(workers)]
    # The rank says no more, so Linux signals the whole group only when the connection closes.
    fcntl.fcntl(connection, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.send(NUMBER.pack(os.getpid()))
    supervise(
        "the data", lambda: source, kind, [one for _, descriptors, _, _ in messages for one in descriptors]
    )


def serve(listener: socket.socket, source: Source, kind: type[Worker]) -> None:
    os.setsid()  # A terminal's Ctrl-C is for the script, and the ranks need data until they have saved.
    outlast_stop_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    source.open_tables()
    while True:
        with listener.accept()[0] as connection:
            rank, user, _ = CREDENTIALS.unpack(
                connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
            )
            if user == os.geteuid():  # Any user of the host can reach the address.
                in_child(functools.partial(serve_rank, connection, rank, source, kind))


@contextlib.contextmanager
def serving(address: str, source: Source, kind: type[Worker]) -> Iterator[None]:
    """Serves the source, as it is now, until the block ends."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        server = in_child(functools.partial(serve, listener, source, kind))
    try:
        yield
    finally:
        os.kill(server, signal.SIGKILL)
        os.waitpid(server, 0)
