"""Acceptance runs on the real MNIST and CIFAR-10."""

import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import oracle
from bench.idx import read_split
from bench.models import MnistNetwork
from harness import FASHION_MNIST, Run


@pytest.mark.parametrize("ranks", [3, *(pytest.param(ranks, marks=pytest.mark.large) for ranks in (1, 2))])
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
def test_the_fashion_preset_passes_93_percent(unless, tmp_path):
    unless(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    run = Run(tmp_path, experiment="fashion", datadir=FASHION_MNIST).train(2, timeout=400)
    assert run.column("accuracy", "eval")[-1] >= 93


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
    for seed in range(3):
        Run(tmp_path / f"preset-{seed}", **flags, init_seed=seed).train(2)

    def test_accuracy(weights):
        folder = tmp_path / f"test-{weights.name}"
        return Run(folder, **data, mode="eval", init_checkpoint=weights).train().column("accuracy", "eval")[0]

    found = test_accuracy(tmp_path / "search/best")
    usual = [test_accuracy(tmp_path / f"preset-{seed}") for seed in range(3)]
    print(f"search {found}, preset {usual}")
    assert found > max(usual)


def cifar10_accuracy_in_pytorch(folder, seed):
    """The cifar10 preset's recipe for one epoch, on the small network."""
    torch.manual_seed(seed)
    normalise = [
        transforms.ToTensor(),
        transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    ]
    augment = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
    batches = DataLoader(
        ImageFolder(folder / "train", transforms.Compose(augment + normalise)), 128, shuffle=True
    )
    model = MnistNetwork()
    model.conv1, model.fc1 = nn.Conv2d(3, 10, 5), nn.Linear(500, 50)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    test = DataLoader(ImageFolder(folder / "test", transforms.Compose(normalise)), 1000)
    with torch.no_grad():
        return 100 * torch.cat([model.eval()(x).argmax(1) == y for x, y in test]).double().mean().item()


@pytest.mark.large
def test_cifar10_learns_from_its_jpeg_folders_as_it_does_in_pytorch(real_data, tmp_path):
    subprocess.run(["tar", "-C", tmp_path, "-xf", real_data / "cifar10-jpeg.tar.xz"], check=True, timeout=120)
    folder = tmp_path / "cifar10-jpeg"
    recipe = dict(model="mnist", global_batch_size=128, lr=0.05, epochs=1, lr_scheduler_type="cosine", seed=1)
    (result,) = Run(tmp_path / "run", experiment="cifar10", datadir=folder, **recipe).train(2).lines("eval")
    assert result["count"] == 10_000
    # The two draw different weights and orders. PyTorch's own accuracy spans 3.7 points over four seeds.
    assert result["accuracy"] == pytest.approx(cifar10_accuracy_in_pytorch(folder, seed=1), abs=3)
