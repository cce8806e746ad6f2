"""A plain PyTorch loop, and the settings with which fit takes the same steps."""

import copy

import torch
from torch.utils.data import DataLoader

from harness import DEVICE

IN_ORDER = dict(shuffle=False, global_batch_size=16, lr=0.1, epochs=2, log_steps=1, device=DEVICE)


def in_pytorch(model, data, loss_of, collate_fn=None):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in list(DataLoader(data, 16, collate_fn=collate_fn)) * 2:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model
