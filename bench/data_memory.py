"""The memory that large data costs in fit, on 2 ranks with 2 data processes each.

Each case is a process of its own: python -m bench.data_memory CASE FOLDER. It reports the peak of the
proportional set sizes of all its processes, which counts a shared page once, and of the run folder's size.
"""

import contextlib
import importlib.util
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROWS, WIDTH = 327_680, 1024  # These float32 rows take 1,280 MiB.
CASES = (
    "nothing",
    "tensor",
    "array",
    "memory map",
    "Arrow file",
    "HDF5 file",
    "slice",
    "metrics",
    "eager metrics",
)


def train(case: str, folder: Path) -> None:
    import numpy as np
    import torch

    import lockstep

    class Rows(torch.utils.data.Dataset[Any]):
        def __len__(self) -> int:
            return len(rows)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            row = rows[index]["x"] if case == "Arrow file" else rows[index]
            return torch.tensor(np.asarray(row), dtype=torch.float32), index % 2

    settings: dict[str, Any] = dict(
        nproc=2, num_workers=2, batch_size=256, train_steps=100, model_dir=folder / "run"
    )
    model = torch.nn.Linear(WIDTH, 2)
    if case.endswith("metrics"):  # The outputs are as large as the other cases' data.
        data = torch.utils.data.TensorDataset(torch.ones(ROWS, 2), torch.zeros(ROWS).long())
        engine = "eager" if case.startswith("eager") else "graph"
        lockstep.fit(
            torch.nn.Linear(2, WIDTH),
            data,
            data,
            metrics=lambda x, _: {"top": x.max()},
            engine=engine,
            **settings,
        )
        return
    rows: Any = torch.ones(WIDTH, WIDTH)
    if case in ("tensor", "array", "slice"):
        rows = np.ones((ROWS, WIDTH), np.float32) if case == "array" else torch.ones(ROWS, WIDTH)
    elif case == "memory map":
        rows = np.load(folder / "rows.npy", mmap_mode="r")
    elif case == "Arrow file":
        import datasets

        rows = datasets.load_from_disk(folder / "rows").with_format("numpy")
    elif case == "HDF5 file":
        import h5py

        with h5py.File(folder / "rows.h5", "w") as file:
            file["x"] = np.load(folder / "rows.npy", mmap_mode="r")
        rows = h5py.File(folder / "rows.h5")["x"]
    sliced = (
        torch.utils.data.TensorDataset(rows[:WIDTH], torch.zeros(WIDTH).long()) if case == "slice" else None
    )
    lockstep.fit(
        model, Rows() if sliced is None else sliced, engine="eager" if sliced else "graph", **settings
    )


def write_files(folder: Path) -> None:
    import datasets
    import numpy as np
    import pyarrow as pa

    np.save(folder / "rows.npy", rows := np.ones((ROWS, WIDTH), np.float32))
    datasets.Dataset(
        pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)}), fingerprint="rows"
    ).save_to_disk(folder / "rows")


def peaks_of(case: str, folder: Path) -> tuple[int, int]:
    """Returns the bytes of memory that no file backs, and of the files in the run folder's fit/."""
    import psutil

    command = [sys.executable, "-m", "bench.data_memory", case, str(folder)]
    memory = disk = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
                lines = (
                    line.split()
                    for one in family
                    for line in Path(f"/proc/{one.pid}/smaps_rollup").read_text().splitlines()
                )
                memory = max(
                    memory,
                    1024 * sum(int(line[1]) for line in lines if line[0] in ("Pss_Anon:", "Pss_Shmem:")),
                )
                disk = max(disk, sum(path.stat().st_size for path in folder.glob("run/fit/*.*")))
            time.sleep(0.02)
    if job.returncode != 0:
        raise subprocess.CalledProcessError(job.returncode, command)
    shutil.rmtree(folder / "run")
    return memory, disk


def report(repeats: int) -> None:
    print(f"{'of 1,280 MiB':<16}{'MiB of memory':>16}{'MiB written':>16}")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "bench.data_memory", "files", folder], check=True, capture_output=True
        )
        for case in CASES:
            if case == "HDF5 file" and importlib.util.find_spec("h5py") is None:
                print(f"{case:<16}needs h5py")
                continue
            peaks = map(
                statistics.median, zip(*(peaks_of(case, Path(folder)) for _ in range(repeats)), strict=True)
            )
            print(f"{case:<16}" + "".join(f"{peak / 2**20:>16,.0f}" for peak in peaks), flush=True)


if __name__ == "__main__":
    write_files(Path(sys.argv[2])) if sys.argv[1] == "files" else train(sys.argv[1], Path(sys.argv[2]))
