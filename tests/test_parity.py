"""The trainer against PyTorch."""

import importlib

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn, optim

import oracle
from bench import models
from bench.idx import read_split
from harness import assert_close, write_images

OPTIMIZERS = {
    "sgd": ({"momentum": 0}, lambda p: optim.SGD(p, 0.05)),
    "momentum": ({"weight_decay": 0.01}, lambda p: optim.SGD(p, 0.05, 0.9, weight_decay=0.01)),
    "nesterov": ({"nesterov": True}, lambda p: optim.SGD(p, 0.05, 0.9, nesterov=True)),
    "adam": (
        {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.01, "beta1": 0.8, "beta2": 0.99},
        lambda p: optim.Adam(p, 0.01, (0.8, 0.99), weight_decay=0.01),
    ),
    "amsgrad": (
        {"optimizer": "adam", "lr": 0.01, "amsgrad": True, "beta2": 0.5, "eps": 1e-6},
        lambda p: optim.Adam(p, 0.01, (0.9, 0.5), 1e-6, amsgrad=True),
    ),
    "adamw": (
        {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.3, "no_decay": "*.bias"},
        lambda p: optim.AdamW(
            [{"params": p[::2]}, {"params": p[1::2], "weight_decay": 0}], 0.01, weight_decay=0.3
        ),
    ),
    "adadelta": (
        {"optimizer": "adadelta", "lr": 1, "rho": 0.8, "weight_decay": 0.01},
        lambda p: optim.Adadelta(p, 1, 0.8, weight_decay=0.01),
    ),
    "rmsprop": ({"optimizer": "rmsprop", "lr": 0.001, "momentum": None}, lambda p: optim.RMSprop(p, 0.001)),
    "rmsprop+momentum": (
        {"optimizer": "rmsprop", "lr": 0.001, "rho": 0.9, "eps": 1e-3, "weight_decay": 0.01},
        lambda p: optim.RMSprop(p, 0.001, 0.9, 1e-3, 0.01, 0.9),
    ),
    "lion": (
        {"optimizer": "lion", "lr": 0.001, "weight_decay": 0.5, "momentum": None},
        lambda p: from_timm().Lion(p, 0.001, weight_decay=0.5),
    ),
    "lamb": (
        {"optimizer": "lamb", "lr": 0.01, "weight_decay": 0.1, "no_decay": "*.bias", "momentum": None},
        lambda p: from_timm().Lamb(
            [{"params": p[::2]}, {"params": p[1::2], "weight_decay": 0}],
            0.01,
            weight_decay=0.1,
            max_grad_norm=None,
        ),
    ),
}


def from_timm():
    return importlib.import_module("timm.optim")  # which takes seconds


def small_mlp():
    return models.Mlp([36, 256, 128, 10]).double()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, new_run, data, tmp_path):
    flags, make = OPTIMIZERS[name]
    model = small_mlp()
    run = new_run(**flags, **oracle.starting_from(model, tmp_path)).train()
    optimizer = make(list(model.parameters()))
    assert run.column("loss") == pytest.approx(oracle.train(model, optimizer, data), abs=1e-8)
    assert_close(run.weights(), model.state_dict())
    state = run.optimizer_state()
    for parameter_name, parameter in model.named_parameters():
        for key, value in optimizer.state[parameter].items():
            assert_close({key: state[f"{parameter_name}.{key}"].double()}, {key: value.double()})


@pytest.mark.parametrize(
    ("batch", "flags"),
    [
        pytest.param(16, {}, id="uneven"),
        pytest.param(20, {}, id="last-batch-of-one"),
        pytest.param(2, {"lr": 0.01}, id="always-an-empty-slice"),
        pytest.param(16, {"accumulation_steps": 4}, id="accumulated"),
        pytest.param(16, {"batch_size": 2, "bucket_mb": 0.001, "steps_in_flight": 2}, id="many-buckets"),
        pytest.param(16, {"clip_norm": 0.1}, id="clipped"),
    ],
)
def test_mlp_on_three_ranks(batch, flags, new_run, data, tmp_path):
    model = small_mlp()
    run = new_run(global_batch_size=batch, **flags, **oracle.starting_from(model, tmp_path)).train(3)
    optimizer = optim.SGD(model.parameters(), flags.get("lr", 0.05), 0.9)
    losses = oracle.train(model, optimizer, data, batch=batch, clip_norm=flags.get("clip_norm"))
    assert run.column("loss") == pytest.approx(losses, abs=1e-8)
    assert_close(run.weights(), model.state_dict())


def test_mlp_in_float32(new_run, data, tmp_path):
    model = small_mlp().float()
    run = new_run(dtype="float32", **oracle.starting_from(model, tmp_path)).train(2)
    oracle.train(model, optim.SGD(model.parameters(), 0.05, 0.9), data)
    assert_close(run.weights(), model.state_dict(), 1e-5)


@pytest.mark.parametrize(("ranks", "batch"), [(1, 16), (3, 16), (3, 33)])
def test_mnist_network(ranks, batch, new_run, tmp_path):
    """On several ranks with sync_batchnorm; 33 leaves a last batch of 2, and so an empty slice."""
    data = write_images(tmp_path / "data", (28, 28))
    model = models.MnistNetwork().double()
    run = new_run(model="mnist", image_size=28, global_batch_size=batch, lr=0.01, sync_batchnorm=ranks > 1)
    run.train(ranks, **oracle.starting_from(model, tmp_path))
    losses = oracle.train(model, optim.SGD(model.parameters(), 0.01, 0.9), data, batch=batch)
    assert run.column("loss") == pytest.approx(losses, abs=1e-8)
    assert_close(run.weights(), model.state_dict())


