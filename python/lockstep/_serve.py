"""Gives a trainer its data processes: python -m lockstep._serve SOURCE RANK_PID FIRST_DESCRIPTOR WORKERS

loader/python/processes.cpp starts it. Under fit, the processes are forked from the user's script, and this
one only holds the connection to that. So it imports nothing large until it knows that it must.
"""

import gc
import os
import signal
import socket
import struct
import sys
from collections.abc import Sequence

from lockstep._errors import TrainingError
from lockstep._orphans import die_with, outlast_stop_signals

SERVER_VARIABLE = "LOCKSTEP_DATA_SERVER"
DESCRIPTORS_PER_WORKER = 3
NUMBER = struct.Struct("i")


def connect(address: str, descriptors: Sequence[int]) -> tuple[socket.socket, int]:
    """Has lockstep/_loading/server.py serve the descriptors. Returns the connection, and the pid of a process
    group that lives until that closes."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.connect(f"\0{address}")
        connection.send(NUMBER.pack(len(descriptors) // DESCRIPTORS_PER_WORKER))
        for first in range(0, len(descriptors), DESCRIPTORS_PER_WORKER):
            socket.send_fds(connection, [b"w"], descriptors[first : first + DESCRIPTORS_PER_WORKER])
        return connection, NUMBER.unpack(connection.recv(NUMBER.size))[0]
    except (OSError, struct.error) as error:
        raise TrainingError(
            f"cannot get the data from the script that called fit: {error}. Ranks on other hosts need "
            "hostfile="
        ) from None


def main(name: str, rank: int, first: int, workers: int) -> None:
    die_with(rank, signal.SIGKILL)
    descriptors = range(first, first + DESCRIPTORS_PER_WORKER * workers)
    if address := os.environ.get(SERVER_VARIABLE):
        outlast_stop_signals()
        connection, _ = connect(address, descriptors)
        os.closerange(descriptors.start, descriptors.stop)
        connection.recv(1)
        return

    gc.disable()  # The imports leave no garbage, and looking for some would take a third of their time.
    from lockstep._loading.data_source import load
    from lockstep._loading.graph_worker import GraphWorker
    from lockstep._loading.processes import supervise

    gc.freeze()
    gc.enable()
    supervise(name, lambda: load(name), GraphWorker, descriptors)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
