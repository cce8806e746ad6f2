"""Comparisons of an exported graph with the eager model."""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Sequence

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from lockstep._trainable import ExportError, Tensors, Trainable, leaving_no_trace, with_rows

BATCH_SIZES = (1, 2, 5)
RANDOM_TRIALS = 50
TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-2  # a GPU's backward does not repeat exactly
LEAST_BATCH_LIMIT = 2**16 - 1  # from here on, a limit is a kernel's and not the model's


def run_graph(program: ExportedProgram, inputs: Tensors) -> Tensors:
    """As the trainer does: the graph alone, without the guards that torch.export puts around it."""
    stored = {**program.state_dict, **program.constants}
    given = iter(inputs)
    specs = program.graph_signature.input_specs
    return program.graph_module(
        *(next(given) if s.kind == InputKind.USER_INPUT else stored[s.target] for s in specs)
    )


def telling(examples: Tensors, rows: int) -> Tensors:
    """Rows of the examples that differ from each other. Zeros, or copies of one row, hide most faults."""
    generator = torch.Generator().manual_seed(0)

    def varied(t: torch.Tensor) -> torch.Tensor:
        if t.dtype == torch.bool or t.is_complex() or not (t == t[:1]).all():
            return t
        shares = torch.rand(t.shape, generator=generator).to(t.device)
        if t.is_floating_point():  # within the range that the model is known to take, or else 0 to 1
            return (t * shares if t.any() else shares).to(t.dtype)
        return t if t.any() else shares.round().to(t.dtype)

    return tuple(varied(t) for t in with_rows(examples, rows))


def python_random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


def check_graph(module: Trainable, program: ExportedProgram, examples: Tensors, mode: str) -> None:
    before = python_random_state()
    compare_outputs(module, program, examples, mode, BATCH_SIZES)
    if python_random_state() != before:  # a draw may decide something only now and then
        compare_outputs(module, program, examples, mode, (2,) * RANDOM_TRIALS)


def inputs_and_outputs(module: Trainable, examples: Tensors, rows: int) -> tuple[Tensors, Tensors]:
    """A model may refuse other values than its examples', such as an id of 1."""
    with contextlib.suppress(Exception), leaving_no_trace(module):
        return telling(examples, rows), module(*telling(examples, rows))
    with leaving_no_trace(module):
        return with_rows(examples, rows), module(*with_rows(examples, rows))


def compare_outputs(
    module: Trainable, program: ExportedProgram, examples: Tensors, mode: str, sizes: Sequence[int]
) -> None:
    for rows in sizes:
        try:
            inputs, expected = inputs_and_outputs(module, examples, rows)
        except ValueError:
            if rows == 1:  # BatchNorm may refuse one sample, as it then does in the trainer
                continue
            raise
        try:
            with leaving_no_trace(module):
                actual = run_graph(program, inputs)
            torch.testing.assert_close(
                list(actual), list(expected), rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True
            )
        except (AssertionError, RuntimeError) as error:
            raise ExportError(
                f"the {mode} graph differs from the model at batch size {rows}. Python's own random numbers, "
                f"state in attributes and branches on the batch size are fixed by an export.\n{error}"
            ) from error


def check_gradients(module: Trainable, program: ExportedProgram, examples: Tensors) -> None:
    """An export keeps only the forward of a torch.autograd.Function, and no hook."""
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    inputs, _ = inputs_and_outputs(module, examples, 2)

    def gradients(forward: Callable[[Tensors], Tensors]) -> Tensors:
        with leaving_no_trace(module), torch.enable_grad():
            output = forward(with_rows(inputs, 2))[0]
            if not output.requires_grad:
                raise ExportError("the first output does not depend on any parameter that is trained")
            weights = torch.randn_like(output)
            return torch.autograd.grad(output, list(trained.values()), weights, materialize_grads=True)

    expected = gradients(lambda inputs: module(*inputs))
    actual = gradients(lambda inputs: run_graph(program, inputs))
    noise = TOLERANCE * max(gradient.norm() for gradient in expected)
    for name, ours, theirs in zip(trained, actual, expected, strict=True):
        if (ours - theirs).norm() > GRADIENT_TOLERANCE * theirs.norm() + noise:
            raise ExportError(
                f"the graph gives '{name}' another gradient than the model does. A custom backward is not "
                "exported; write it with detach(), as in x + (x.round() - x).detach()"
            )


def check_batch_range(program: ExportedProgram) -> None:
    for bounds in program.range_constraints.values():
        if 2 <= bounds.upper < LEAST_BATCH_LIMIT:
            raise ExportError(
                f"the model takes another path for batches over {bounds.upper}; remove that branch"
            )


def check_loss(module: Trainable, examples: Tensors) -> None:
    """The trainer weighs each slice of a batch by its size, which is right for a mean alone."""
    # Examples are often zeros, whose loss may be zero either way.
    examples = tuple(t if t.any() or not t.is_floating_point() else t + 0.5 for t in examples)
    with leaving_no_trace(module):
        once, twice = (
            module(*(torch.cat([t] * copies) for t in with_rows(examples, 2)))[0] for copies in (1, 2)
        )
    if once.dim() != 0 and module.lockstep_loss is not None:
        raise ExportError(f"the loss has the shape {list(once.shape)}; return its mean over the batch")
    if once.dim() == 0 and once != 0 and torch.isclose(twice, 2 * once, rtol=TOLERANCE, atol=0):
        raise ExportError("the loss is a sum over the batch; return the mean, as reduction='mean' does")
