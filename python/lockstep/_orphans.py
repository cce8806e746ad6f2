"""Keeps a process alive for as long as the one that started it, and no longer."""

import ctypes
import os
import signal

PR_SET_PDEATHSIG = 1


def die_with(parent: int, signal_number: int) -> None:
    """Has Linux send this process the signal when `parent` ends, however that happens."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal_number))
    if os.getppid() != parent:  # The parent has already ended.
        os._exit(1)


def outlast_stop_signals() -> None:
    """A scheduler sends these to every process of a job, but a rank needs its data until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
