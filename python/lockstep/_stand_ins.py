"""Provides stand-ins, while a model is traced, for calls that torch.export can't follow."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

REDUCTIONS = ("none", "mean", "sum")


def symbolic_len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.dim() > 0 else len(sized)


@contextlib.contextmanager
def symbolic_lengths(model: nn.Module, loss: Callable[..., Any] | None) -> Iterator[None]:
    """Gives the model's modules a symbolic len(), since Python's returns an int and fixes the batch size."""
    homes = {getattr(owner, "__module__", None) or "torch" for owner in (*map(type, model.modules()), loss)}
    scopes = [
        vars(sys.modules[name])
        for name in homes
        if name in sys.modules and name.partition(".")[0] not in ("torch", "lockstep")
    ]
    scopes = [scope for scope in scopes if "len" not in scope]
    try:
        for scope in scopes:
            scope["len"] = symbolic_len
        yield
    finally:
        for scope in scopes:
            del scope["len"]


# ATen's ctc_loss has an inner result whose size depends on the labels, and so can't be traced.
OPERATORS = torch.library.Library("lockstep", "FRAGMENT")
OPERATORS.define(
    str(torch.ops.aten.ctc_loss.Tensor._schema)
    .replace("aten::ctc_loss.Tensor", "ctc_loss")
    .replace("=Mean", "=1")
)


@torch.library.register_fake("lockstep::ctc_loss")  # type: ignore[untyped-decorator]
def _(
    scores: torch.Tensor,
    _labels: Any,
    lengths: torch.Tensor,
    _label_lengths: Any,
    _blank: int = 0,
    reduction: int = 1,
    *_: Any,
) -> torch.Tensor:
    return scores.new_empty(lengths.shape if REDUCTIONS[reduction] == "none" else ())


class OpaqueCtc(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not nn.functional.ctc_loss or not all(
            isinstance(given, torch.Tensor) for given in args
        ):
            return function(*args, **kwargs or {})
        return torch.ops.lockstep.ctc_loss(
            *args, kwargs["blank"], REDUCTIONS.index(kwargs["reduction"]), kwargs["zero_infinity"]
        )


def restore_ctc(program: ExportedProgram) -> None:
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                if node.target is torch.ops.lockstep.ctc_loss.default:
                    node.target = torch.ops.aten.ctc_loss.Tensor
                    part.recompile()


class SpelledOutSoftLabels(TorchFunctionMode):
    """Spells out cross-entropy on class probabilities, which fixes the batch size before PyTorch 2.13."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not nn.functional.cross_entropy or torch.__version__ >= "2.13":
            return function(*args, **kwargs or {})
        call = inspect.signature(function).bind(*args, **kwargs or {})
        call.apply_defaults()
        scores, shares, weight = (call.arguments[name] for name in ("input", "target", "weight"))
        if not shares.is_floating_point() or scores.dim() < 2:
            return function(*args, **kwargs or {})
        smoothing = call.arguments["label_smoothing"]
        shares = shares * (1 - smoothing) + smoothing / scores.shape[1]
        if weight is not None:
            shares = shares * weight.view(-1, *[1] * (scores.dim() - 2))
        scores = scores * shares.new_ones(1)  # Under autocast, this upcasts the scores as the operator would.
        losses = -(scores.log_softmax(1) * shares).sum(1)
        reduction = call.arguments["reduction"]
        return losses if reduction == "none" else getattr(losses, reduction)()
