"""Comparisons of an exported graph with the eager model."""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from lockstep._trainable import ExportError, Tensors, Trainable, leaving_no_trace, with_rows

BATCH_SIZES = (1, 2, 5)
TOLERANCE = 1e-4


def run_graph(program: ExportedProgram, inputs: Tensors) -> Tensors:
    """As the trainer does: the graph alone, without the guards that torch.export puts around it."""
    stored = {**program.state_dict, **program.constants}
    given = iter(inputs)
    specs = program.graph_signature.input_specs
    return program.graph_module(
        *(next(given) if s.kind == InputKind.USER_INPUT else stored[s.target] for s in specs)
    )


def check_graph(module: Trainable, program: ExportedProgram, examples: Tensors, mode: str) -> None:
    for rows in BATCH_SIZES:
        try:
            with leaving_no_trace(module):
                expected = module(*with_rows(examples, rows))
        except ValueError:
            if rows == 1:  # BatchNorm may refuse one sample, as it then does in the trainer
                continue
            raise
        try:
            with leaving_no_trace(module):
                actual = run_graph(program, with_rows(examples, rows))
            torch.testing.assert_close(
                list(actual), list(expected), rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True
            )
        except (AssertionError, RuntimeError) as error:
            raise ExportError(
                f"the {mode} graph differs from the model at batch size {rows}. Python's own random numbers, "
                f"state in attributes and branches on the batch size are fixed by an export.\n{error}"
            ) from error


def check_loss(module: Trainable, examples: Tensors) -> None:
    """The trainer weighs each slice of a batch by its size, which is right for a mean alone."""
    with leaving_no_trace(module):
        once, twice = (
            module(*(torch.cat([t] * copies) for t in with_rows(examples, 2)))[0] for copies in (1, 2)
        )
    if once.dim() != 0 and module.lockstep_loss is not None:
        raise ExportError(f"the loss has the shape {list(once.shape)}; return its mean over the batch")
    if once.dim() == 0 and once != 0 and torch.isclose(twice, 2 * once, rtol=TOLERANCE, atol=0):
        raise ExportError("the loss is a sum over the batch; return the mean, as reduction='mean' does")
