"""Derives the export spec, a module and the trainer's task, from a model, a loss and a first batch."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lockstep._conventions import (
    LOSS_WITHOUT_TARGET,
    NO_TARGET_OR_LOSS,
    TARGET_NAMES,
    Loss,
    cross_entropy_for,
    is_one_class_each,
    keys_taken_by,
    parameters_of,
    refuse_input_as_target,
    refusing_broadcasts,
)
from lockstep._errors import DataError, UnusableDataError
from lockstep._samples import LABEL_KEYS, Columns, label_key, tensor_of
from lockstep._shapes import Examples
from lockstep._trainable import Tensors, Trainable, in_mode, leaving_no_trace
from lockstep._transformers import switches
from lockstep._trees import tensors_in


@dataclass
class Batch:
    """A Batch holds the arguments of one call of the model, and the target."""

    args: list[torch.Tensor] = field(default_factory=list)
    kwargs: dict[str, torch.Tensor] = field(default_factory=dict)
    target: torch.Tensor | None = None
    by_name: bool = False  # If true, the model may take the target as `labels`.
    constants: dict[str, Any] = field(default_factory=dict)  # further arguments, the same in every batch
    left_out: list[str] = field(default_factory=list)  # Forward could take the tensors of these keys too.

    def tensors(self) -> Tensors:
        return (*self.args, *self.kwargs.values(), *tensors_in(self.target))


@dataclass
class ExportSpec:
    module: Trainable
    examples: Examples
    task: str
    inputs_of: Callable[[Batch], Tensors]  # maps any batch to the module's inputs


def batch_of(columns: Columns, model: nn.Module) -> Batch:
    names, needed, takes_any = parameters_of(model)
    if not isinstance(columns, Mapping):
        tensors = [tensor_of(column, f"item[{place}]") for place, column in enumerate(columns)]
        return Batch(tensors) if len(tensors) <= max(1, needed) else Batch(tensors[:-1], target=tensors[-1])

    label = label_key(columns)
    batch = Batch(target=tensor_of(columns[label], label) if label else None, by_name=True)
    others = [key for key in columns if key not in LABEL_KEYS]
    keys = [name for name in names if name in others] or others * takes_any
    if not keys and len(others) != 1:
        raise DataError(
            f"the model takes ({', '.join(names)}), but a sample has the keys {', '.join(columns)}"
        )
    flags = {key: columns[key] for key in keys if isinstance(columns[key], bool | str | None)}
    batch.constants = switches(model, names) | flags
    batch.kwargs = {key: tensor_of(columns[key], key) for key in keys if key not in flags}
    taken = keys_taken_by(model)
    batch.left_out = [key for key in others if keys and key not in keys and (taken is None or key in taken)]
    batch.args = [] if keys else [tensor_of(columns[others[0]], others[0])]
    return batch


def as_the_model_takes_it(batch: Batch, model: nn.Module) -> Batch:
    """Moves the batch to the weights' device, and converts real numbers to their type as the trainer does."""
    weight = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(()))

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else tensor.dtype)

    kwargs = {name: converted(tensor) for name, tensor in batch.kwargs.items()}
    target = None if batch.target is None else converted(batch.target)
    return Batch([converted(tensor) for tensor in batch.args], kwargs, target, batch.by_name, batch.constants)


def attempt(
    model: nn.Module, batch: Batch, loss: Loss | None, target_as: str | None = None
) -> tuple[ExportSpec, Tensors]:
    """Runs the model once, and returns its export spec, with the task "custom", and its outputs."""
    kwargs = batch.kwargs | ({target_as: batch.target} if target_as and batch.target is not None else {})
    module = Trainable(model, batch.args, kwargs | batch.constants, loss, loss_first=True)

    def inputs_of(other: Batch) -> Tensors:
        return as_the_model_takes_it(other, model).tensors()[: len(module.input_names)]

    examples = inputs_of(batch)
    with in_mode(module, training=False):
        if any(nn.parameter.is_lazy(p) for p in model.parameters()):
            module(*examples)  # Lazy modules draw their weights from the user's generator.
        with leaving_no_trace(module), refusing_broadcasts():
            return ExportSpec(module, Examples(examples), "custom", inputs_of), module(*examples)


def with_its_task(spec: ExportSpec, outputs: Tensors, target: torch.Tensor | None) -> ExportSpec:
    """Sets the task to classification if the outputs fit, so that any classifier gets an accuracy."""
    if target is not None and len(outputs) > 1 and is_one_class_each(outputs[1], target):
        spec.task = "classification"
    return spec


def without_a_loss(model: nn.Module, batch: Batch) -> tuple[ExportSpec, Tensors]:
    """Tries the model with no loss. It gets the target if it needs it, or then returns its own loss."""
    names, needed, takes_any = parameters_of(model)
    free = [name for name in names[len(batch.args) :] if name not in batch.kwargs]
    name = next((name for name in free if name in (LABEL_KEYS if batch.by_name else TARGET_NAMES)), None)
    if name is not None:
        spec, outputs = attempt(model, batch, None, name)
        if outputs[0].dim() == 0 or names.index(name) < needed:
            return spec, outputs
    elif takes_any:  # A wrapper may hand `labels` on to a module that has no such argument.
        with contextlib.suppress(TypeError):
            spec, outputs = attempt(model, batch, None, "labels")
            if outputs[0].dim() == 0:
                return spec, outputs
    return attempt(model, batch, None)


def export_spec_of(
    model: nn.Module, batch: Batch, loss: Loss | None, task: str | None, from_files: bool
) -> ExportSpec:
    """Chooses the loss and the task. `task` is the user's choice, if there is one. With `from_files`, the
    trainer's readers tell single-label from multi-label data themselves."""
    batch = as_the_model_takes_it(batch, model)
    target = batch.target
    if isinstance(loss, type):
        raise DataError(f"loss is the class {loss.__name__}; give an instance, {loss.__name__}()")
    if loss is not None:
        if target is None:
            raise UnusableDataError(LOSS_WITHOUT_TARGET)
        return with_its_task(*attempt(model, batch, loss), target)

    spec, outputs = without_a_loss(model, batch)
    if outputs[0].dim() == 0:
        return with_its_task(
            spec, outputs, batch.args[-1] if target is None and len(batch.args) > 1 else target
        )
    if target is None:
        raise UnusableDataError(NO_TARGET_OR_LOSS)
    if task == "regression" or (outputs[0].dim() <= 2 and (from_files or target.numel() == len(target))):
        spec.task = "classification"
        return spec
    spec, outputs = attempt(model, batch, cross_entropy_for(outputs[0], target))
    spec.task = "classification" if outputs[1].dim() == 2 else "custom"  # The labels may be probabilities.
    return spec


def prediction_spec(model: nn.Module, batch: Batch) -> ExportSpec:
    if not batch.by_name:
        refuse_input_as_target(model, len(batch.args), batch.target)
    batch.constants.pop("return_loss", None)
    return attempt(model, as_the_model_takes_it(batch, model), None)[0]
