"""Acceptance runs on the real MNIST and CIFAR-10."""

import subprocess

import pytest
import torch

import oracle
from bench.idx import read_split
from bench.models import MnistNetwork
from harness import Run


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_mnist_passes_98_percent_and_its_export_agrees_in_pytorch(ranks, real_data, tmp_path):
    run = Run(tmp_path, experiment="mnist", datadir=real_data / "mnist", epochs=4, target_accuracy=98)
    run.train(ranks, timeout=400)
    assert run.column("count", "eval") == [10_000] * 4

    model = MnistNetwork().eval()
    model.load_state_dict(run.weights(), strict=True)
    images, labels = read_split(real_data / "mnist", "t10k")
    with torch.no_grad():
        guesses = model(oracle.normalise(images, torch.float32, 0.1307, 0.3081)).argmax(1)
    assert (guesses.numpy() == labels).sum() == run.column("correct", "eval")[-1]


def test_cifar10_learns_from_its_jpeg_folders(real_data, tmp_path):
    subprocess.run(["tar", "-C", tmp_path, "-xf", real_data / "cifar10-jpeg.tar.xz"], check=True, timeout=120)
    for folder in (tmp_path / "cifar10-jpeg/test").iterdir():
        for path in sorted(folder.iterdir())[100:]:
            path.unlink()
    run = Run(
        tmp_path / "run",
        experiment="cifar10",
        datadir=tmp_path / "cifar10-jpeg",
        batch_size=16,
        lr=0.01,
        train_steps=120,
        lr_scheduler_type="cosine",
        warmup_steps=10,
    )
    (result,) = run.train(2, timeout=600).lines("eval")
    assert result["count"] == 1000
    assert result["accuracy"] > 20  # chance is 10, give or take 1
