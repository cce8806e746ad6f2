import gc
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch

import lockstep._graph_call
from harness import SMALL, Run, write_images

torch.set_num_threads(1)
IS_CUDA_BUILD = Path(shutil.which("trainer") or "trainer").with_name("capture_rules").exists()
# The CUDA build differs in its LibTorch, so unless others are named it runs the tests that lean on that most.
ON_BOTH_BUILDS = ["device", "extension", "first_weights", "formats", "import", "job", "losses", "native"]
collect_ignore = (
    [file.name for file in Path(__file__).parent.glob("test_*.py") if file.stem[5:] not in ON_BOTH_BUILDS]
    if IS_CUDA_BUILD
    else ["gpu"]
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each call of fit collects garbage, and would otherwise walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data")


@pytest.fixture
def new_run(tmp_path, data):
    """Makes runs of the small MLP, each in a folder of its own."""
    numbers = itertools.count()
    return lambda **options: Run(
        tmp_path / f"run{next(numbers)}", **SMALL | {"datadir": tmp_path / "data"} | options
    )


@pytest.fixture
def with_test_trainer(monkeypatch):
    """Has fit start the test trainer, with these variables."""

    def choose(**variables):
        monkeypatch.setattr(
            lockstep._graph_call,
            "program",
            lambda name: shutil.which("test_trainer" if name == "trainer" else name),
        )
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return choose


@pytest.fixture(scope="session")
def imports(tmp_path_factory):
    from imported import Imports  # torchvision takes seconds to load

    return Imports(tmp_path_factory.mktemp("imports"))


@pytest.fixture(scope="session")
def masks_model(tmp_path_factory):
    """Tells two classes apart in each pixel of a grey 8x8 image."""
    path = tmp_path_factory.mktemp("masks") / "masks.pt2"
    lockstep.export(torch.nn.Conv2d(1, 2, 1), torch.zeros(2, 1, 8, 8), path, loss=torch.nn.CrossEntropyLoss())
    return path


@pytest.fixture
def unless():
    """Skips a test that lacks something, except where everything must run."""

    def check(available, what):
        if not available:
            (pytest.fail if os.environ.get("LOCKSTEP_NO_SKIPS") else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture
def real_data(unless):
    folder = Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset"))
    unless(folder.is_dir(), "the real data sets: set LOCKSTEP_TEST_DATA")
    return folder