def test_convnet(new_run, tmp_path):
    data, model = write_images(tmp_path / "data", (12, 12)), models.ConvNet([4, 8], size=12).double()
    flags = dict(model="convnet", hidden_sizes=[4, 8], image_size=12, lr=0.01)
    run = new_run(**flags, **oracle.starting_from(model, tmp_path)).train()
    oracle.train(model, optim.SGD(model.parameters(), 0.01, 0.9), data)
    assert_close(run.weights(), model.state_dict())


def test_running_statistics_are_the_weighted_mean_of_the_ranks(new_run, tmp_path):
    images, _ = write_images(tmp_path / "data", (28, 28))
    model = models.MnistNetwork().double()
    run = new_run(model="mnist", image_size=28, train_steps=1, **oracle.starting_from(model, tmp_path)).train(
        3
    )
    expected = 0
    for part in oracle.normalise(images[:16]).split([6, 5, 5]):
        model.bn2.reset_running_stats()
        model(part)
        expected += model.bn2.running_var * len(part) / 16
    assert_close({"variance": run.weights()["bn2.running_var"]}, {"variance": expected})
    assert run.weights()["bn2.num_batches_tracked"] == 1


class Branchy(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(36, 8), nn.Linear(8, 10)
        self.never, self.sometimes = nn.Parameter(torch.rand(3)), nn.Parameter(torch.rand(8, 8))

    def forward(self, x):
        x = x.flatten(1)
        hidden, chosen = self.fc1(x), x[:, :1] > 0.9
        return self.fc2(hidden + chosen * F.linear(hidden, self.sometimes) if chosen.any() else hidden)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_unused_and_frozen_parameters(accumulation, new_run, data, tmp_path):
    model = Branchy().double()
    run = new_run(model="branchy", optimizer="adamw", weight_decay=0.1, freeze="fc2.bias", bucket_mb=0.0001)
    run.train(3, accumulation_steps=accumulation, **oracle.starting_from(model, tmp_path))
    model.fc2.bias.requires_grad_(False)
    oracle.train(model, optim.AdamW(model.parameters(), 0.05, weight_decay=0.1), data)
    assert_close(run.weights(), model.state_dict())
    assert 0 < run.optimizer_state()["sometimes.step"] < 20
    assert run.optimizer_state()["never.step"] == 0


LOGITS = [("mnist", None), ("mlp", None), ("resnet18", "cifar"), ("resnet50", "cifar")]
LOGITS += [(f"resnet{depth}", "imagenet") for depth in (18, 34, 50, 101, 152)]


@pytest.mark.parametrize(("name", "stem"), LOGITS)
def test_logits(name, stem, new_run, tmp_path):
    shape = (28, 28) if stem is None else (16, 16, 3) if stem == "cifar" else (64, 64, 3)
    write_images(tmp_path / "data", shape, train=4, test=4)
    model = (
        models.resnet(name, stem, 10)
        if stem
        else models.MnistNetwork()
        if name == "mnist"
        else models.Mlp([784, 256, 128, 10])
    )
    model(torch.randn(4, 3 if stem else 1, *shape[:2]))  # so that the running statistics are not the defaults
    run = new_run(
        model=name, stem=stem, image_size=shape[0], channels=3 if stem else 1, dtype="float32", mode="eval"
    )
    read = run.record(**oracle.starting_from(model, tmp_path))
    expected = model.eval()(oracle.normalise(read_split(tmp_path / "data", "t10k")[0], torch.float32))
    assert (read("eval-outputs", 0, 10) - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_resnet_trains_and_starts_as_torchvisions_does(new_run, tmp_path):
    data = write_images(tmp_path / "data", (16, 16, 3), train=8)
    model = models.resnet("resnet18", "cifar", 10).double()
    flags = dict(model="resnet18", stem="cifar", image_size=16, channels=3, mode="train", global_batch_size=8)
    own = new_run(**flags, train_steps=1, lr=0).train().weights()
    for name in ("layer2.0.conv1.weight", "layer4.0.downsample.0.weight", "fc.weight"):
        assert own[name].std() == pytest.approx(model.state_dict()[name].std(), rel=0.03)

    run = new_run(**flags, train_steps=2, lr=0.01, **oracle.starting_from(model, tmp_path)).train()
    oracle.train(model, optim.SGD(model.parameters(), 0.01, 0.9), data, steps=2, batch=8)
    assert_close(run.weights(), model.state_dict())


@pytest.mark.parametrize("name", ["mobilenet_v2", "mobilenet_v3_small", "mobilenet_v3_large"])
def test_mobilenets_are_torchvisions(name, new_run, tmp_path):
    model = torchvision.models.get_model(name, num_classes=10, dropout=0).double()
    data = write_images(tmp_path / "data", (32, 32, 3), train=16, test=2)
    run = new_run(
        model=name, image_size=32, channels=3, train_steps=1, **oracle.starting_from(model, tmp_path)
    ).train()
    losses = oracle.train(model, optim.SGD(model.parameters(), 0.05, 0.9), data, steps=1)
    assert run.column("loss") == pytest.approx(losses, abs=1e-8)
    assert_close(run.weights(), model.state_dict())
