"""What each released format version stored must open in every later one."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from harness import Run, assert_close

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("version", [1])
def test_a_stored_export_trains_to_the_weights_that_pytorch_reached(version, new_run):
    run = new_run(model=FIXTURES / f"export-{version}.pt2", shuffle=False).train()
    assert_close(run.weights(), load_file(FIXTURES / f"export-{version}-trained.safetensors"))


@pytest.mark.parametrize("version", [1])
def test_a_stored_run_resumes_to_the_weights_that_its_own_version_reached(version, tmp_path):
    stored = FIXTURES / f"format-{version}"
    shutil.copytree(stored / "checkpoints", tmp_path / "checkpoints")
    run = Run(tmp_path, config_file=stored / "params.yaml", train_steps=12)
    run.attempt(3).expect(0, "resuming from step 5, saved by 2 ranks")
    assert_close(run.weights(), load_file(stored / "step-12.safetensors"))


def test_a_stored_run_of_format_2_resumes_on_its_windows_1252_text(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2", tmp_path / "run"))
    run = Run(tmp_path / "run", config_file=FIXTURES / "format-2/params.yaml")
    run.attempt(3, train_steps=9).expect(0, "resuming from step 5, saved by 2 ranks")
    run.attempt(3, train_steps=12).expect(0, "resuming from step 9")
    assert_close(run.weights(), load_file("step-12.safetensors"))
    Run(tmp_path / "new", **run.options).attempt().expect(2, "train.txt:1", "--encoding")
