"""Runs the census: jobs of every kind, each beside a plain PyTorch loop."""

import json
import sys
from pathlib import Path

import pytest

import census.libraries
import census.written
from harness import execute, mpirun

HERE = Path(__file__).parent
VARIABLES = {"PYTHONPATH": f"{HERE.parent / 'python'}:{HERE}"}
WRITTEN = [name for name, build in census.CASES.items() if build.__module__ == "census.written"]


def engines_of(folder, ranks, options, names=census.CASES):
    """Checks that each job equals its plain loop on every rank. With no `ranks`, fit starts its own."""
    command = [sys.executable, "-m", "census", "--folder", folder, *options, *names]
    result = execute(mpirun(ranks, command) if ranks else command, 3000, VARIABLES, folder).expect(0)
    lines = [json.loads(line) for path in folder.glob("verdicts-*") for line in path.read_text().splitlines()]
    assert [line for line in lines if line["verdict"] != "equal"] == [], result.err
    assert sorted(line["name"] for line in lines) == sorted([*names] * (ranks or 1))
    return {line["name"]: line["engine"] for line in lines}


def test_every_job_on_two_ranks(tmp_path):
    engines_of(tmp_path, 2, ["--batch-size", 2])


def test_python_state_survives_a_resume(tmp_path):
    engines_of(tmp_path, 1, ["--resume"], WRITTEN)


def test_a_script_gets_its_state_back_and_a_graph_only_for_stock_modules(tmp_path):
    expected = dict(counter_in_a_closure="eager", loss_with_weights="eager", stock_layers="graph")
    expected |= dict(transformers_detr="eager", transformers_llava="eager")  # Their exports fail.
    assert engines_of(tmp_path, 0, [], expected) == expected


@pytest.mark.large
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("ranks", "options"),
    [(3, ["--resume", "--batch-size", 2]), (0, []), (0, ["--nproc", 2, "--batch-size", 4])],
    ids=["resumed", "script", "script on two ranks"],
)
def test_every_job(ranks, options, tmp_path):
    engines_of(tmp_path, ranks, options)
