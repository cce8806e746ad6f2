"""Checks whether the losses of a batch's slices add up to the whole batch's, as the trainer adds them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from lockstep._checks import TOLERANCE, python_random_state, varied_rows
from lockstep._errors import ExportError
from lockstep._samples import IGNORED
from lockstep._shapes import Examples
from lockstep._trainable import Tensors, Trainable, in_mode, leaving_no_trace, with_rows

LossKind = Literal["none", "mean", "ratio", "sum"]

ROWS = 3
STATED_EXCEPTIONS = (
    nn.modules.dropout._DropoutNd,
    nn.modules.batchnorm._BatchNorm,
    nn.RNNBase,
    nn.MultiheadAttention,
)
CPU_TOLERANCE, GPU_TOLERANCE = 2e-5, 2e-3  # A GPU may compute in TensorFloat-32.


class LossTermsMode(TorchFunctionMode):
    """Runs the model without dropout, and weighs each term of the loss by its count in the whole batch, as
    worker/graph/loss_terms.cpp does."""

    def __init__(self, module: Trainable, whole: Tensors) -> None:
        super().__init__()
        self.module = module
        self.counts: list[torch.Tensor] = []
        self.has_ctc = self.drew_noise = False
        self.whole = self.first_output(whole, 1)

    def first_output(self, batch: Tensors, share: float) -> torch.Tensor:
        """Returns the model's first output. A loss must still be multiplied by the batch's `share`."""
        self.share, self.terms = share, 0
        self.module.divide = self.weighed
        try:
            with leaving_no_trace(self.module):
                before = random_states(batch[0].device)
                with self:
                    output = self.module(*(tensor.clone() for tensor in batch))[0]
                self.drew_noise |= random_states(batch[0].device) != before
                return output
        finally:
            self.module.divide = torch.div

    def weighed(self, total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        if self.terms == len(self.counts):
            self.counts.append(torch.where(count > 0, count, 1))
        self.terms += 1
        return total / self.counts[self.terms - 1] / self.share

    def label_loss(self, function: Callable[..., Any], given: dict[str, Any]) -> Any:
        if given["reduction"] != "mean" or given["target"].is_floating_point():
            return function(**given)
        labels = given["target"][given["target"] != given["ignore_index"]].long()
        weights = torch.ones_like(labels) if given["weight"] is None else given["weight"][labels]
        return self.weighed(function(**given | {"reduction": "sum"}), weights.sum())

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.has_ctc |= function is F.ctc_loss
        if function in (F.cross_entropy, F.nll_loss):
            call = inspect.signature(function).bind(*args, **kwargs)
            call.apply_defaults()
            return self.label_loss(function, call.arguments)
        if function is F.dropout:
            return args[0]
        if function is F.scaled_dot_product_attention:
            return function(
                *args[:4],
                *[0.0] * (len(args) > 4),
                *args[5:],
                **{name: value for name, value in kwargs.items() if name != "dropout_p"},
            )
        return function(*args, **kwargs)


def random_states(device: torch.device) -> list[Any]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [python_random_state(), *(state.tolist() for state in (torch.get_rng_state(), *on_gpu))]


@contextlib.contextmanager
def without_noise(module: Trainable, training: bool) -> Iterator[None]:
    """Puts dropout, BatchNorm and the other layers that may depend on the micro-batch in evaluation mode."""
    with in_mode(module, training):
        for part in module.modules():
            if isinstance(part, STATED_EXCEPTIONS) or type(part).__name__ in ("DropPath", "StochasticDepth"):
                part.training = False
        yield


def kind_of_loss(module: Trainable, examples: Tensors) -> LossKind:
    """Classifies the loss. A sum grows with the batch and is refused, except for CTC, where it is usual."""
    # Examples are often zeros, whose loss may be zero either way.
    examples = with_rows([t if t.any() or not t.is_floating_point() else t + 0.5 for t in examples], 2)
    with without_noise(module, training=False):
        terms = LossTermsMode(module, examples)
        once = terms.whole
        if once.dim() != 0:
            if module.lockstep_loss is not None:
                raise ExportError(
                    f"the loss has the shape {list(once.shape)}; return its mean over the batch"
                )
            return "none"
        twice = terms.first_output(tuple(torch.cat([t, t]) for t in examples), 2)
    if terms.has_ctc and not once.isfinite():
        raise ExportError(
            "the CTC loss of the examples is not finite; give some whose labels fit their inputs"
        )
    if once == 0 or not torch.isclose(twice, 2 * once, rtol=TOLERANCE, atol=0):
        return "ratio" if module.loss_is_ratio else "mean"
    if not terms.has_ctc:
        raise ExportError("the loss is a sum over the batch; return the mean, as reduction='mean' does")
    return "sum"


def adds_up(terms: LossTermsMode, rows: Sequence[Tensors], kind: LossKind) -> bool:
    parts = [terms.first_output(row, 1 / len(rows)) for row in rows]
    expected = terms.whole.double()
    if kind == "none" and any(part.shape[1:] != expected.shape[1:] for part in parts):
        return True  # The outputs include padding, which only a loss could tell from the rest.
    joined = (
        torch.cat(parts) if kind == "none" else torch.stack(parts).sum() / (1 if kind == "sum" else len(rows))
    )
    rounding = max(
        GPU_TOLERANCE if expected.is_cuda else CPU_TOLERANCE, 4 * torch.finfo(terms.whole.dtype).eps
    )
    return not (joined.double() - expected).norm() > rounding * expected.norm()  # A NaN proves nothing.


def uneven_batches(module: Trainable, examples: Tensors, ignores: bool) -> Iterator[Tensors]:
    """Yields trial batches. Some get masks or ignored labels in row 0, which examples seldom have."""

    def with_gaps(tensor: torch.Tensor, value: int) -> torch.Tensor:
        tensor = tensor.contiguous().clone()
        tensor[0].view(-1)[(tensor[0].numel() + 1) // 2 :] = value
        return tensor

    batch = varied_rows(examples, ROWS)
    yield batch
    masks = [t.dim() > 1 and bool(((t == 0) | (t == 1)).all()) for t in with_rows(examples, ROWS)]
    if any(masks):
        yield tuple(with_gaps(t, 0) if mask else t for t, mask in zip(batch, masks, strict=True))
    # A GPU does not survive an index that is out of range.
    labels = [
        name in ("labels", "label", "target") and t.dtype == torch.int64 and t.dim() > 1 and t.is_cpu
        for name, t in zip(module.input_names, batch, strict=True)
    ]
    if any(labels) and ignores:
        yield tuple(with_gaps(t, IGNORED) if label else t for t, label in zip(batch, labels, strict=True))


def couples_samples(
    module: Trainable, examples: Examples, kind: LossKind, training: bool = True
) -> bool | None:
    """Returns whether it matters which samples share a forward pass, or None if no trial could tell."""
    with without_noise(module, training):
        trials = [(examples.batch, examples.rows)] if examples.rows else []
        if kind != "none" or examples.varying or examples.free:
            short = examples.short or examples.batch
            ignores = not LossTermsMode(module, with_rows(short, 2)).has_ctc  # CTC would overrun on -100.
            for batch in uneven_batches(module, short, ignores):
                trials.append((batch, [tuple(t[row : row + 1] for t in batch) for row in range(ROWS)]))
        concluded = not trials
        for whole, rows in trials:
            with contextlib.suppress(Exception):  # A model may refuse these values, or a single row.
                terms = LossTermsMode(module, whole)
                if terms.drew_noise:
                    break
                if not adds_up(terms, rows, kind):
                    return True
                concluded = True
        else:
            return False if concluded else None
    return (training and couples_samples(module, examples, kind, training=False)) or None
