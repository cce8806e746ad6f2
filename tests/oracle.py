"""Plain single-process PyTorch, taking the samples in file order."""

import itertools

import torch
import torch.nn.functional as F
from safetensors.torch import save_file


def normalise(images, dtype=torch.float64, mean=0.5, stddev=0.5):
    x = torch.from_numpy(images).to(dtype)
    x = x.unsqueeze(1) if x.dim() == 3 else x.permute(0, 3, 1, 2)
    return (x / 255 - mean) / stddev


def starting_from(model, folder):
    """The flags that make the trainer start where `model` is, and see what train() sees."""
    save_file(model.state_dict(), folder / "first.safetensors")
    return {"init_checkpoint": folder / "first.safetensors", "shuffle": False}


def train(model, optimizer, data, steps=20, batch=16, clip_norm=None, autocast=None):
    """Returns the loss of each step."""
    x, y = normalise(data[0], next(model.parameters()).dtype), torch.from_numpy(data[1])
    losses = []
    for inputs, labels in itertools.islice(
        itertools.cycle(zip(x.split(batch), y.split(batch), strict=True)), steps
    ):
        optimizer.zero_grad()
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        if clip_norm:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm) > clip_norm
        optimizer.step()
        losses.append(loss.item())
    return losses


def fit(model, optimizer, tensors, loss_of, steps=20, batch=16):
    """For any data: the model's arguments, and then the targets."""
    batches = zip(*(tensor.split(batch) for tensor in tensors), strict=True)
    for *inputs, targets in itertools.islice(itertools.cycle(batches), steps):
        optimizer.zero_grad()
        loss_of(model(*(tensor.clone() for tensor in inputs)), targets).backward()
        optimizer.step()
