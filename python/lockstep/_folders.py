"""Locks a run folder for a call, and manages the private files that the call has in it."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from lockstep._errors import TrainingError

DATA_FILE, SOURCE_FILE = "data.pt", "lockstep_source.py"
OWNER_FILE = ".owner"  # The name must match job/run_folder.h.
SCRATCH_PREFIX = ".lockstep-"
PATIENCE_SECONDS = 3  # A job that was just stopped may take a moment to let go.


class FolderInUseError(TrainingError):
    """Another call or trainer holds the run folder's lock."""


def try_lock(descriptor: int) -> bool:
    """Returns whether the lock was taken. As in the trainer, a file system without locks refuses nobody."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno != errno.EWOULDBLOCK
    return True


def is_held(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            return not try_lock(file.fileno())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def made(folder: Path) -> Iterator[None]:
    """Makes `folder`, and later removes new folders that stay empty, so that a refused call leaves none."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in missing:
                path.rmdir()


def take_lock(folder: Path) -> int:
    """Takes .owner, once no trainer has the folder either. The other side is worker/train/folder_lock.cpp."""
    path, deadline = folder / OWNER_FILE, time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        if not is_held(folder / ".lock"):
            (folder / "fit").mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666)
            # The last owner deletes the file before it lets go.
            if try_lock(descriptor) and os.fstat(descriptor).st_nlink > 0:
                return descriptor
            os.close(descriptor)
        time.sleep(PATIENCE_SECONDS / 100)
    raise FolderInUseError(f"another trainer is using {folder}; stop it, or choose another model_dir")


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[str]:
    """Locks the folder, yields the token for its trainers, and finally deletes the user's data from it."""
    fit_folder = folder / "fit"
    with made(fit_folder):
        descriptor, token = take_lock(folder), secrets.token_hex(8)
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, token.encode())
            for leftover in fit_folder.glob(f"{SCRATCH_PREFIX}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            yield token
        finally:
            for path in (fit_folder / DATA_FILE, fit_folder / SOURCE_FILE, folder / OWNER_FILE):
                path.unlink(missing_ok=True)
            os.close(descriptor)


def first_free(folders: Iterator[Path], held: contextlib.ExitStack) -> tuple[Path, str]:
    """Locks the first free folder for as long as `held` lasts, and returns it with its token."""
    while True:
        with contextlib.suppress(FolderInUseError):
            folder = next(folders)
            return folder, held.enter_context(owning(folder))


def has_run(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*")) or (folder / "search.json").exists()


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yields a private folder in `folder`, so that files can be moved. Those of killed calls are removed."""
    with made(folder):
        for lock in folder.glob(f"{SCRATCH_PREFIX}*/.in-use"):
            with contextlib.suppress(OSError):
                if lock.stat().st_uid == os.geteuid() and not is_held(lock):
                    shutil.rmtree(lock.parent)
        with (
            tempfile.TemporaryDirectory(dir=folder, prefix=SCRATCH_PREFIX) as name,
            open(f"{name}/new", "wb") as file,
        ):
            try_lock(file.fileno())
            os.rename(file.name, f"{name}/.in-use")  # Before the lock, this name would mark a leftover.
            yield Path(name)
