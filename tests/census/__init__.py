"""Small jobs of every kind that people train, each beside a plain PyTorch loop.

python -m census --folder FOLDER [NAME...] trains them with fit, and prints a line of JSON for each. Under a
launcher all share its ranks, which is quick. Under plain python each call pickles its job and chooses its
engine.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

SAMPLES = 12


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def own_loss(model, batch):
    return model(*batch)


def loss_by_name(model, batch):
    return model(**batch)["loss"]


@dataclass
class Case:
    model: nn.Module
    data: Any
    # This is the plain loop's loss. A pair is a sum and its count, which is that of the whole global batch.
    plain_loss: Callable = classify
    arguments: dict = field(default_factory=dict)  # fit gets these, and the plain loop reads them too.
    # This returns Python state, which must come back as the plain loop leaves it.
    state: Callable = lambda: None
    sees_whole_batch: bool = False  # The plain loop makes no micro-batches, since their cut must not matter.
    other_weights: Sequence = ()  # The plain loop trains these too.
    tolerance: float = 1e-8


CASES: dict[str, Callable[[], Case]] = {}


def case(build):
    CASES[build.__name__] = build
    return build


def points(features=4, classes=3):
    x = torch.randn(SAMPLES, features)
    return list(zip(x, x[:, :classes].argmax(1), strict=True))


def pictures(side=32, classes=3):
    return list(zip(torch.randn(SAMPLES, 3, side, side), torch.arange(SAMPLES) % classes, strict=True))


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))
