import contextlib

import pytest

from gpu.gpus import Double, Hardware
from harness import DEVICE

collect_ignore = (
    ["test_check.py", "test_structure.py", "test_lost_gpus.py"] if DEVICE == "cuda" else ["test_numbers.py"]
)


@pytest.fixture
def gpu(tmp_path, request):
    chosen = Hardware() if DEVICE == "cuda" else Double(tmp_path)
    with chosen.shrunk() if request.node.get_closest_marker("whole_gpu") else contextlib.nullcontext():
        yield chosen
