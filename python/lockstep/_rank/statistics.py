"""Gives BatchNorm the running statistics that one process would have after all micro-batches, in order."""

from collections.abc import Iterable

import torch
from torch import nn

from lockstep._origins import module_name_of
from lockstep._rank.process import Process

BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def keeps_moving_average(module: nn.Module) -> bool:
    """Returns whether the module is a BatchNorm whose forward is known to do what PyTorch's does."""
    return (
        isinstance(module, nn.modules.batchnorm._BatchNorm)
        and module_name_of(type(module).forward).partition(".")[0] in ("torch", "timm")
        and module.momentum is not None
        and all(module._buffers.get(name) is not None for name in BUFFERS)
    )


class RunningStatistics:
    """A forward pass keeps the share 1 - momentum of each statistic, and adds a part that does not depend on
    it. So every slice can start from the same values, and their results be put in order afterwards."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.layers = list(dict.fromkeys(filter(keeps_moving_average, modules)))
        self.buffers = [layer._buffers[name] for name in BUFFERS for layer in self.layers]
        # Writing to these views leaves the buffers' versions alone.
        self.views = [buffer.data.view(-1) for buffer in self.buffers]
        self.sizes = [len(view) for view in self.views]
        self.versions = [buffer._version for buffer in self.buffers]
        self.values = self.read()  # These are the values that all ranks last agreed on.

    def read(self) -> torch.Tensor:
        if not self.layers:
            return torch.zeros(0)
        split = 2 * len(self.layers)
        return torch.cat([torch.cat(self.views[:split]).double(), torch.cat(self.views[split:]).double()])

    def write(self, values: torch.Tensor) -> None:
        if self.layers:
            torch._foreach_copy_(self.views, values.split(self.sizes))
        self.values = values

    def take_motion(self) -> bool:
        """Returns whether any layer has trained, or been written to, since the last call."""
        before, self.versions = self.versions, [buffer._version for buffer in self.buffers]
        return before != self.versions

    def end_slice(self) -> torch.Tensor:
        """Returns what the slice has left, and puts back the values that it began with."""
        result = self.read()
        self.write(self.values)
        return result

    def merge(self, process: Process, results: dict[int, torch.Tensor], slices: int) -> None:
        """Applies every slice's result in turn. `results` has this rank's, by slice. Collective."""
        table = self.values.new_zeros(slices, len(self.values))
        for index, result in results.items():
            table[index] = result - self.values
        process.engine.all_reduce(table)
        count = len(self.layers)
        passes = table[:, -count:]
        kept = table.new_tensor([1 - layer.momentum for layer in self.layers]) ** passes
        widths = torch.tensor(self.sizes[:count], device=table.device)
        kept = kept.repeat_interleave(widths, 1, output_size=sum(self.sizes[:count]))
        change = torch.zeros_like(self.values)
        for row, shares in zip(table, torch.cat([kept, kept, torch.ones_like(passes)], 1), strict=True):
            change = shares * change + row
        self.write(self.values + change)
        self.values = self.read()  # The buffers have rounded the values.
