"""The benchmarks' models, as their users would write them in PyTorch."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


class MnistNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 10, 5)
        self.bn1 = nn.BatchNorm2d(10)
        self.conv2 = nn.Conv2d(10, 20, 5)
        self.bn2 = nn.BatchNorm2d(20)
        self.fc1 = nn.Linear(320, 50)
        self.fc2 = nn.Linear(50, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.bn1(F.relu(F.max_pool2d(self.conv1(x), 2)))
        x = self.bn2(F.relu(F.max_pool2d(self.conv2(x), 2)))
        return self.fc2(F.relu(self.fc1(x.flatten(1))))


class ConvNet(nn.Module):
    def __init__(self, widths: Sequence[int], layers: int = 2, size: int = 28) -> None:
        super().__init__()

        def layer(before: int, after: int, pools: bool) -> nn.Module:
            parts = OrderedDict[str, nn.Module](conv=nn.Conv2d(before, after, 3, padding=1, bias=False))
            parts |= {"pool": nn.MaxPool2d(2)} if pools else {}
            return nn.Sequential(parts | {"bn": nn.BatchNorm2d(after), "relu": nn.ReLU(inplace=True)})

        def stage(before: int, after: int) -> nn.Module:
            return nn.Sequential(
                layer(before, after, True), *(layer(after, after, False) for _ in range(1, layers))
            )

        self.stages = nn.Sequential(*(stage(*pair) for pair in pairwise([1, *widths])))
        self.fc = nn.Linear(widths[-1] * (size >> len(widths)) ** 2, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc(self.stages(x).flatten(1))


class Mlp(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        for number, (before, after) in enumerate(pairwise(widths), start=1):
            self.add_module(f"fc{number}", nn.Linear(before, after))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        *hidden, last = self.children()
        x = x.flatten(1)
        for layer in hidden:
            x = F.relu(layer(x))
        return last(x)


def resnet(name: str, stem: str, classes: int) -> nn.Module:
    import torchvision  # here, so that the other models don't pay for its start-up

    model = torchvision.models.get_model(name, num_classes=classes)
    if stem == "cifar":
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    return model


class WithLoss(nn.Module):
    """So that torch.compile sees the loss too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.model(x).flatten(0, -2), y.flatten())
