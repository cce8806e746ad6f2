"""Runs the trainer, shows its progress, and turns its failures into exceptions."""

import contextlib
import json
import os
import re
import selectors
import shutil
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep._orphans import die_with

BAD_INPUT = 2
POLL_SECONDS = 0.1
# How torchrun, Accelerate, Open MPI, MPICH and srun tell a process how many there are of it.
PROCESS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
DATA_PROCESS_VARIABLE = "LOCKSTEP_DATA_PROCESS"
STEP_LINE = re.compile(r"\S+ epoch \d+ +step (\d+)/(\d+) .* (loss.*?) +\d+ samples/s")
OTHER_MESSAGE = re.compile(r"error: |warning: |\d\d:\d\d:\d\d |-{20}")


class TrainingError(RuntimeError):
    """The trainer's first line about a failure, and the traceback if it was in Python."""

    def __init__(self, message: str, exit_code: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def program(name: str) -> str:
    """A notebook's kernel often runs without its environment on PATH."""
    if found := shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name):
        return os.path.abspath(found)
    raise TrainingError(f"{name} is not on PATH; the Python package needs Lockstep's programs too")


def flags_of(settings: Mapping[str, Any]) -> list[str]:
    def text(value: Any) -> str:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list | tuple):
            return json.dumps(value, default=str, ensure_ascii=False)
        return (
            str(value).lower()
            if isinstance(value, bool)
            else str(value).removeprefix("torch." * (not isinstance(value, str)))
        )

    return [f"--{name}={text(value)}" for name, value in settings.items() if value is not None]


def failure(lines: Sequence[str], exit_code: int) -> TrainingError:
    first = next((place for place, line in enumerate(lines) if line.startswith("error: ")), None)
    if first is None:
        return TrainingError(
            "\n".join([f"the job ended with exit code {exit_code}", *lines[-12:]]), exit_code
        )
    end = next((place for place in range(first + 1, len(lines)) if OTHER_MESSAGE.match(lines[place])), None)
    return TrainingError("\n".join(lines[first:end]).removeprefix("error: "), exit_code)


def ask_trainer(*flags: str) -> str:
    variables = {"UCX_MEM_EVENTS": "no"} | dict(os.environ)  # it has no peer, and this halves its start
    done = subprocess.run(
        [program("trainer"), *flags], capture_output=True, text=True, errors="replace", env=variables
    )
    if done.returncode != 0:
        raise failure(done.stderr.splitlines(), done.returncode)
    return done.stdout


def refuse_other_launchers() -> None:
    """Each of a launcher's processes would start a whole job of its own."""
    if DATA_PROCESS_VARIABLE in os.environ:
        raise TrainingError(
            "a module that the data comes from calls Lockstep when it is imported, which would start jobs "
            "within jobs; put that call under if __name__ == '__main__':"
        )
    for name in PROCESS_COUNTS:
        if (count := os.environ.get(name, "")).isdecimal() and int(count) > 1:
            raise TrainingError(
                f"this is one of {count} processes that a launcher has started ({name} is {count}), but "
                f"Lockstep starts its own ranks. Run the script with plain python, and pass nproc={count}"
            )


def refuse_unused_gpus(settings: Mapping[str, Any]) -> None:
    """A trainer without CUDA would start a rank for each GPU, and compute on the CPU."""
    if (
        settings.get("device") in (None, "auto")
        and torch.cuda.is_available()
        and "CUDA" not in ask_trainer("--version")
    ):
        raise TrainingError(
            f"PyTorch sees a GPU, but {program('trainer')} is built without CUDA. Install Lockstep for this "
            f"PyTorch ({torch.__version__}), as docs/install.md says, or pass device='cpu'"
        )


class Console:
    """The job's output. In a terminal or a notebook, its lines about steps become a bar."""

    def __init__(self) -> None:
        self.has_bar = "ipykernel" in sys.modules or (sys.stderr.isatty() and not os.environ.get("NO_COLOR"))
        self.bar: Any = None
        self.lines: list[str] = []  # of the last start, without those about steps

    def show(self, line: str) -> None:
        step = STEP_LINE.match(line)
        if step and self.has_bar:
            self.advance(int(step[1]), int(step[2]), step[3])
            return
        if line.startswith("warning: the job failed"):
            self.lines.clear()
        if not step:
            self.lines.append(line)
        self.bar.write(line) if self.bar is not None else print(line, flush=True)

    def advance(self, step: int, last: int, loss: str) -> None:
        if self.bar is None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "IProgress not found")  # its text bar does as well
                from tqdm.auto import tqdm
            self.bar = tqdm(total=last, initial=step, unit="step")
        self.bar.total = last
        self.bar.set_postfix_str(loss, refresh=False)
        self.bar.update(step - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class JobProcess:
    def __init__(self, command: Sequence[str], token: str) -> None:
        caller = os.getpid()
        # In a session of its own, a terminal's Ctrl-C reaches it once, through watch().
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"LOCKSTEP_OWNER": token},
            start_new_session=True,
            preexec_fn=lambda: die_with(caller, signal.SIGTERM),
        )
        self.console, self.unfinished = Console(), b""

    def pieces(self) -> Iterator[bytes]:
        """Its output as it comes, and nothing at each poll."""
        assert self.process.stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            while True:
                ended = self.process.poll() is not None
                if not selector.select(0 if ended else POLL_SECONDS):
                    if ended:
                        return
                    yield b""
                elif piece := os.read(self.process.stdout.fileno(), 1 << 16):
                    yield piece
                else:
                    return

    def follow(self, poll: Callable[[], None]) -> None:
        for piece in self.pieces():
            *lines, self.unfinished = (self.unfinished + piece.replace(b"\0", b"")).split(b"\n")
            for line in lines:
                self.console.show(line.decode(errors="replace"))
            poll()
        self.process.wait()
        poll()

    def stop(self) -> None:
        """It saves first, unless a second interrupt comes."""
        while self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(KeyboardInterrupt):
                self.follow(lambda: None)


def run_job(command: Sequence[str], token: str, poll: Callable[[], None] = lambda: None) -> None:
    """`token` is the run folder's owner's. Whatever `poll` raises stops the job as an interrupt does."""
    job = JobProcess(command, token)
    with job.process, contextlib.closing(job.console):
        try:
            job.follow(poll)
        finally:
            job.stop()
    if job.process.returncode != 0:
        raise failure(job.console.lines, job.process.returncode)
