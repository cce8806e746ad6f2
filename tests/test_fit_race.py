"""The race of fit against Hugging Face's Trainer, rehearsed at a small size."""

import re
import sys
from pathlib import Path

import pytest

from harness import execute

ROOT = Path(__file__).parents[1]


@pytest.mark.large
def test_all_sides_run_and_learn_the_same():
    command = [sys.executable, "-m", "bench", "fit_race", "--device", "cpu", "--ranks", 1, "--repeats", 1]
    output = execute(command, 600, env={"PYTHONPATH": f"{ROOT}:{ROOT / 'python'}"}).expect(0).out
    rows = re.findall(
        r"^  (fit|Trainer|Trainer, compiled) +\d+ +\d+ MB +\d+ s +(\S+) to +(\S+)", output, re.MULTILINE
    )
    assert [side for side, *_ in rows] == ["fit", "Trainer", "Trainer, compiled"] * 2
    assert all(float(last) < 0.93 * float(first) for _, first, last in rows)
    assert output.count("the losses agree") == 2
