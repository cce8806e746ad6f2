"""Starts real ranks, with a hard timeout, and reads what they leave."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from bench.idx import write_split
from fork_server import ForkedTrainer, can_fork

DEVICE = os.environ.get("LOCKSTEP_TEST_DEVICE", "cpu")
TIMEOUT = 120
IS_MPICH = "mpich" in os.environ.get("LOCKSTEP_MPICXX", "")
RANK_VARIABLE = "PMI_RANK" if IS_MPICH else "OMPI_COMM_WORLD_RANK"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
DEFAULT_VARIABLES = {
    "GTEST_COLOR": "no",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_MEM_EVENTS": "no",  # UCX's memory hooks would take a third of a short run.
}

# 101 samples of 6x6 in global batches of 16: slices are uneven, and each epoch ends with a short batch.
SMALL = dict(model="mlp", image_size=6, global_batch_size=16, train_steps=20, log_steps=1, dtype="float64",
             lr=0.05, momentum=0.9, device="cpu")  # fmt: skip


def flags_of(options):
    def text(value):
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return json.dumps(value)
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return [f"--{name}={text(value)}" for name, value in options.items() if value is not None]


def mpirun(ranks, command, gpu=False):
    launcher = ["mpirun", "-np", str(ranks), *([] if IS_MPICH else ["--oversubscribe"])]
    if gpu and ranks > torch.cuda.device_count():
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        variables = (
            "NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK NCCL_NET=Socket NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1"
        )
        launcher += ["sh", "-c", f'{variables} exec "$0" "$@"']
    return [*launcher, *command]


def wait_for(condition, seconds=60, interval=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(interval)
    return result


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def errors(self):
        return [line for line in self.err.splitlines() if line.startswith("error: ")]

    def expect(self, code, *words):
        """A failure must be one line, with all of `words` in it."""
        assert self.code == code, self.out + self.err
        text = self.out + self.err
        if code not in (0, 75):
            assert len(self.errors) == 1, text
            text = self.errors[0]
        for word in words:
            assert str(word) in text, text
        return self


class Job:
    """A command in a session of its own, all of which is killed at the end."""

    def __init__(self, command, env=None, cwd=None, may_fork=False):
        self.files = [tempfile.TemporaryFile("w+", errors="replace") for _ in range(2)]  # noqa: SIM115
        command = list(map(str, command))
        variables = os.environ | DEFAULT_VARIABLES | {k: str(v) for k, v in (env or {}).items()}
        options = dict(env=variables, cwd=cwd, stdout=self.files[0], stderr=self.files[1])
        if may_fork and can_fork(command):
            self.process = ForkedTrainer(command, **options)
        else:
            self.process = subprocess.Popen(
                command, start_new_session=True, stdin=subprocess.DEVNULL, **options
            )

    def owns(self, pid):
        # MPICH's ranks have sessions of their own.
        while IS_MPICH and pid > 1 and os.getsid(pid) != self.process.pid:
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        return pid > 1 and os.getsid(pid) == self.process.pid

    def members(self):
        """The living processes of the session, as {pid: environment}."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.owns(int(entry.name)) and (block := (entry / "environ").read_bytes()):
                    found[int(entry.name)] = block.decode(errors="replace").split("\0")
        return found

    def pid_of(self, rank):
        return next(
            pid for pid, variables in self.members().items() if f"{RANK_VARIABLE}={rank}" in variables
        )

    @contextlib.contextmanager
    def suspended(self):
        pids = list(self.members())
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
        for pid in pids:
            os.kill(pid, signal.SIGCONT)

    def finish(self, timeout=TIMEOUT):
        self.process.wait(timeout)
        for file in self.files:  # mpirun ends its own messages with a zero byte
            file.seek(0)
        return Result(self.process.returncode, *(file.read().replace("\0", "") for file in self.files))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.members():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait(10)
        for file in self.files:
            file.close()


def execute(command, timeout=TIMEOUT, env=None, cwd=None):
    with Job(command, env, cwd, may_fork=not env) as job:
        return job.finish(timeout)


