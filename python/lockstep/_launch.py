"""Runs the trainer, shows its progress, and turns its failures into exceptions."""

import contextlib
import json
import os
import selectors
import shutil
import signal
import subprocess
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep._errors import TrainingError
from lockstep._events import CALLER_VARIABLE, Event, EventReader
from lockstep._orphans import die_with

POLL_SECONDS = 0.1
# Open MPI, MPICH and srun give a process its rank and the number of ranks in these variables.
LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
DATA_PROCESS_VARIABLE = "LOCKSTEP_DATA_PROCESS"
LAST_LINES_SHOWN = 12
LAUNCHER_SETTINGS = ("max_restarts", "min_np", "backoff", "grace")

OnLine = Callable[[dict[str, Any]], object]


def program(name: str) -> str:
    """Finds a program beside Python or on PATH. A notebook's kernel often lacks its environment on PATH."""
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


def torch_switches() -> dict[str, Any]:
    """Returns the settings that stand for PyTorch's own switches, which the engine would otherwise reset."""
    is_reduced = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {"deterministic": torch.are_deterministic_algorithms_enabled() or None, "tf32": is_reduced or None}


def failure(events: Sequence[Event], exit_code: int) -> TrainingError:
    """Returns the first error, which caused the others, or the last output if a killed process sent none."""
    errors = [event.text for event in events if event.kind == "ERROR"]
    output = [event.text for event in events if event.kind == "OUTPUT"][-LAST_LINES_SHOWN:]
    return TrainingError(
        errors[0] if errors else "\n".join([f"the job ended with exit code {exit_code}", *output]), exit_code
    )


def ask_trainer(*flags: str) -> str:
    # The trainer has no peer here, and starts in half the time without UCX's hooks.
    variables = {"UCX_MEM_EVENTS": "no"} | dict(os.environ) | {CALLER_VARIABLE: "log"}
    done = subprocess.run([program("trainer"), *flags], capture_output=True, env=variables)
    if done.returncode != 0:
        raise failure(list(EventReader().feed(done.stderr)), done.returncode)
    return done.stdout.decode(errors="replace")


def launched_as() -> tuple[int, int] | None:
    """Returns this process's rank and the number of ranks, if trainrun, mpirun or srun has started it."""
    for rank, size in LAUNCHERS:
        count = int(os.environ.get(size) or 0)
        # A lone task of Slurm's may well be a shell or a notebook.
        if count > (size == "SLURM_STEP_NUM_TASKS"):
            return int(os.environ.get(rank) or 0), count
    return None


def refuse_other_launchers() -> None:
    """Raises under torchrun, or where the call would start jobs within jobs."""
    if DATA_PROCESS_VARIABLE in os.environ:
        raise TrainingError(
            "a module that the data or the model comes from calls Lockstep when it is imported, which "
            "would start jobs within jobs; put that call under if __name__ == '__main__':"
        )
    if (count := os.environ.get("WORLD_SIZE", "")).isdecimal() and int(count) > 1 and launched_as() is None:
        raise TrainingError(
            f"this is one of {count} processes that torchrun or Accelerate has started (WORLD_SIZE is "
            f"{count}), but Lockstep's ranks find each other through MPI. Start the script with trainrun "
            f"-np {count} python"
        )


def refuse_unused_gpus(settings: Mapping[str, Any]) -> None:
    """Raises if PyTorch sees GPUs but the trainer lacks CUDA, and would run a rank per GPU on the CPU."""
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
    """Shows the job's output. In a terminal or a notebook, a bar takes the place of its lines about steps."""

    def __init__(self) -> None:
        self.has_bar = "ipykernel" in sys.modules or (sys.stderr.isatty() and not os.environ.get("NO_COLOR"))
        self.bar: Any = None

    def show(self, event: Event) -> None:
        if event.kind == "OUTPUT":
            self.bar.write(event.text) if self.bar is not None else print(event.text, flush=True)
        elif event.kind == "PROGRESS" and self.has_bar:
            self.advance(event.step, event.last_step, event.text)

    def advance(self, step: int, last: int, loss: str) -> None:
        if self.bar is None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's text bar will do.
                from tqdm.auto import tqdm
            self.bar = tqdm(total=last, initial=step, unit="step")
        self.bar.total = last or None  # A run on a stream may not know its last step.
        self.bar.set_postfix_str(loss, refresh=False)
        self.bar.update(step - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class JobProcess:
    def __init__(self, command: Sequence[str], token: str) -> None:
        caller, self.console = os.getpid(), Console()
        # In a session of its own, the job gets a terminal's Ctrl-C only once, from stop().
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ
            | {"LOCKSTEP_OWNER": token, CALLER_VARIABLE: "bar" if self.console.has_bar else "log"},
            start_new_session=True,
            preexec_fn=lambda: die_with(caller, signal.SIGTERM),
        )
        self.readers = {
            stream.fileno(): EventReader() for stream in (self.process.stdout, self.process.stderr) if stream
        }
        # Both queues outlast an interrupt, so that nothing that has been read is lost.
        self.unseen: deque[Event] = deque()
        self.lines: deque[str] = deque()  # These lines of metrics.jsonl have not been delivered.
        self.errors: list[Event] = []  # These are the errors of the latest start.
        self.last_output: deque[Event] = deque(maxlen=LAST_LINES_SHOWN)

    def events(self) -> Iterator[Event]:
        """Yields events until the pipes close or trainrun ends, since a rank may keep the pipes open."""
        with selectors.DefaultSelector() as selector:
            for descriptor in self.readers:
                selector.register(descriptor, selectors.EVENT_READ)
            while selector.get_map() or self.unseen:
                while self.unseen:
                    yield self.unseen.popleft()
                ended = self.process.poll() is not None
                ready = selector.select(0 if ended else POLL_SECONDS)
                if ended and not ready:
                    return
                for key, _ in ready:
                    if piece := os.read(key.fd, 1 << 16):
                        self.unseen.extend(self.readers[key.fd].feed(piece))
                    else:
                        selector.unregister(key.fd)

    def follow(self, on_line: OnLine | None) -> None:
        for event in self.events():
            self.console.show(event)
            if event.kind == "OUTPUT":
                self.last_output.append(event)
            elif event.kind == "ERROR":
                self.errors.append(event)
            elif event.kind == "RESTARTING":
                self.errors.clear()
            elif event.kind == "METRICS":
                self.lines.extend(event.text.split("\n")[:-1])
                self.deliver(on_line)
        self.process.wait()

    def deliver(self, on_line: OnLine | None) -> None:
        while on_line and self.lines:
            on_line(json.loads(self.lines.popleft()))

    def stop(self) -> None:
        """Stops the job, which saves first unless a second interrupt comes."""
        while self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(KeyboardInterrupt):
                self.follow(None)


def run_job(command: Sequence[str], token: str, on_line: OnLine | None = None) -> None:
    """Runs the job to its end, and raises TrainingError if it fails. `token` is the run folder owner's.

    `on_line` gets each new line of metrics.jsonl. Whatever it raises stops the job as an interrupt does.
    """
    job = JobProcess(command, token)
    with job.process, contextlib.closing(job.console):
        try:
            job.follow(on_line)
        except KeyboardInterrupt:
            job.stop()
            job.deliver(on_line)  # A resume will not repeat the steps that ended while the job stopped.
            raise
        finally:
            job.stop()
    if job.process.returncode != 0:
        raise failure([*job.errors, *job.last_output], job.process.returncode)
