"""Runs one rank's data processes: a supervisor, and the workers that it forks.

loader/python/processes.cpp is the other side. Each worker has three descriptors: a socket, shared memory, and
a file for its stack.
"""

import faulthandler
import json
import os
import signal
import warnings
from collections.abc import Callable, Sequence

import torch

from lockstep._fields import Message
from lockstep._launch import DATA_PROCESS_VARIABLE
from lockstep._orphans import die_with
from lockstep._worker import WORKER_STATUS, Source, Worker, error_message


def send(socket: int, message: Message) -> None:
    with open(socket, "w", encoding="utf-8", errors="replace", closefd=False) as stream:
        stream.write(json.dumps(message, ensure_ascii=False) + "\n")


def work(worker: Worker, socket: int, stack: int) -> None:
    # The stack is written on a crash, and when the trainer has given up waiting.
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
    with open(socket, closefd=False) as requests:
        for line in requests:
            send(socket, worker.answer(json.loads(line)))


def ending_of(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal.Signals(-code).name}" + " (as when memory runs out)" * (
        code == -signal.SIGKILL
    )


def supervise(
    name: str, load: Callable[[], Source], kind: type[Worker], rank: int, descriptors: Sequence[int]
) -> None:
    """Serves the data that `load` gives to the process `rank`. This process must lead its group."""
    die_with(rank, signal.SIGKILL)
    os.environ[DATA_PROCESS_VARIABLE] = "1"
    # A scheduler sends these signals to every process of a job, and the rank needs data until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    torch.set_num_threads(1)
    try:
        source = load()
    except BaseException as error:
        send(descriptors[0], error_message(name, error))
        return

    # The supervisor fetches nothing, since all workers would share a file that the first sample opens.
    supervisor, socket_of = os.getpid(), {}
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # DataLoader forks likewise.
    for socket, memory, stack in zip(*(descriptors[place::3] for place in range(3)), strict=True):
        if (pid := os.fork()) == 0:
            try:
                die_with(supervisor, signal.SIGKILL)
                os.pwrite(memory, bytes(WORKER_STATUS.size), 0)
                work(kind(source, memory), socket, stack)
            finally:
                os._exit(0)
        socket_of[pid] = socket

    # From here on, any process that the workers have started dies with them.
    signal.signal(signal.SIGHUP, lambda *_: os.killpg(0, signal.SIGKILL))
    die_with(rank, signal.SIGHUP)
    try:
        while socket_of:
            pid, status = os.wait()
            if pid in socket_of:
                send(socket_of.pop(pid), {"died": ending_of(status)})
        signal.pause()
    finally:
        os.killpg(0, signal.SIGKILL)