class Run:
    """A run folder and the flags of its command. Variables in `env` bring in the test trainer."""

    def __init__(self, folder, **options):
        self.folder = folder
        self.options = options | {"model_dir": folder}

    def command(self, ranks=1, env=None, **changes):
        options = self.options | changes
        ours = any(name.startswith("TEST_") for name in env or {}) or options.get("model") in (
            "branchy",
            "normalised_mlp",
        )
        command = ["test_trainer" if ours else "trainer", *flags_of(options)]
        return command if ranks == 1 else mpirun(ranks, command, gpu=options.get("device") == "cuda")

    def start(self, ranks=1, env=None, **changes):
        return Job(self.command(ranks, env, **changes), env)

    def attempt(self, ranks=1, env=None, timeout=TIMEOUT, **changes):
        return execute(self.command(ranks, env, **changes), timeout, env=env)

    def train(self, ranks=1, env=None, **changes):
        self.attempt(ranks, env, **changes).expect(0)
        return self

    def record(self, ranks=1, **changes):
        """Trains, and returns a reader of what the model saw: read("train-inputs", rank, width)."""
        folder = Path(tempfile.mkdtemp(dir=self.folder.parent))
        self.train(ranks, {"TEST_RECORD": folder}, **changes)
        return lambda name, rank, width: torch.from_numpy(np.fromfile(folder / f"{name}-{rank}.bin")).view(
            -1, width
        )

    def named_batches(self, ranks=1, **changes):
        """Trains, and returns each of the last rank's batches: its fields by name, and then `sample_ids`."""
        folder = Path(tempfile.mkdtemp(dir=self.folder.parent))
        self.train(ranks, {"TEST_BATCHES": folder}, **changes)
        steps = len(list(folder.iterdir())) // ranks
        files = (load_file(folder / f"{ranks - 1}-{step}.safetensors") for step in range(steps))
        return [{key.split(" ")[-1]: stored[key] for key in sorted(stored)} for stored in files]

    def batches(self, **changes):
        """Trains on one rank, and returns each step's fields."""
        return [list(batch.values())[:-1] for batch in self.named_batches(**changes)]

    def operators(self, attempt=None, env=None, **changes):
        """Trains on one rank, eagerly, and returns each step's operator log."""
        folder = Path(tempfile.mkdtemp(dir=self.folder.parent))
        env = {"TEST_OPERATORS": folder} | (env or {})
        (attempt or Run.attempt)(self, 1, env, cuda_graphs=False, **changes).expect(0)
        return [
            (folder / f"0-{step}.txt").read_text().splitlines() for step in range(len(list(folder.iterdir())))
        ]

    def lines(self, event):
        path = self.folder / "metrics.jsonl"
        whole = path.read_text().split("\n")[:-1] if path.exists() else []
        return [line for line in map(json.loads, whole) if line["event"] == event]

    def column(self, name, event="train"):
        return [line[name] for line in self.lines(event)]

    def checkpoints(self):
        return sorted(path for path in (self.folder / "checkpoints").glob("step-*") if not path.suffix)

    def edit_manifest(self, edit):
        """Has `edit` change the newest checkpoint's manifest in place, and seals it again."""
        import xxhash  # The GPU bundle does without it.

        path = self.checkpoints()[-1] / "manifest.json"
        manifest = json.loads(path.read_text()) | {"checksum": "0" * 16}
        edit(manifest)
        text = json.dumps(manifest)
        path.write_text(text.replace("0" * 16, xxhash.xxh3_64_hexdigest(text.encode()), 1))

    def weights(self, member=None, export="latest"):
        suffix = "" if member is None else f"-{member}"
        return load_file(self.folder / f"export/{export}/model{suffix}.safetensors")

    def optimizer_state(self, member=None):
        suffix = "" if member is None else f"-{member}"
        return load_file(self.checkpoints()[-1] / f"optimizer{suffix}.safetensors")


def write_images(folder, shape=(6, 6), train=101, test=101):
    """Noise, with each sample's number in its last pixel. Returns the training images and labels."""
    random = np.random.default_rng(0)
    for split, count in (("t10k", test), ("train", train)):
        images = random.integers(256, size=(count, *shape), dtype=np.uint8)
        images.reshape(count, -1)[:, -1] = np.arange(count)
        labels = random.integers(10, size=count)
        write_split(folder, split, images, labels)
    return images, labels


def to_pixels(inputs):
    return ((inputs * 0.5 + 0.5) * 255).round().long()


def assert_close(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


def assert_identical(actual, expected, member=None):
    """Two runs, bit for bit."""
    assert_close(actual.weights(member), expected.weights(member), 0)
    assert_close(actual.optimizer_state(member), expected.optimizer_state(member), 0)


def assert_same_run(actual, expected):
    """The last checkpoint's tensors, and every loss and metric, bit for bit."""

    def tensors(run):
        return {
            (path.name, name): tensor.reshape(-1).view(torch.uint8)
            for path in run.checkpoints()[-1].glob("*.safetensors")
            for name, tensor in load_file(path).items()
        }

    assert tensors(expected)
    assert_close(tensors(actual), tensors(expected), 0)
    for event in ("train", "eval"):
        ours, theirs = (
            [line | {"time": 0, "rate": 0} for line in run.lines(event)] for run in (actual, expected)
        )
        assert ours == theirs, f"{ours} != {theirs}"
