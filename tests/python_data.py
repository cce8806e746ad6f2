"""Data sets for --data_source and lockstep.fit, which other processes must be able to import."""

import ctypes
import os
import random
import signal
import subprocess
import time

import numpy as np
import torch
from torch.utils.data import Dataset

FEATURES, CLASSES = 5, 3


class Points(Dataset):
    """Each sample's first feature is its index. With `noise`, three more come from the three generators."""

    def __init__(self, count=37, noise=False, fault=None, at=11):
        self.x = torch.randn(
            count, FEATURES, generator=torch.Generator().manual_seed(count), dtype=torch.float64
        )
        self.x[:, 0] = torch.arange(count) / count
        self.y = self.x[:, 1 : 1 + CLASSES].argmax(1)
        self.noise, self.fault, self.at = noise, fault, at

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        if self.fault and index == self.at:
            FAULTS[self.fault]()
        x = self.x[index].clone()
        if self.noise:
            x[2:] = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
        return x, self.y[index].item()


def hang():
    subprocess.Popen(["sleep", "600"])
    time.sleep(600)


FAULTS = {
    "raise": lambda: {}["no such photo"],
    "hang": hang,
    "crash": lambda: ctypes.string_at(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(7),
    "kill the supervisor": lambda: (os.kill(os.getppid(), signal.SIGKILL), time.sleep(60)),
}


def plain():
    return Points(), Points(20)


def noisy():
    return Points(noise=True), Points(20, noise=True)


def faulty():
    return Points(fault=os.environ["FAULT"]), Points(20)


def numbered_by_micro_batch():
    def collate(items):
        x, y = torch.utils.data.default_collate(items)
        return {"x": x.index_fill(1, torch.tensor(1), len(items)), "labels": y}

    return {"train": Points(), "collate_fn": collate}


def with_a_generator_of_its_own():
    class Unseeded(Points):
        def __getitem__(self, index):
            return np.random.default_rng().random(FEATURES), 0

    return Unseeded(), None


def of_megabytes():
    return [(torch.full([1 << 18], float(i)), i % CLASSES) for i in range(16)], None


def of_uneven_length(lengths=range(2, 26)):
    def collate(items):
        ids = torch.nn.utils.rnn.pad_sequence(items, batch_first=True)
        return ids, ids

    data = [torch.ones(length).long() for length in lengths]
    return {"train": data, "eval": data, "collate_fn": collate}


def of_even_length():
    return of_uneven_length([5] * 24)
