"""Runs one rank's data processes: a supervisor that calls the user's function, and the workers that it forks.

loader/python/processes.cpp starts it with SOURCE, the rank's pid, the first descriptor and the number of
workers. Each worker has three descriptors: a socket, shared memory, and a file for its stack.
"""

# ruff: noqa: E402
import gc

gc.disable()  # The imports leave no garbage, and looking for some would take a third of their time.

import faulthandler
import importlib
import importlib.util
import json
import os
import signal
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lockstep._fields import Message
from lockstep._job import DATA_PROCESS_VARIABLE
from lockstep._orphans import die_with
from lockstep._samples import DataError, check_dataset, seed_generators
from lockstep._worker import Source, Worker, error_message


def call(source: str) -> Any:
    place, _, function = source.rpartition(":")
    if not place.endswith(".py"):
        module = importlib.import_module(place)
    elif (
        Path(place).is_file()
        and (spec := importlib.util.spec_from_file_location("lockstep_data_source", place))
        and spec.loader
    ):
        sys.path.insert(0, str(Path(place).absolute().parent))  # Python does the same for a script.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        raise DataError(f"{place} does not exist on this host")
    if not callable(getattr(module, function, None)):
        raise DataError(f"{place} has no function '{function}'")
    return getattr(module, function)()


def load(name: str) -> Source:
    sys.argv = [name.rpartition(":")[0]]
    seed_generators()  # This makes a random_split() the same on every rank and in every start.
    parts = call(name)
    if isinstance(parts, tuple) and len(parts) == 2:
        parts = {"train": parts[0], "eval": parts[1]}
    if not isinstance(parts, Mapping) or not parts or not set(parts) <= set(vars(Source())):
        given = f"the keys {list(parts)}" if isinstance(parts, Mapping) else f"a {type(parts).__name__}"
        raise DataError(
            f"expected (train, eval), or a dict of train, eval, collate_fn and metrics, not {given}"
        )
    source = Source(**parts)
    for role, data in (("training", source.train), ("evaluation", source.eval)):
        if data is not None:
            check_dataset(data, role)
    return source


def send(socket: int, message: Message) -> None:
    with open(socket, "w", encoding="utf-8", errors="replace", closefd=False) as stream:
        stream.write(json.dumps(message, ensure_ascii=False) + "\n")


def work(source: Source, socket: int, memory: int, stack: int) -> None:
    # The stack is written on a crash, and when the trainer has given up waiting.
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
    worker = Worker(source, memory)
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


def main(name: str, rank: int, first: int, workers: int) -> None:
    gc.freeze()  # Later collections skip what the imports made, so forked workers keep sharing its pages.
    gc.enable()
    die_with(rank, signal.SIGKILL)
    os.environ[DATA_PROCESS_VARIABLE] = "1"
    # A scheduler sends these signals to every process of a job, and the rank needs data until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    torch.set_num_threads(1)
    sockets = range(first, first + 3 * workers, 3)
    try:
        source = load(name)
    except BaseException as error:
        send(first, error_message(name, error))
        return

    # The supervisor fetches nothing, since all workers would share a file that the first sample opens.
    supervisor, socket_of = os.getpid(), {}
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # DataLoader forks likewise.
    for socket in sockets:
        if (pid := os.fork()) == 0:
            try:
                die_with(supervisor, signal.SIGKILL)
                work(source, socket, socket + 1, socket + 2)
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


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
