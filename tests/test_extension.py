"""Outside projects, built against an installed Lockstep."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oracle
from harness import Run, assert_close, execute, flags_of, mpirun

EXAMPLE = Path(__file__).parent.parent / "examples/extension"
BUILD = Path(shutil.which("trainer")).parent.parent


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value, self.head = nn.Linear(8, 32), nn.Linear(8, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.gate(x).sigmoid() * self.value(x))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lockstep")
    execute(["cmake", "--install", BUILD, "--prefix", folder / "installed"]).expect(0)
    return (folder / "installed").rename(folder / "moved")


def build(project, installed, folder):
    cache = (BUILD / "CMakeCache.txt").read_text()
    compiler, libraries = (
        re.search(rf"^{name}:\w+=(.*)", cache, re.M)[1]
        for name in ("CMAKE_CXX_COMPILER", "CMAKE_PREFIX_PATH")
    )
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_PREFIX_PATH={installed};{libraries}"]
    # Another nvcc would bring its host compiler's C++ library to the link.
    options += [f"-D{entry}" for entry in re.findall(r"^CMAKE_CUDA_(?:HOST_)?COMPILER:.*", cache, re.M)]
    execute(["cmake", "-S", project, "-B", folder, "-G", "Ninja", *options]).expect(0)
    execute(["cmake", "--build", folder], timeout=600).expect(0)


def test_an_outside_project_adds_a_model_a_task_and_a_data_set(installed, tmp_path):
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.iterdir()) < 100
    build(EXAMPLE, installed, tmp_path / "build")
    model = Gated().double()
    run = Run(
        tmp_path / "run",
        dataset="waves",
        model="gated",
        task="huber",
        dtype="float64",
        device="cpu",
        lr=0.1,
        momentum=0.9,
        global_batch_size=25,
        train_steps=20,
        **oracle.starting_from(model, tmp_path),
    )
    execute(mpirun(2, [tmp_path / "build/waves", *flags_of(run.options)])).expect(0, "test loss")
    waves = (torch.arange(500.0).double()[:, None] + 0.5 * torch.arange(9)).sin()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    oracle.fit(model, optimizer, (waves[:, :8], waves[:, 8:]), F.huber_loss, batch=25)
    assert_close(run.weights(), model.state_dict())
    execute([installed / "bin/trainer", "--version"]).expect(0, "Lockstep")
