"""The job on streams that bench.chaos disturbs: python -m bench.chaos_stream FOLDER STEPS VIRTUAL_RANKS"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info

import lockstep


class Noise(IterableDataset[Any]):
    """Has no state dict, and a length of its own in each stream."""

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for _ in range(300 * get_worker_info().id + 50):
            x = torch.randn(16)
            yield x, x[:4].argmax()


folder, steps, virtual_ranks = sys.argv[1:]
torch.manual_seed(0)
data = lockstep.mix([Noise(), TensorDataset(rows := torch.randn(1000, 16), rows[:, :4].argmax(1))])
model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))
job = lockstep.Job(
    model_dir=folder,
    train_steps=steps,
    virtual_ranks=virtual_ranks,
    batch_size=8,
    streams=3,
    shuffle_buffer=50,
    drop_last=True,
    checkpoint_interval=32,
    log_steps=1,
    collective_timeout=6,
    device="cpu",
)
learner = job.learner(model, optimizer="adam", lr=1e-3)
for step in job.steps(data):
    step.update(learner, lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]))
