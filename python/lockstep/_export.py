"""lockstep.export: two graphs and one set of weights, in one torch.export archive."""

import contextlib
import json
import os
import tempfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from lockstep._checks import check_batch_range, check_gradients, check_graph, check_loss
from lockstep._trainable import (
    ExportError,
    Loss,
    Tensors,
    Trainable,
    idle_autocast,
    in_mode,
    leaving_no_trace,
    tensors_in,
    with_rows,
)

FORMAT = 1
TRACED_ROWS = 2  # torch.export takes a size of 1 for a constant


def export(
    model: nn.Module,
    example_args: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    example_target: torch.Tensor | None = None,
) -> None:
    """Writes `model` to `path`, for `trainer --model path`. Leaves the model as it was.

    `example_args` is one batch of the model's arguments: a tensor, a tuple, or a dictionary by name. Every
    tensor has the batch as its first dimension, of any size; the other dimensions become fixed.

    `loss(output, target)` must return a mean over the batch. Without `example_target`, a target is a class
    number for a cross-entropy or NLL loss, and otherwise like the model's first output.

    Raises ExportError, and leaves `path` alone, if the result differs from the model at batch size 1, 2 or 5.
    """
    model = unwrapped(model)
    if isinstance(example_args, Mapping):
        module = Trainable(model, (), example_args, loss)
    else:
        module = Trainable(
            model, [example_args] if isinstance(example_args, torch.Tensor) else example_args, {}, loss
        )

    write_archive(module, example_tensors(module, example_args, example_target), Path(path))


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    return getattr(model, "_orig_mod", model)  # of torch.compile


def write_archive(module: Trainable, examples: Tensors, path: Path, trains: bool = True) -> None:
    """Unless it `trains`, the evaluation graph stands for both."""
    if trains:
        with in_mode(module, training=False):
            check_loss(module, examples)
    programs = [trace(module, examples, training) for training in ((True, False) if trains else (False,))]
    save(programs[0], programs[-1], module.input_names, path)


def example_tensors(module: Trainable, example_args: Any, target: torch.Tensor | None) -> Tensors:
    examples = tuple(tensors_in(example_args))
    if target is not None and module.lockstep_loss is None:
        raise ExportError("example_target is for a loss; pass loss= too")
    given = [*examples, *tensors_in(target)]
    if not examples or any(t.dim() == 0 or len(t) == 0 or len(t) != len(given[0]) for t in given):
        shapes = [list(t.shape) for t in given]
        raise ExportError(
            f"every example tensor needs the batch as its first dimension; the shapes are {shapes}"
        )
    if module.lockstep_loss is None or target is not None:
        return tuple(given)

    with in_mode(module, training=False), leaving_no_trace(module):
        output = next(tensors_in(module.call_model(examples)))
    loss = module.lockstep_loss
    takes_classes = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss in (
        nn.functional.cross_entropy,
        nn.functional.nll_loss,
    )
    return (
        *examples,
        torch.zeros_like(output[:, 0], dtype=torch.long) if takes_classes else torch.zeros_like(output),
    )


def faithful_program(module: Trainable, examples: Tensors, mode: str) -> ExportedProgram:
    """One graph serves every precision, so it must hold the regions that only autocast opens."""

    def checked_export(context: contextlib.AbstractContextManager[None]) -> ExportedProgram:
        shapes = (tuple({0: Dim.DYNAMIC} for _ in examples),)
        with context, warnings.catch_warnings():
            # PyTorch's own RNNs do this, and users can't change that.
            warnings.filterwarnings("ignore", r"The tensor attributes \S+\._flat_weights\[")
            program = torch.export.export(
                module, with_rows(examples, TRACED_ROWS), dynamic_shapes=shapes, strict=False
            )
        check_graph(module, program, examples, mode)
        return program

    try:
        return checked_export(idle_autocast(module))
    except Exception as error:  # what goes wrong without autocast too is raised again below
        cause = str(error).partition("\n")[0].partition(". ")[0]
    program = checked_export(contextlib.nullcontext())
    warnings.warn(
        f"the model could not be exported as it runs under autocast ({cause}). It is exported as it runs "
        "without, and --mixed_precision_dtype will use that graph",
        stacklevel=5,
    )
    return program


def trace(module: Trainable, examples: Tensors, training: bool) -> ExportedProgram:
    with in_mode(module, training):
        program = faithful_program(module, examples, "training" if training else "evaluation")
        check_batch_range(program)
        if training:
            check_gradients(module, program, examples)
    # The examples would be pickled, and both they and the paths in stack traces may be private.
    program.example_inputs = None
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program


def save(training: ExportedProgram, evaluation: ExportedProgram, inputs: list[str], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".lockstep-") as folder:
        first, second = Path(folder, "model.pt2"), Path(folder, "evaluation.pt2")
        torch.export.save(training, first)
        for name, _ in list(evaluation.named_parameters()):  # the first has their values already
            evaluation.state_dict[name] = nn.Parameter(torch.empty(0))
        torch.export.save(evaluation, second)
        with zipfile.ZipFile(first, "a") as archive, zipfile.ZipFile(second) as other:
            root = archive.namelist()[0].partition("/")[0]
            for entry in other.namelist():
                name = entry.partition("/")[2]
                if name.startswith(("models/", "data/constants/")):
                    archive.writestr(f"{root}/lockstep/evaluation/{name}", other.read(entry))
            extras = {"format": FORMAT, "wrapper": "model.", "inputs": inputs}
            archive.writestr(f"{root}/lockstep/extras.json", json.dumps(extras))
        first.replace(path)
