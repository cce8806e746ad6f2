"""Makes this process a rank of the job, and ends it in a way that leaves no other rank waiting."""

import atexit
import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, ClassVar

import torch

from lockstep._engine import engine
from lockstep._errors import AgreedError, TrainingError, describe
from lockstep._launch import launched_as, refuse_other_launchers
from lockstep._loading.forks import flush
from lockstep._samples import seed_generators
from lockstep._trees import pieces_of, tree_from

STACK_SIGNAL = signal.SIGRTMIN + 1
REPORT_SECONDS = 2  # mpirun ends all ranks when one exits, and rank 0 needs this long to report first.
# The first job of a process fixes these settings.
PROCESS_SETTINGS = (
    "device", "num_threads", "rebind", "memory_limit_mb", "all_reduce_alg", "collective_timeout",
    "io_timeout", "network_interface", "base_port", "deterministic", "tf32", "cudnn_autotune",
)  # fmt: skip


class Process:
    current: ClassVar["Process | None"] = None

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.engine = engine().Rank(settings, STACK_SIGNAL, flush)
        faulthandler.register(STACK_SIGNAL, self.engine.stack_file, all_threads=False)
        self.rank: int = self.engine.rank
        self.size: int = self.engine.size
        self.device = torch.device(self.engine.device)
        self.threads = None if settings.text("virtual_ranks") != "0" else torch.get_num_threads()
        self.pid = os.getpid()
        self.collectives = 0  # The user's code has made this many collective calls.
        # A rank with nothing to compute takes part in a collective of this name through its function.
        self.stand_ins: dict[str, Callable[[Any], object]] = {}
        self.close_open_run: Callable[[], None] | None = None
        self.exit_code: int | None = None  # This is set once the job has failed.

    @staticmethod
    def join(settings: Any) -> "Process":
        """Returns this process as a rank. A later job shares it, and first closes the run of an earlier
        one."""
        refuse_other_launchers()
        if (process := Process.current) is None:
            process = Process.current = Process(settings)
            atexit.register(process.leave)
        for name in PROCESS_SETTINGS:
            if settings.given(name) and settings.text(name) != process.settings.text(name):
                raise AgreedError(
                    f"{name} is {process.settings.text(name)} in this process, since its first job"
                )
        if process.close_open_run is not None:
            process.close_open_run()
        has_virtual_ranks = settings.text("virtual_ranks") != "0"
        torch.set_num_threads(
            int(settings.text("slice_threads"))
            if has_virtual_ranks
            else process.threads or process.engine.cores
        )
        return process

    def seed(self, *key: int) -> None:
        seed_generators(*key)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(torch.initial_seed())

    def meet(self, call: str, value: Any = None) -> list[Any]:
        """Waits until every rank is at `call`, and returns their values. If one is not, the job ends."""
        if self.size == 1:
            return [value]
        return [
            pickle.loads(text)
            for _, text in self.engine.meet(self.engine.Kind.CALL, call, pickle.dumps(value))
        ]

    def meet_in_collective(self, call: str, value: Any = None) -> list[Any]:
        """Works like meet(), for a call that the user's code makes, perhaps while other ranks are idle."""
        self.collectives += 1
        arrivals = self.engine.meet(self.engine.Kind.COLLECTIVE, call, pickle.dumps(value))
        return [pickle.loads(text) for _, text in arrivals]

    def meet_unless_needed(self, call: str, value: Any = None) -> list[Any] | None:
        """Works like meet(), but returns None if other ranks are in a collective of the user's."""
        arrivals = self.engine.meet(self.engine.Kind.IDLE, call, pickle.dumps(value))
        return (
            [pickle.loads(text) for _, text in arrivals] if {name for name, _ in arrivals} == {call} else None
        )

    def meet_after_work(self, call: str, value: Any = None) -> list[Any]:
        """Works like meet(). Meanwhile this rank adds no rows to each all_gather that the others still
        make."""
        if self.size == 1:
            return [value]
        kind, payload = self.engine.Kind.IDLE, pickle.dumps(value)
        while True:
            arrivals = self.engine.meet(kind, call, payload)
            name, text = next((arrival for arrival in arrivals if arrival[0] != call), (call, b""))
            if name == call:
                return [pickle.loads(text) for _, text in arrivals]
            if name in self.stand_ins:
                self.stand_ins[name](pickle.loads(text))
            else:
                kind = self.engine.Kind.CALL  # The next meeting reports that the calls differ.

    def gather(self, call: str, parts: list[Any]) -> list[Any]:
        """Moves all ranks' parts to rank 0, where they follow each other by rank. They travel one at a time,
        so that no rank holds more than a few copies of one."""
        by_rank = [list[Any]() for _ in range(self.size)]
        by_rank[0] = parts[:] if self.rank == 0 else []
        del parts[: len(by_rank[0])]
        parts.reverse()
        while any(arrivals := self.meet(call, [parts.pop()] if parts else [])):
            for of_rank, arrived in zip(by_rank, arrivals, strict=True):
                of_rank += arrived * (self.rank == 0)
        ctypes.CDLL(None).malloc_trim(0)  # The heap would keep what this rank has sent.
        self.meet(call)
        return [part for of_rank in by_rank for part in of_rank]

    def leave(self) -> None:
        if os.getpid() != self.pid:
            return
        if self.exit_code is not None:  # The other ranks have exited, so MPI can't be ended.
            flush()
            os._exit(self.exit_code)
        try:
            if self.close_open_run is not None:
                self.close_open_run()
        except TrainingError as error:
            report_and_exit(error)
        self.meet("the end of the script")
        self.engine.leave()


def packed(tree: Any) -> bytearray:
    """Returns a tree with tensors as a value for a meeting, which unpacked() reads."""
    return bytearray().join(pieces_of(tree))


unpacked = tree_from


def report(error: BaseException) -> int:
    """Logs an exception that the script has not caught, has the last finished step saved, and returns the
    exit code."""
    process, (code, text) = Process.current, describe(error)
    if process is None or isinstance(error, AgreedError):
        if (launched_as() or (0, 1))[0] == 0:
            engine().error(text)
        elif process is None:
            time.sleep(REPORT_SECONDS)
    else:
        process.engine.fail(code, text)
        process.close_open_run = None
        process.exit_code = code if process.size > 1 else None
    return code


def report_and_exit(error: BaseException) -> None:
    """Ends the process from a place where Python would swallow the exception."""
    code = report(error)
    flush()
    os._exit(code)


def report_exceptions() -> None:
    """Has the engine report what the script does not catch, unless that concerns no run and no other rank."""
    earlier, pid = sys.excepthook, os.getpid()
    if getattr(earlier, "__module__", None) == __name__:
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        process = Process.current
        concerns_the_job = process is not None and (process.size > 1 or process.close_open_run is not None)
        if (
            os.getpid() != pid
            or hasattr(sys, "ps1")
            or not (concerns_the_job or isinstance(error, TrainingError))
        ):
            return earlier(kind, error, trace)
        if earlier is not sys.__excepthook__:
            earlier(kind, error, trace)
        sys.exit(report(error))

    sys.excepthook = hook
