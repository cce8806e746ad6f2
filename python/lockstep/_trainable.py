"""Wraps a model and its loss as one module, from tensors to tensors."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lockstep._conventions import Loss
from lockstep._errors import ExportError
from lockstep._state import PythonState
from lockstep._transformers import in_training_mode
from lockstep._trees import tensors_in

Tensors = tuple[torch.Tensor, ...]


def positional_names(model: nn.Module, count: int) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [p.name for p in inspect.signature(model.forward).parameters.values() if p.kind in kinds]
    return [names[i] if i < len(names) else f"input{i}" for i in range(count)]


class Trainable(nn.Module):
    """Takes the tensors among the model's arguments, then the target. Returns the loss, then the outputs."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss: Loss | None,
        loss_first: bool = False,
    ) -> None:
        """With `loss_first`, an output that is named "loss" is the model's own, wherever it stands."""
        super().__init__()
        self.model = model
        self.lockstep_loss = loss
        self.loss_first = loss_first
        self.loss_is_ratio = False  # This is known only after a call.
        self.divide: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = torch.div
        self.keywords = list(kwargs)
        values = [*args, *kwargs.values()]
        names = [*positional_names(model, len(args)), *kwargs]
        for name, value in zip(names, values, strict=True):
            if not isinstance(value, torch.Tensor) and any(True for _ in tensors_in(value)):
                raise ExportError(f"the argument '{name}' holds tensors; give each its own argument")
        self.places = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
        self.input_names = [names[i] for i in self.places] + ["target"] * (loss is not None)
        self.argument_names = names
        self.constants = [None if isinstance(value, torch.Tensor) else value for value in values]

    def places_by_argument(self) -> dict[str | int, int | None]:
        """Maps each argument's name and number to its index among the tensors, or else to None."""
        numbered = dict.fromkeys(range(len(self.constants))) | {
            at: place for place, at in enumerate(self.places)
        }
        return {key: numbered[at] for at, name in enumerate(self.argument_names) for key in (name, at)}

    def call_model(self, tensors: Sequence[torch.Tensor]) -> Any:
        values = list(self.constants)
        for place, tensor in zip(self.places, tensors, strict=False):
            values[place] = tensor
        positional = len(values) - len(self.keywords)
        return self.model(*values[:positional], **dict(zip(self.keywords, values[positional:], strict=True)))

    def mean_of(self, loss: Any) -> torch.Tensor:
        """Returns the loss as a mean. The trainer undoes the division, to use the global batch's count."""
        self.loss_is_ratio = isinstance(loss, tuple | list) and len(loss) == 2
        total = loss[0] if self.loss_is_ratio else loss
        if not isinstance(total, torch.Tensor):
            raise ExportError(
                f"the loss must return a mean, or (sum, count), and not a {type(total).__name__}"
            )
        if not self.loss_is_ratio:
            return total
        count = loss[1] if isinstance(loss[1], torch.Tensor) else torch.full((), loss[1], device=total.device)
        if total.dim() != 0 or count.dim() != 0 or count.requires_grad:
            raise ExportError("in (sum, count), both must be scalars, and the count must have no gradient")
        return self.divide(total, count)

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        result = self.call_model(tensors)
        if self.lockstep_loss is not None:
            return (self.mean_of(self.lockstep_loss(result, tensors[-1])), *tensors_in(result))
        model_loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        return tuple(
            sorted(tensors_in(result), key=lambda output: not (self.loss_first and output is model_loss))
        )


@contextlib.contextmanager
def in_mode(module: Trainable, training: bool) -> Iterator[None]:
    """Sets the mode for a while. A model already in training mode keeps its layers that are in eval mode."""
    before = {part: part.training for part in module.modules()}
    if not (training and in_training_mode(module.model)):
        module.train(training)
    try:
        with torch.enable_grad():
            yield
    finally:
        for part, was_training in before.items():
            part.training = was_training


@contextlib.contextmanager
def leaving_no_trace(module: nn.Module) -> Iterator[None]:
    """Runs with a fixed seed and no gradients, and afterwards restores the generators and the buffers."""
    before = [(buffer, buffer.clone()) for buffer in module.buffers()]
    gpus = {p.device.index for p in module.parameters() if p.is_cuda}
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            torch.default_generator.manual_seed(0)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(0)
            yield
    finally:
        with torch.no_grad():
            for buffer, values in before:
                buffer.copy_(values)


@contextlib.contextmanager
def keeping_state(model: nn.Module) -> Iterator[None]:
    """Undoes what trial passes do to the Python state, and to max_norm's weights."""
    state = PythonState({"model": model}, unwatched=set(map(id, model.parameters())))
    tables = [
        (part.weight, part.weight.detach().clone())
        for part in model.modules()
        if getattr(part, "max_norm", None)
    ]
    try:
        yield
    finally:
        state.restore(state.first, thorough=True)
        for weight, before in tables:
            weight.detach().copy_(before)


def with_rows(tensors: Sequence[torch.Tensor], rows: int) -> Tensors:
    """Returns `rows` rows of each tensor, repeating its rows as far as needed."""
    return tuple(t.detach()[torch.arange(rows, device=t.device) % len(t)] for t in tensors)
