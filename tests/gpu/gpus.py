"""Where `--device cuda` runs in a test: on this host's GPUs, or on the CUDA double."""

import contextlib
import itertools
import os
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from harness import Result, execute, mpirun

CAPTURED = "replay as one CUDA graph"
EAGER = "steps run eagerly, because"
PRECISIONS = ["none", "bfloat16", "float16"]
MEMORY = 4 << 30  # of the double, and of a shrunk GPU


def large_job(new_run, share, **changes):
    """Activations take `share` of the GPU. An epoch is five full batches and one that is nearly full."""
    width, layers = 256, 256
    batch = int(share * MEMORY / (4 * width * layers))
    sizes = dict(global_batch_size=batch, generated_samples=6 * batch - 1, generated_eval_samples=batch)
    flags = dict(
        hidden_sizes=[width] * layers, dtype="float32", datadir=None, fake_data=True, train_steps=None
    )
    return new_run(**flags | sizes | changes)


class Hardware:
    @contextlib.contextmanager
    def shrunk(self):
        """Takes all of the first GPU but MEMORY, and as much for the job's context as this process needs."""
        free, total = torch.cuda.mem_get_info()
        taken = torch.empty(free - MEMORY - (total - free), dtype=torch.uint8, device="cuda")
        yield
        del taken
        torch.cuda.empty_cache()

    @property
    def ranks(self):
        return min(2, torch.cuda.device_count())

    def command(self, words):
        return words

    def variables(self):
        return {}

    def attempt(self, run, ranks=1, env=None, **changes):
        return run.attempt(ranks, env, device="cuda", **changes)


class Log(list):
    """The lines that the double wrote for one rank."""

    def starting(self, *words):
        return [line for line in self if line.startswith(words)]

    def steps(self):
        """The lines up to each step's last, the download of its verdict."""
        steps, decided = [Log()], False
        for line in self:
            steps[-1].append(line)
            decided = decided or "decide_kernel" in line
            if decided and line.startswith("download"):
                steps, decided = [*steps, Log()], False
        return [step for step in steps if any("decide_kernel" in line for line in step)]

    def work(self):
        return self.starting("kernel", "copy", "memset", "upload", "download", "collective")

    def memory(self):
        """The bytes in use, after each change."""
        return [int(line.split()[1]) for line in self.starting("memory")]

    def switches(self):
        """Those of LibTorch's that were on at the last kernel."""
        return set(self.starting("switches")[-1].split()[1:])

    def after(self, line):
        return Log(itertools.islice(self, self.index(line) + 1, None))


@dataclass
class Logged(Result):
    logs: list[Log]


class Double:
    shrunk = contextlib.nullcontext
    ranks = 2

    def __init__(self, folder):
        self.folder = folder

    def command(self, words):
        library = Path(shutil.which("test_trainer")).with_name("libcuda_double.so")
        # Open MPI and UCX would take the double for a driver too.
        return ["env", f"LD_PRELOAD={library}", "OMPI_MCA_accelerator=null", "UCX_MODULES=^cuda", *words]

    def variables(self):
        """Under these, the trainer that fit finds runs on the double, and logs() has its ranks' lines."""
        for name in ("bin", "logs"):
            (self.folder / name).mkdir(exist_ok=True)
        words = ["exec", *self.command([f"DOUBLE_LOG={self.folder / 'logs'}", shutil.which("trainer")])]
        (script := self.folder / "bin/trainer").write_text(f'#!/bin/sh\n{shlex.join(words)} "$@"\n')
        script.chmod(0o755)
        return {"PATH": f"{script.parent}:{os.environ['PATH']}"}

    def logs(self, folder=None):
        return [
            Log(path.read_text().splitlines()) for path in sorted((folder or self.folder / "logs").iterdir())
        ]

    def attempt(self, run, ranks=1, env=None, **changes):
        logs = Path(tempfile.mkdtemp(dir=self.folder))
        command = self.command(run.command(1, env, device="cuda", **changes))
        variables = {"DOUBLE_LOG": logs, "DOUBLE_MEMORY_MIB": MEMORY >> 20} | (env or {})
        result = execute(mpirun(ranks, command) if ranks > 1 else command, env=variables)
        return Logged(**vars(result), logs=self.logs(logs))
