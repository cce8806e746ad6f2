"""Has the rules by which fit calls a model and finds its loss, for a graph and for Python alike."""

import contextlib
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lockstep._errors import UnusableDataError
from lockstep._samples import IGNORED, LABEL_KEYS
from lockstep._transformers import signature_holder
from lockstep._trees import tensors_in

Loss = Callable[..., torch.Tensor | tuple[torch.Tensor, Any]]
TARGET_NAMES = (*LABEL_KEYS, "target", "targets", "y")
LOSS_WITHOUT_TARGET = "a loss needs a target: an item's last part after the model's inputs, or its 'labels'"
NO_TARGET_OR_LOSS = (
    "the samples have no target, and the model returns no loss of its own; give them 'labels', or pass a "
    "collate_fn that does"
)


def as_parameters(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Makes each plain tensor a Parameter in place, since an optimizer or a loss may already refer to it."""
    weights = list(weights)
    for weight in weights:
        if type(weight) is torch.Tensor and weight.is_leaf:
            weight.__class__ = nn.Parameter
    return weights


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    as_parameters(model.parameters())  # torch.jit.load makes them plain tensors.
    return getattr(model, "_orig_mod", model)  # torch.compile keeps the model in _orig_mod.


def signature_of(model: nn.Module) -> inspect.Signature:
    """A scripted module that was loaded from a file has only a schema."""
    forward = signature_holder(model).forward
    if not isinstance(forward, torch.ScriptMethod):
        return inspect.signature(forward)
    return inspect.Signature(
        [
            inspect.Parameter(
                argument.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
            )
            for argument in forward.schema.arguments[1:]
        ]
    )


def parameters_of(model: nn.Module) -> tuple[list[str], int, bool]:
    """Returns the names that forward takes, how many of them it requires, and whether it has **kwargs."""
    every = signature_of(model).parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return (
        [p.name for p in named],
        sum(p.default is p.empty for p in named),
        any(p.kind == p.VAR_KEYWORD for p in every),
    )


def refuse_input_as_target(model: nn.Module, inputs: int, last: Any) -> None:
    """predict leaves out an item's last part as its target, but must not do that to an input, such as a
    mask."""
    names = parameters_of(model)[0]
    optional = names[inputs:] if names else ["*args"]
    if optional and optional[0] not in TARGET_NAMES and isinstance(last, torch.Tensor) and last.dim() > 1:
        raise UnusableDataError(
            f"an item's last part may be a target, or the model's '{optional[0]}'; "
            "make each item a dict by name"
        )


def is_distribution(target: torch.Tensor) -> bool:
    """Returns whether `target` holds probabilities over its second dimension, within 16-bit rounding."""
    return target.is_floating_point() and bool(target.min() >= 0 and (target.sum(1) - 1).abs().max() < 0.02)


def cross_entropy_for(logits: torch.Tensor, target: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Returns a cross-entropy of the first output, whose classes may come last, as a language model's do."""
    classes_last = logits.dim() > 2 and logits.shape[:-1] == target.shape
    if classes_last and logits.shape[2:] == target.shape[1:]:
        raise UnusableDataError(
            "the classes could be the second or the last dimension of the output; give a loss"
        )
    if target.shape == logits.shape and not is_distribution(target):
        raise UnusableDataError(
            "the targets have the output's shape, and are no class probabilities; give a loss, such as "
            "nn.BCEWithLogitsLoss() for several labels a sample or nn.MSELoss() for regression"
        )

    def cross_entropy(output: Any, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        scores = next(tensors_in(output))
        if classes_last:
            scores, labels = scores.flatten(0, -2), labels.flatten()
        labels = labels if labels.is_floating_point() else labels.long()
        return nn.functional.cross_entropy(scores, labels, label_smoothing=smoothing)

    return cross_entropy


@contextlib.contextmanager
def refusing_broadcasts() -> Iterator[None]:
    """Raises where PyTorch only warns that a loss broadcasts, as with the shapes [N, 1] and [N]."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size")
        try:
            yield
        except UserWarning as warning:
            raise UnusableDataError(f"the loss would broadcast. {warning}") from None


def is_one_class_each(prediction: torch.Tensor, target: torch.Tensor) -> bool:
    if prediction.dim() != 2 or prediction.shape[1] < 2 or target.dim() != 1 or target.is_floating_point():
        return False
    return bool((((target >= 0) & (target < prediction.shape[1])) | (target == IGNORED)).all())


def keys_taken_by(model: nn.Module) -> set[str] | None:
    """Returns the keys of a batch that forward gets, or None for all. A Transformers model says what its
    **kwargs are for, and would pass any other column on to its attention."""
    names, _, takes_any = parameters_of(model)
    if not takes_any:
        return set(names)
    if not type(signature_holder(model)).__module__.startswith("transformers."):
        return None
    return {*names, *inspect.get_annotations(sys.modules["transformers.utils.generic"].TransformersKwargs)}


def scalars_in(output: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.dim() == 0 and tensor.is_floating_point()]


def is_stock_loss(loss: Any) -> bool:
    home = loss.__module__ if isinstance(loss, types.FunctionType) else type(loss).__module__
    return home in ("torch.nn.functional", "torch.nn.modules.loss")


def has_float64(*modules: nn.Module) -> bool:
    wide = (torch.float64, torch.complex128)
    return any(weight.dtype in wide for module in modules for weight in module.parameters())


def named_tensors(parts: Mapping[str, nn.Module]) -> dict[str, torch.Tensor]:
    """Returns the parameters and persistent buffers by all their names. Each is named by its first part
    alone."""
    found: dict[str, torch.Tensor] = {}
    for prefix, root in parts.items():
        earlier = set(map(id, found.values()))
        for path, module in root.named_modules(remove_duplicate=False):
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if (
                    tensor is not None
                    and name not in module._non_persistent_buffers_set
                    and id(tensor) not in earlier
                ):
                    found[f"{prefix}{path}.{name}" if path else prefix + name] = tensor
    return found
