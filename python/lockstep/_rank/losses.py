"""Adds up what each micro-batch's forward returns, to the values of the whole global batch."""

import collections
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodWrapperType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from lockstep._errors import DataError
from lockstep._metrics import check_names
from lockstep._namespaces import PLAIN
from lockstep._predictions import is_list_of_samples
from lockstep._trees import children_of, tensors_in, with_children

DATA_PROPERTY = torch.Tensor.data
Sums = dict[str, tuple[float, float]]  # Each value has its sum and its count.


@dataclasses.dataclass(slots=True)
class CrossEntropy:
    result: torch.Tensor
    count: float  # The result is a mean over this many labels, or over their weights.
    site: tuple[int, int]  # The site tells the user's calls apart.
    ignored: int  # A label of this value does not count.
    scores: torch.Tensor | None  # The scores and the target are there if the counter keeps them.
    target: torch.Tensor | None


def count_labels(scores: torch.Tensor, target: torch.Tensor, options: Mapping[str, Any]) -> float:
    if target.is_floating_point():
        return target.numel() / scores.shape[min(1, scores.dim() - 1)]
    counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    return float(counted.sum() if weight is None else weight[target[counted].long()].sum())


def calling_site() -> tuple[int, int]:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti


class LabelCounter(TorchFunctionMode):
    """Notes each mean cross-entropy of a forward pass, since micro-batches may differ in their count of
    labels."""

    def __init__(self, labels_per_row: Sequence[float] = (), rows: int = 0, keeps: bool = False) -> None:
        """With `labels_per_row` of the global batch, each call is weighted by its labels in place of its
        `rows`."""
        super().__init__()
        self.keeps = keeps
        self.exposed = set[int]()  # Forward has used the `.data` of the tensors with these ids.
        self.expected, self.calls = [rows * labels for labels in labels_per_row], list[CrossEntropy]()

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.cross_entropy and function is not F.nll_loss:
            if type(function) is MethodWrapperType and function.__self__ is DATA_PROPERTY:
                self.exposed.add(id(args[0]))
            return function(*args, **kwargs) if kwargs else function(*args)
        if kwargs["reduction"] != "mean" or (kwargs["size_average"], kwargs["reduce"]) != (None, None):
            return function(*args, **kwargs)
        result, count = function(*args, **kwargs), count_labels(args[0], args[1], kwargs)
        if count == 0:  # The mean of no labels is NaN, and their sum 0.
            result = function(*args, **kwargs | {"reduction": "sum"})
        elif len(self.calls) < len(self.expected):
            result = result * (count / self.expected[len(self.calls)])
        kept = args if self.keeps else (None, None)
        self.calls.append(CrossEntropy(result, count, calling_site(), kwargs["ignore_index"], *kept))
        return result

    def count_of(self, value: Any) -> float | None:
        return next((call.count for call in self.calls if call.result is value), None)

    def inner_counts(self, rows: int) -> list[float] | None:
        """Returns each call's count, or None if the model seems to make one call for each of the `rows`."""
        repeats = collections.Counter(call.site for call in self.calls).values()
        return None if rows > 1 and rows in repeats else [call.count for call in self.calls]


class MeanWatcher(TorchFunctionMode):
    """Notes the results of PyTorch's losses that are means over their samples, or over their labels."""

    MEANS = (
        F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.cross_entropy, F.huber_loss, F.kl_div,
        F.l1_loss, F.mse_loss, F.nll_loss, F.smooth_l1_loss,
    )  # fmt: skip

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Any] = []

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in self.MEANS and kwargs["reduction"] in ("mean", "batchmean"):
            self.results.append(result)
        return result

    def has_made(self, value: Any) -> bool:
        return any(result is value for result in self.results)


@dataclasses.dataclass(slots=True)
class Term:
    value: Any
    count: float
    is_sum: bool

    def total(self) -> float:
        return number_of(self.value) * (1 if self.is_sum else self.count)

    def share(self, divisor: float) -> torch.Tensor:
        """Returns the term's sum over `divisor`."""
        factor = (1 if self.is_sum else self.count) / divisor
        return self.value if factor == 1 else self.value * factor


def is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else hasattr(value, "__float__")


