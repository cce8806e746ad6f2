"""Keeps the calling process off the GPUs, whose memory the ranks need."""

import contextlib
import ctypes
import gc
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn

Result = TypeVar("Result")


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def is_on_a_gpu(model: nn.Module) -> bool:
    return any(tensor.is_cuda for tensor in tensors_of(model).values())


def move(model: nn.Module, places: dict[str, torch.device]) -> None:
    """Moves tensors in place, since the user's optimizer or another module may hold the same objects."""
    for name, tensor in tensors_of(model).items():
        if name in places:
            tensor.data = tensor.data.to(places[name])
            if tensor.is_leaf and tensor.grad is not None:
                tensor.grad.data = tensor.grad.data.to(places[name])
    for part in model.modules():
        if isinstance(part, nn.RNNBase):
            part.flatten_parameters()


@contextlib.contextmanager
def on_the_cpu(model: nn.Module) -> Iterator[None]:
    """Moves what the model has on GPUs to the CPU, and afterwards back to the GPU that each tensor was on."""
    homes = {name: tensor.device for name, tensor in tensors_of(model).items() if tensor.is_cuda}
    if not homes:
        yield
        return
    try:
        move(model, dict.fromkeys(homes, torch.device("cpu")))
        yield
    finally:
        move(model, homes)


def preferring_the_cpu(model: nn.Module, work: Callable[[], Result]) -> Result:
    """Runs `work` with the model on the CPU, unless it runs only on its GPU. An export takes several times
    the weights' memory, and its trials may index out of range, which a GPU does not survive."""
    if not is_on_a_gpu(model):
        return work()
    try:
        with on_the_cpu(model):
            return work()
    except RuntimeError as error:
        if not re.search("device|cuda", str(error), re.IGNORECASE):
            raise
    try:
        return work()
    finally:
        release_memory()


def release_memory() -> None:
    """Frees what an export has left in cycles, in glibc's heap and in PyTorch's caches on the GPUs."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()
