"""Prepares a forked process to read the user's data, and runs a function in one."""

import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import stat
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lockstep._errors import DataError, TrainingError, describe
from lockstep._launch import DATA_PROCESS_VARIABLE
from lockstep._orphans import die_with
from lockstep._trees import pieces_of, tree_from

MFD_CLOEXEC = 1

Result = TypeVar("Result")


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def new_memory() -> int:
    """Returns the descriptor of a file in memory. Not every Python is built with os.memfd_create."""
    return int(ctypes.CDLL(None).memfd_create(b"lockstep-data", MFD_CLOEXEC))


def in_child(work: Callable[[], object]) -> int:
    """Forks a process that does the work and exits, or dies with this one. Returns its pid."""
    parent = os.getpid()
    flush()
    with warnings.catch_warnings():  # A DataLoader forks likewise.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        pid = os.fork()
    if pid > 0:
        return pid
    try:
        die_with(parent, signal.SIGKILL)
        gc.freeze()  # A collection would copy every page that has an object, and might free a GPU's tensor.
        signal.set_wakeup_fd(-1)
        torch.set_num_threads(1)  # The parent's thread pool has not come along.
        work()
        flush()
        os._exit(0)
    finally:
        os._exit(1)


def reopen_files() -> None:
    """Gives this process its own position in each file that is open for reading, as a data set's may be."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_file = descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode)
            if is_file and not flags & (os.O_WRONLY | os.O_APPEND):
                copy = os.open(f"/proc/self/fd/{descriptor}", flags & os.O_ACCMODE)
                os.lseek(copy, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(copy, descriptor, os.get_inheritable(descriptor))
                os.close(copy)


def ending_of(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with code {code}"
    hint = " (as when memory runs out)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def outcome_of(function: Callable[[], Any]) -> list[Any]:
    """Returns the pieces of (result, error, the error's cause)."""
    try:
        return pieces_of((function(), None, None))
    except TrainingError as error:
        return pieces_of((None, error, error.__cause__ if isinstance(error.__cause__, DataError) else None))
    except Exception as error:
        return pieces_of((None, TrainingError(describe(error)[1]), None))


def in_a_copy(function: Callable[[], Result]) -> Result:
    """Calls the function in a copy of this process, so that it leaves no trace in the user's objects."""
    # A process that the function starts must end too. In a data process, the supervisor's group sees to that.
    has_own_group = DATA_PROCESS_VARIABLE not in os.environ

    def work() -> None:
        if has_own_group:
            os.setpgid(0, 0)
        reopen_files()
        with open(file.fileno(), "wb", closefd=False) as own:
            own.writelines(outcome_of(function))

    with open(new_memory(), "rb") as file:
        pid = in_child(work)
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                os.killpg(pid, signal.SIGKILL)
            _, status = os.waitpid(pid, 0)
        file.seek(0)
        reply = bytearray(file.read())
    if status != 0 or not reply:
        raise TrainingError(f"the process that tried the data {ending_of(status)}")
    result, error, cause = tree_from(reply)
    if error is not None:
        raise error from cause
    return result
