"""Whether the losses of a batch's slices add up to the whole batch's, as the trainer adds them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from lockstep._checks import TOLERANCE, python_random_state, telling
from lockstep._samples import IGNORED
from lockstep._shapes import Examples
from lockstep._trainable import ExportError, Tensors, Trainable, leaving_no_trace, with_rows

ROWS = 3
CPU_TOLERANCE, GPU_TOLERANCE = 2e-5, 2e-3  # a GPU may compute in TensorFloat-32


class Terms(TorchFunctionMode):
    """Weighs the terms that worker/graph/loss_terms.cpp finds as it does: by the whole batch's counts."""

    def __init__(self, module: Trainable, whole: Tensors) -> None:
        super().__init__()
        self.module = module
        self.counts: list[torch.Tensor] = []
        self.whole = self.first_output(whole, 1)

    def first_output(self, batch: Tensors, share: float) -> torch.Tensor:
        """For a loss, what has to be multiplied by the batch's `share` of the whole."""
        self.share, self.terms = share, 0
        self.module.divide = self.weighed
        try:
            with leaving_no_trace(self.module), self:
                return self.module(*(tensor.clone() for tensor in batch))[0]
        finally:
            self.module.divide = torch.div

    def weighed(self, total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        if self.terms == len(self.counts):
            self.counts.append(torch.where(count > 0, count, 1))
        self.terms += 1
        return total / self.counts[self.terms - 1] / self.share

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in (F.cross_entropy, F.nll_loss, F.ctc_loss):
            return function(*args, **kwargs or {})
        call = inspect.signature(function).bind(*args, **kwargs or {})
        call.apply_defaults()
        given = call.arguments
        if function is F.ctc_loss:
            return function(**given) / (self.share if given["reduction"] == "sum" else 1)
        if given["reduction"] != "mean" or given["target"].is_floating_point():
            return function(**given)
        labels = given["target"][given["target"] != given["ignore_index"]].long()
        weights = torch.ones_like(labels) if given["weight"] is None else given["weight"][labels]
        return self.weighed(function(**given | {"reduction": "sum"}), weights.sum())


def check_loss(module: Trainable, examples: Tensors) -> bool:
    """Refuses a sum, whose size would follow the batch's. Returns whether the first output is a loss."""
    # Examples are often zeros, whose loss may be zero either way.
    examples = with_rows([t if t.any() or not t.is_floating_point() else t + 0.5 for t in examples], 2)
    terms = Terms(module, examples)
    once = terms.whole
    if once.dim() != 0:
        if module.lockstep_loss is not None:
            raise ExportError(f"the loss has the shape {list(once.shape)}; return its mean over the batch")
        return False
    twice = terms.first_output(tuple(torch.cat([t, t]) for t in examples), 2)
    if once != 0 and torch.isclose(twice, 2 * once, rtol=TOLERANCE, atol=0):
        raise ExportError("the loss is a sum over the batch; return the mean, as reduction='mean' does")
    return True


def draws_noise(module: Trainable, batch: Tensors) -> bool:
    def states() -> list[Any]:
        gpus = [torch.cuda.get_rng_state(t.device) for t in batch[:1] if t.is_cuda]
        return [python_random_state(), *(state.tolist() for state in (torch.get_rng_state(), *gpus))]

    with leaving_no_trace(module):
        before = states()
        module(*(tensor.clone() for tensor in batch))
        return states() != before


def adds_up(module: Trainable, whole: Tensors, rows: Sequence[Tensors]) -> bool:
    terms = Terms(module, whole)
    parts = [terms.first_output(row, 1 / len(rows)) for row in rows]
    expected = terms.whole.double()
    if expected.dim() > 0 and any(part.shape[1:] != expected.shape[1:] for part in parts):
        return True  # outputs for the padding, which only a loss could tell from the others
    joined = (torch.cat(parts) if expected.dim() > 0 else torch.stack(parts).mean()).double()
    tolerance = max(
        GPU_TOLERANCE if expected.is_cuda else CPU_TOLERANCE, 4 * torch.finfo(terms.whole.dtype).eps
    )
    return not (joined - expected).norm() > tolerance * expected.norm()  # a NaN shows nothing


def uneven_batches(module: Trainable, examples: Tensors) -> Iterator[Tensors]:
    """Examples seldom have masks or ignored labels, so the first row of some gets those."""

    def with_gaps(tensor: torch.Tensor, value: int) -> torch.Tensor:
        tensor = tensor.contiguous().clone()
        tensor[0].view(-1)[(tensor[0].numel() + 1) // 2 :] = value
        return tensor

    batch = telling(examples, ROWS)
    yield batch
    masks = [t.dim() > 1 and bool(((t == 0) | (t == 1)).all()) for t in with_rows(examples, ROWS)]
    if any(masks):
        yield tuple(with_gaps(t, 0) if mask else t for t, mask in zip(batch, masks, strict=True))
    # A GPU does not survive an index that is out of range.
    labels = [
        name in ("labels", "label", "target") and t.dtype == torch.int64 and t.dim() > 1 and t.is_cpu
        for name, t in zip(module.input_names, batch, strict=True)
    ]
    if any(labels):
        yield tuple(with_gaps(t, IGNORED) if label else t for t, label in zip(batch, labels, strict=True))


def couples_samples(module: Trainable, examples: Examples, has_loss: bool) -> bool:
    """Whether it matters which samples share a forward pass. The module must be in evaluation mode."""
    trials = [(examples.batch, examples.rows)] if examples.rows else []
    for batch in uneven_batches(module, examples.batch) if has_loss else ():
        trials.append((batch, [tuple(t[row : row + 1] for t in batch) for row in range(ROWS)]))
    for whole, rows in trials:
        with contextlib.suppress(Exception):  # a model may refuse these values, or a single row
            if not adds_up(module, whole, rows):
                return not draws_noise(module, whole)
    return False
