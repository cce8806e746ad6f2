"""Runs one rank's data processes: a supervisor, and the workers that it forks.

loader/python/processes.cpp is the other side. Each worker has three descriptors: a socket, shared memory, and
a file for its stack.
"""

import faulthandler
import functools
import itertools
import json
import os
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lockstep._fields import Message
from lockstep._launch import DATA_PROCESS_VARIABLE
from lockstep._loading.forks import ending_of, flush, in_child, reopen_files
from lockstep._loading.source import Source
from lockstep._loading.worker import RETIRED, WORKER_STATUS, Worker, error_message, prepare_for
from lockstep._orphans import die_with, outlast_stop_signals
from lockstep._serve import DESCRIPTORS_PER_WORKER


class Channel(NamedTuple):
    socket: int
    memory: int
    stack: int

    def send(self, message: Message) -> None:
        with open(self.socket, "w", encoding="utf-8", errors="replace", closefd=False) as stream:
            stream.write(json.dumps(message, ensure_ascii=False) + "\n")

    def hand_over(self, request: bytes) -> None:
        """Leaves a request for the worker that the supervisor forks in this one's place."""
        os.ftruncate(self.memory, WORKER_STATUS.size)
        os.pwrite(self.memory, WORKER_STATUS.pack(0, 0, RETIRED, 0) + request, 0)

    def handed_over(self) -> bytes | None:
        if WORKER_STATUS.unpack(os.pread(self.memory, WORKER_STATUS.size, 0))[2] != RETIRED:
            return None
        return os.pread(self.memory, os.fstat(self.memory).st_size, WORKER_STATUS.size)


def work(make_worker: Callable[[], Worker], channel: Channel, first_requests: Sequence[bytes]) -> None:
    reopen_files()
    worker = make_worker()
    # The stack is written on a crash, and when the trainer has given up waiting.
    faulthandler.enable(channel.stack, all_threads=False)
    faulthandler.register(signal.SIGUSR2, channel.stack, all_threads=False)
    with open(channel.socket, "rb", closefd=False) as requests:
        for line in itertools.chain(first_requests, requests):
            if not worker.is_fit_for(request := json.loads(line)):
                return channel.hand_over(line)
            reply = worker.answer(request)
            flush()
            channel.send(reply)


def supervise(name: str, load: Callable[[], Source], kind: type[Worker], descriptors: Sequence[int]) -> None:
    """Serves the data that `load` gives. This process must lead its group, and die with its parent."""
    parent = os.getppid()
    channels = [
        Channel(*descriptors[at:][:DESCRIPTORS_PER_WORKER])
        for at in range(0, len(descriptors), DESCRIPTORS_PER_WORKER)
    ]
    os.environ[DATA_PROCESS_VARIABLE] = "1"
    outlast_stop_signals()
    torch.set_num_threads(1)
    try:
        source = load()
    except BaseException as error:
        return channels[0].send(error_message(name, error))
    source.open_tables()

    # The supervisor fetches nothing, so each worker that it forks gets the data as it was given.
    def start(place: int, *first_requests: bytes) -> int:
        channel = channels[place]
        os.pwrite(channel.memory, bytes(WORKER_STATUS.size), 0)
        make_worker = functools.partial(kind, source, channel.memory, (place, len(channels)))
        return in_child(functools.partial(work, make_worker, channel, first_requests))

    place_of = {start(place): place for place in range(len(channels))}
    # From here on, any process that the workers have started dies with them.
    signal.signal(signal.SIGHUP, lambda *_: os.killpg(0, signal.SIGKILL))
    die_with(parent, signal.SIGHUP)
    try:
        while place_of:
            pid, status = os.wait()
            if (place := place_of.pop(pid, None)) is None:
                continue
            if (request := channels[place].handed_over()) is None:
                channels[place].send({"died": ending_of(status)})
            else:
                prepare_for(source, json.loads(request))
                place_of[start(place, request)] = place
        signal.pause()
    finally:
        os.killpg(0, signal.SIGKILL)
