"""Compares an exported graph with the eager model."""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Callable, Sequence

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from lockstep._errors import ExportError
from lockstep._shapes import Examples
from lockstep._trainable import Tensors, Trainable, in_mode, leaving_no_trace, with_rows

BATCH_SIZES = (1, 2, 5)
RANDOM_TRIALS = 50
SHORT_LENGTHS = (32, 256)
TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-2  # A GPU's backward does not repeat exactly.
LEAST_BATCH_LIMIT = 2**16 - 1  # A limit this high comes from a kernel and not from the model.


def run_graph(program: ExportedProgram, inputs: Tensors) -> Tensors:
    """Runs the bare graph as the trainer does, without the guards that torch.export puts around it."""
    stored = {**program.state_dict, **program.constants}
    given = iter(inputs)
    specs = program.graph_signature.input_specs
    return program.graph_module(
        *(next(given) if s.kind == InputKind.USER_INPUT else stored[s.target] for s in specs)
    )


def shortened(module: Trainable, examples: Examples) -> Tensors | None:
    """Returns the batch with its varying axes cut short, or None if the model takes no such cut."""
    if examples.batch[0].is_cuda:  # A GPU does not survive an index that the cut leaves out of range.
        return None
    axes = examples.varying | examples.free
    longest = max((examples.batch[place].shape[dim] for place, dim in axes), default=0)
    for length in (length for length in SHORT_LENGTHS if length < longest):
        for from_end in (False, True):  # The end of a text may have its only labels.
            batch = examples.narrowed(axes, functools.partial(min, length), from_end)
            with contextlib.suppress(Exception), in_mode(module, training=False), leaving_no_trace(module):
                module(*batch)  # Any row may hold a position that the cut has left out of range.
                if (output := module(*with_rows(batch, 2))[0]).isfinite().all() and output.any():
                    return batch
    return None


def passes_when_short(check: Callable[[Tensors], None], examples: Examples) -> bool:
    """Returns whether `check` passes on the short batch. It may fail only because a cut axis is bounded."""
    if examples.short is not None:
        with contextlib.suppress(Exception):
            check(examples.short)
            return True
    return False


def varied_rows(examples: Tensors, rows: int) -> Tensors:
    """Returns rows of the examples that differ from each other, since zeros or copies hide most faults."""
    generator = torch.Generator().manual_seed(0)

    def varied(t: torch.Tensor) -> torch.Tensor:
        if t.dtype == torch.bool or t.is_complex() or not (t == t[:1]).all():
            return t
        shares = torch.rand(t.shape, generator=generator).to(t.device)
        if t.is_floating_point():  # The values stay in the range that the model is known to take, or 0 to 1.
            return (t * shares if t.any() else shares).to(t.dtype)
        # A GPU does not survive an index of 1 that is out of range.
        return t if t.any() or t.is_cuda else shares.round().to(t.dtype)

    return tuple(varied(t) for t in with_rows(examples, rows))


def python_random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


def check_graph(module: Trainable, program: ExportedProgram, examples: Examples, mode: str) -> None:
    def check(batch: Tensors) -> None:
        before = python_random_state()
        compare_outputs(module, program, batch, mode, BATCH_SIZES)
        if python_random_state() != before:  # A random draw may decide something only now and then.
            compare_outputs(module, program, batch, mode, (2,) * RANDOM_TRIALS)

    if passes_when_short(check, examples):
        compare_outputs(module, program, examples.batch, mode, (1,))
    else:
        check(examples.batch)
    compare_others(module, program, examples.others, mode)


def compare_others(
    module: Trainable, program: ExportedProgram, batches: Sequence[Tensors], mode: str
) -> None:
    for batch in batches:
        try:
            with leaving_no_trace(module):
                expected = module(*with_rows(batch, 2))
        except Exception:  # The model itself can't take these sizes.
            continue
        shapes = ", ".join(str(list(tensor.shape[1:])) for tensor in batch)
        compare(
            module, program, with_rows(batch, 2), expected, f"the {mode} graph", f"on samples of {shapes}"
        )


def differs_at_size_one(module: Trainable, program: ExportedProgram, examples: Examples) -> bool:
    """Returns whether the graph differs from the model where a varying axis has size 1. On a GPU it is
    assumed to differ, since the trial may leave a length or a position out of range."""
    if examples.batch[0].is_cuda:
        return bool(examples.of_size_one())
    try:
        compare_others(module, program, examples.of_size_one(), "")
    except ExportError:
        return True
    return False


def compare(
    module: Trainable, program: ExportedProgram, inputs: Tensors, expected: Tensors, graph: str, where: str
) -> None:
    try:
        with leaving_no_trace(module):
            actual = run_graph(program, inputs)
        torch.testing.assert_close(
            list(actual), list(expected), rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True
        )
    except (AssertionError, RuntimeError) as error:
        raise ExportError(
            f"{graph} differs from the model {where}. Python's own random numbers, state in attributes and "
            f"branches on sizes are fixed by an export.\n{error}"
        ) from error


def inputs_and_outputs(module: Trainable, examples: Tensors, rows: int) -> tuple[Tensors, Tensors]:
    """Runs the model on varied rows, or on the examples' rows if it refuses values such as an id of 1."""
    with contextlib.suppress(Exception), leaving_no_trace(module):
        return varied_rows(examples, rows), module(*varied_rows(examples, rows))
    with leaving_no_trace(module):
        return with_rows(examples, rows), module(*with_rows(examples, rows))


def compare_outputs(
    module: Trainable, program: ExportedProgram, examples: Tensors, mode: str, sizes: Sequence[int]
) -> None:
    for rows in sizes:
        try:
            inputs, expected = inputs_and_outputs(module, examples, rows)
        except ValueError:
            if rows == 1:  # BatchNorm may refuse one sample, as it then does in the trainer.
                continue
            raise
        compare(module, program, inputs, expected, f"the {mode} graph", f"at batch size {rows}")


def check_gradients(module: Trainable, program: ExportedProgram, examples: Examples) -> None:
    """Compares gradients, because an export drops hooks and the backward of a torch.autograd.Function."""
    check = functools.partial(compare_gradients, module, program)
    if not passes_when_short(check, examples):
        check(examples.batch)


def compare_gradients(module: Trainable, program: ExportedProgram, examples: Tensors) -> None:
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    inputs, _ = inputs_and_outputs(module, examples, 2)

    def gradients(forward: Callable[[Tensors], Tensors]) -> Tensors:
        with leaving_no_trace(module), torch.enable_grad():
            output = forward(with_rows(inputs, 2))[0]
            if not output.requires_grad:
                raise ExportError(
                    "the first output does not depend on any parameter that is trained; see their "
                    "requires_grad, or for a loaded peft adapter, is_trainable"
                )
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
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    batch_sizes = {node.meta["val"].shape[0].node.expr for node in inputs}
    for size, bounds in program.range_constraints.items():
        if size in batch_sizes and 2 <= bounds.upper < LEAST_BATCH_LIMIT:
            raise ExportError(
                f"the model takes another path for batches over {bounds.upper}; remove that branch"
            )