def number_of(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def terms_of(result: Any, rows: int, counter: LabelCounter | None = None) -> dict[str, Term]:
    """Reads a mean over the rows, a (sum, count), or a dict of those."""
    terms = {}
    for name, value in result.items() if isinstance(result, Mapping) else [("loss", result)]:
        if isinstance(value, tuple | list) and len(value) == 2 and all(map(is_number, value)):
            terms[name] = Term(value[0], number_of(value[1]), True)
        elif is_number(value):
            labels = counter.count_of(value) if counter and not counter.expected else None
            terms[name] = Term(value, rows if labels is None else labels, False)
        else:
            kind = (
                f"the shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            )
            raise DataError(f"'{name}' must be a mean over the samples, or (sum, count), and not {kind}")
    check_names(terms.keys() - {"loss"})
    return terms


def loss_in(terms: Mapping[str, Term]) -> Term:
    if "loss" not in terms:
        raise DataError(f"forward gave the entries {', '.join(terms)}, but none is named 'loss'")
    return terms["loss"]


def sums_of(terms: Mapping[str, Term]) -> Sums:
    return {name: (term.total(), term.count) for name, term in terms.items()}


def added(parts: Iterable[Sums]) -> Sums:
    """Adds in the order of the parts, so that the bits are the same on any number of ranks."""
    totals: Sums = {}
    for part in parts:
        for name, (value, count) in part.items():
            before = totals.get(name, (0.0, 0.0))
            totals[name] = (before[0] + value, before[1] + count)
    return totals


def means_of(totals: Sums) -> dict[str, float]:
    return {name: value / count if count else math.nan for name, (value, count) in totals.items()}


def has_an_item_per_sample(value: Any) -> bool:
    """Tells a list of the samples' own tensors from one of several outputs, which all have the same rows."""
    if not isinstance(value, list):
        return False
    return is_list_of_samples(value) or len({tensor.shape[:1] for tensor in tensors_in(value)}) > 1


def joined(parts: Sequence[Any]) -> Any:
    """Joins the micro-batches' outputs, and raises if any of them would get lost."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        if first.dim() > 0 and len({part.shape[1:] for part in parts}) == 1:
            whole = torch.cat(list(parts))
            return whole.requires_grad_(whole.is_floating_point() or whole.is_complex())
        found = "the shapes " + ", ".join(str(list(part.shape)) for part in parts)
    elif isinstance(first, PLAIN) and all(part == first for part in parts):
        return first
    elif (children := children_of(first)) is None or any(map(has_an_item_per_sample, parts)):
        found = f"a {type(first).__name__} each"
    elif all((children_of(part) or {}).keys() == children.keys() for part in parts):
        columns = {key: joined([(children_of(part) or {})[key] for part in parts]) for key in children}
        return with_children(first, columns)
    else:
        found = f"a {type(first).__name__} of another length each"
    raise DataError(
        f"with loss=, forward must give a row for each sample, but the micro-batches have {found}"
    )


class WholeLoss:
    """Holds the gradient of a loss over the outputs of a whole global batch, cut back into its
    micro-batches."""

    def __init__(
        self, terms: Mapping[str, Term], outputs: Any, parts: Sequence[Any], weights: Sequence[torch.Tensor]
    ) -> None:
        self.sums, loss = sums_of(terms), loss_in(terms)
        tensors = list(tensors_in(outputs))
        inputs = [tensor for tensor in (*tensors, *weights) if tensor.requires_grad]
        found = torch.autograd.grad(loss.share(loss.count or 1), inputs, allow_unused=True)
        gradients = {
            id(tensor): gradient
            for tensor, gradient in zip(inputs, found, strict=True)
            if gradient is not None
        }
        rows = zip(*([len(tensor) for tensor in tensors_in(part)] for part in parts), strict=True)
        self.pieces = [
            gradients[id(tensor)].split(sizes) if id(tensor) in gradients else None
            for tensor, sizes in zip(tensors, rows, strict=True)
        ]
        self.of_weights = [(weight, gradients[id(weight)]) for weight in weights if id(weight) in gradients]

    def surrogate(self, outputs: Any, number: int) -> Any:
        """Returns a scalar with the micro-batch's part of the gradient. The first has that of the loss's
        weights."""
        pairs = [
            (output, pieces[number])
            for output, pieces in zip(tensors_in(outputs), self.pieces, strict=True)
            if pieces
        ]
        return sum(
            (tensor * gradient.conj()).sum().real
            for tensor, gradient in pairs + self.of_weights * (number == 0)
        )
