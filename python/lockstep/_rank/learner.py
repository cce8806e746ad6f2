"""Describes a module to the engine, which trains its parameters where they are."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lockstep._conventions import named_tensors
from lockstep._engine import engine
from lockstep._errors import TrainingError
from lockstep._rank.process import Process
from lockstep._rank.replica import Replica
from lockstep._rank.torch_optimizer import TorchOptimizer
from lockstep._snapshots import has_values
from lockstep._state_codec import Encoded, storable

Parts = Mapping[str, nn.Module]  # The modules of one member are keyed by the prefix of their tensors' names.


def broadcastable(parts: Parts) -> list[torch.Tensor]:
    """Returns views of the modules' tensors that the engine can write to, without changing their versions."""
    tensors = named_tensors(parts).values()
    return [storable(tensor).data for tensor in tensors if has_values(tensor) and has_no_gaps(tensor)]


def is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def has_no_gaps(tensor: torch.Tensor) -> bool:
    return bool(tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous())


class Learner:
    """A Learner is a module with its own optimizer. Job.learner() makes one."""

    def __init__(
        self,
        process: Process,
        name: str,
        members: Sequence[Parts],
        settings: Any,
        optimizers: Sequence[TorchOptimizer] = (),
    ) -> None:
        self.process, self.name, self.members, self.settings = process, name, members, settings
        self.optimizers, self.has_torch_optimizer = optimizers, bool(optimizers)
        self.prefix, self.index = "", 0  # The run sets these two.
        self.replica: Replica | None = None
        by_member = [named_tensors(parts) for parts in members]
        if lazy := [name for name, tensor in by_member[0].items() if nn.parameter.is_lazy(tensor)]:
            raise TrainingError(f"'{lazy[0]}' has no shape yet; call the module once before it trains")
        names: dict[int, list[str]] = {}
        for name, tensor in by_member[0].items():
            if is_trained(tensor):
                names.setdefault(id(tensor), []).append(name)
        self.trained = [(tied, [tensors[tied[0]] for tensors in by_member]) for tied in names.values()]
        self.weights = [weight for _, weights in self.trained for weight in weights]
        self.frozen = [
            (name, tensor)
            for tensors in by_member
            for name, tensor in tensors.items()
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        ]

    def __repr__(self) -> str:
        return f"Learner({self.name!r})"

    def modules(self) -> list[nn.Module]:
        return [module for parts in self.members for module in parts.values()]

    def refuse_thawed(self) -> None:
        if thawed := [name for name, tensor in self.frozen if tensor.requires_grad]:
            raise TrainingError(
                f"'{self.prefix}{thawed[0]}' was frozen when training began, so the optimizer does not have "
                "it. Leave it trainable until then, and freeze it in the first step"
            )

    def external(self, member: int) -> list[tuple[str, torch.Tensor, bool]]:
        """Returns the rest of the state dict, and for each tensor whether it is a parameter that never
        changed."""
        assert self.replica is not None
        changed, trained = self.replica.changed_tensors(), set(map(id, self.weights))
        forms, entries = dict[int, Any](), []
        for name, tensor in named_tensors(self.members[member]).items():
            if id(tensor) in trained or not has_values(tensor):
                continue
            values = storable(tensor)
            # The checkpoint's writer takes tensors at one address for the same, and copies each as one block.
            form = (values.shape, values.stride(), values.dtype)
            if not has_no_gaps(values) or forms.setdefault(values.data_ptr(), form) != form:
                values = values.clone(memory_format=torch.contiguous_format)
            entries.append((name, values, isinstance(tensor, nn.Parameter) and id(tensor) not in changed))
        return entries

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the modules the moving average of their weights for a while, if there is one."""
        self.process.engine.swap_average(self.index)
        try:
            yield
        finally:
            self.process.engine.swap_average(self.index)


class Frozen:
    """Has checkpoints hold which trained weights the script has frozen for the time being."""

    must_agree = True

    def __init__(self, learners: Sequence[Learner]) -> None:
        self.weights = [weight for learner in learners for weight in learner.weights]

    def encoded(self) -> Encoded:
        return json.dumps([place for place, w in enumerate(self.weights) if not w.requires_grad]), []

    def load(self, text: str, tensors: Mapping[str, torch.Tensor]) -> None:
        places = set(json.loads(text))
        for place, weight in enumerate(self.weights):
            weight.requires_grad = place not in places


def apply_freeze(parts: Parts, patterns: Sequence[str]) -> None:
    parameters = {name: t for name, t in named_tensors(parts).items() if isinstance(t, nn.Parameter)}
    for name in engine().select_names(list(parameters), patterns, "--freeze", "parameter", ""):
        parameters[name].requires_grad_(False)
