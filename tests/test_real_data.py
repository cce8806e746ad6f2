"""Acceptance runs on the real MNIST and CIFAR-10."""

import subprocess

import pytest
import torch

import oracle
from bench.idx import read_split
from bench.models import MnistNetwork
from harness import FASHION_MNIST, Run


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


@pytest.mark.large
def test_hyperband_beats_the_preset_on_fashion_mnist(unless, tmp_path):
    unless(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    space = """
    lr: {low: 1e-3, high: 1, log: true}
    momentum: {low: 0, high: 0.95}
    weight_decay: {low: 1e-6, high: 1e-2, log: true}
    """
    (tmp_path / "space.yaml").write_text(space)
    data = dict(experiment="mnist", datadir=FASHION_MNIST)
    flags = data | dict(validation_fraction=0.1, epochs=9, lr_scheduler_type="cosine")
    Run(tmp_path / "search", **flags, mode="tune", search_space=tmp_path / "space.yaml").train(2, timeout=800)
    Run(tmp_path / "preset", **flags).train(2)

    def test_accuracy(weights):
        run = Run(tmp_path / f"test-{weights.parent.name}", **data, mode="eval", init_checkpoint=weights)
        return run.train().column("accuracy", "eval")[0]

    found, usual = test_accuracy(tmp_path / "search/best"), test_accuracy(tmp_path / "preset")
    print(f"search {found}, preset {usual}")
    assert found > usual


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
