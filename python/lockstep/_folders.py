"""Who owns a run folder, and the private files that a call has in it."""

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

from lockstep._job import TrainingError

DATA_FILE, SOURCE_FILE = "data.pt", "lockstep_source.py"
OWNER_FILE = ".owner"  # as in job/run_folder.h
SCRATCH_PREFIX = ".lockstep-"
PATIENCE_SECONDS = 3  # A job that was just stopped may take a moment to let go.


class FolderInUseError(TrainingError):
    """Another call or trainer holds the run folder's lock."""


def try_lock(descriptor: int) -> bool:
    """A file system without locks refuses nobody, as for the trainer."""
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
    """What this had to make goes again if it stays empty, so that a refused call leaves no folder."""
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
    """Holds the folder, and at the end deletes the user's data from it. Gives the token for its trainers."""
    own = folder / "fit"
    with made(own):
        descriptor, token = take_lock(folder), secrets.token_hex(8)
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, token.encode())
            for leftover in own.glob(f"{SCRATCH_PREFIX}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            yield token
        finally:
            for path in (own / DATA_FILE, own / SOURCE_FILE, folder / OWNER_FILE):
                path.unlink(missing_ok=True)
            os.close(descriptor)


def first_free(folders: Iterator[Path], held: contextlib.ExitStack) -> tuple[Path, str]:
    """Takes it for as long as `held` lasts, and gives its token too."""
    while True:
        with contextlib.suppress(FolderInUseError):
            folder = next(folders)
            return folder, held.enter_context(owning(folder))


def has_run(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*")) or (folder / "search.json").exists()


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A private folder on that file system, so that files can be moved. Those of killed calls are removed."""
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
            os.rename(file.name, f"{name}/.in-use")  # only now, or another call might take it for a leftover
            yield Path(name)
