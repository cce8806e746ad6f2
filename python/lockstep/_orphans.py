"""Keeps a process from outliving the one that started it."""

import ctypes
import os

PR_SET_PDEATHSIG = 1


def die_with(parent: int, signal_number: int) -> None:
    """Has Linux send this process the signal when `parent` ends, however that happens."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal_number))
    if os.getppid() != parent:  # The parent has already ended.
        os._exit(1)
