"""A call of fit that takes a moment, for the tests of runs and resumes."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import lockstep

SETTINGS = dict(global_batch_size=20, lr=0.1, epochs=1, shuffle=False, log_steps=1, nproc=1, device="cpu")
X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))


def fit(model, data=None, eval_data=None, **settings):
    return lockstep.fit(
        model, data or TensorDataset(X, Y), eval_data, **SETTINGS | dict(model_dir="run") | settings
    )


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Flaky(Dataset):
    """While the file `outage` exists, one late sample raises, or takes its process down."""

    def __init__(self, dies):
        self.outage, self.dies = os.path.abspath("outage"), dies

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if index == 175 and os.path.exists(self.outage):
            os._exit(1) if self.dies else int("the file server is away")
        return X[index], Y[index]
