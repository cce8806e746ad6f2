"""Implements lockstep.export, which writes two graphs and one set of weights into a torch.export archive."""

import contextlib
import json
import os
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from lockstep._branches import AssertingChecks, asserting_sizes, naming_branches
from lockstep._checks import check_batch_range, check_gradients, check_graph, differs_at_size_one, shortened
from lockstep._conventions import Loss, unwrapped
from lockstep._devices import preferring_the_cpu
from lockstep._dropped import refuse_changed_state, refuse_hooks, refuse_lost_tensors
from lockstep._errors import ExportError
from lockstep._lora import scalings
from lockstep._loss_checks import couples_samples, kind_of_loss
from lockstep._padding import ignores_right_padding
from lockstep._precision import (
    NARROW_TYPES,
    AsOnCuda,
    autocast_to,
    stored_type,
    type_name,
    weight_type,
    widen,
)
from lockstep._shapes import Examples, FixedSizeError, as_declared
from lockstep._stand_ins import OpaqueCtc, SpelledOutSoftLabels, restore_ctc, symbolic_lengths
from lockstep._trainable import Tensors, Trainable, in_mode, leaving_no_trace, with_rows
from lockstep._transformers import (
    NARROW_VALUES,
    as_reference,
    checkpoint_names,
    pretrained_parts,
    traceable_experts,
)
from lockstep._trees import tensors_in

FORMAT = 1
TRACED_ROWS = 2  # torch.export takes a size of 1 for a constant.
COUPLED = (
    "a sample's {} depends on the other samples of its micro-batch, or on their padding, so the rank count "
    "and batch_size change the training. Pad on the right, and mask it; a loss that is not a mean over "
    "samples can return (sum, count)"
)


def export(
    model: nn.Module,
    example_args: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    example_target: torch.Tensor | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
) -> None:
    """Writes `model` to `path`, for `trainer --model path`. Leaves the model as it was.

    `example_args` is one batch of the model's arguments: a tensor, a tuple, or a dictionary by name. Every
    tensor has the batch as its first dimension, of any size; the other dimensions become fixed, but for those
    that `dynamic_shapes` names as it does for torch.export.

    `loss(output, target)` returns a mean, or (sum, count). Without `example_target`, a target is a class
    number for a cross-entropy or NLL loss, and otherwise like the model's first output.

    Raises ExportError, and leaves `path` alone, if the result differs from the model at batch size 1, 2 or 5,
    or would drop a gradient hook, a change that forward makes to Python state, a use of a parameter, or an
    input.
    """
    model = unwrapped(model)
    if isinstance(example_args, Mapping):
        module = Trainable(model, (), example_args, loss)
    else:
        module = Trainable(
            model, [example_args] if isinstance(example_args, torch.Tensor) else example_args, {}, loss
        )

    def write() -> None:
        with as_reference(model):
            batch = example_tensors(module, example_args, example_target)
            refuse_hooks(module)
            refuse_changed_state(module, batch)
            examples = as_declared(batch, dynamic_shapes or {}, module.places_by_argument())
            examples.short = shortened(module, examples)
            write_archive(module, examples, Path(path))

    preferring_the_cpu(module, write)


def write_archive(
    module: Trainable,
    examples: Examples,
    path: Path,
    trains: bool = True,
    autocast: torch.dtype | None = None,
    report: Callable[[str], None] = lambda _: None,
    is_new: bool = True,
) -> None:
    """Exports, checks and saves the graphs. Without `trains`, the evaluation graph stands for both. The
    graphs suit the mixed-precision type `autocast` best, and `report` is told of each stage. Unless the graph
    `is_new`, a stored run has trained on it already, and must get it again whatever it drops."""
    found, programs = {}, []
    if trains:
        report("checking the model's loss")
        found = check_training(module, examples)
    for training in (True, False) if trains else (False,):
        report(f"exporting and checking the {'training' if training else 'evaluation'} graph")
        programs.append(trace(module, examples, training, autocast, is_new))
    extras = {
        "format": FORMAT,
        "wrapper": "model.",
        "inputs": module.input_names,
        "checkpoint_names": checkpoint_names(module.model),
        "lora": scalings(module.model),
        "ignores_right_padding": trains and ignores_right_padding(module, programs[0], examples),
        "stored_type": type_name(stored_type(module)),
    }
    save(programs[0], programs[-1], extras | found, path)


def check_training(module: Trainable, examples: Examples) -> dict[str, Any]:
    """Refuses or warns of what would not train as it is meant. Returns what the trainer has to know."""
    if any(getattr(part, "gradient_checkpointing", False) is True for part in module.modules()):
        warnings.warn(
            "gradient checkpointing has no effect on an export; the trainer's is recompute='auto'",
            stacklevel=4,
        )
    kind = kind_of_loss(module, examples.short or examples.batch)
    if coupled := couples_samples(module, examples, kind):
        warnings.warn(COUPLED.format("output" if kind == "none" else "loss"), stacklevel=4)
    return {"loss": kind, "may_couple_samples": coupled is not False or examples.padding_is_untried}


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
    if (weight := next(module.model.parameters(), None)) is not None:
        given = [t.to(weight.device) for t in given]
    if pretrained_parts(module):  # Transformers' models are exported in float32.
        given = [t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for t in given]
    examples = tuple(given[: len(examples)])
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


@contextlib.contextmanager
def tracing(module: Trainable, examples: Examples, least_size: int) -> Iterator[None]:
    with (
        asserting_sizes(least_size) if examples.varying or examples.free else contextlib.nullcontext(),
        AssertingChecks(),
        OpaqueCtc(),
        SpelledOutSoftLabels(),
        symbolic_lengths(module, module.lockstep_loss),
        traceable_experts(module),
        warnings.catch_warnings(),
    ):
        # PyTorch's own RNNs cause this warning, and users can't change that.
        warnings.filterwarnings("ignore", r"The tensor attributes \S+\._flat_weights\[")
        yield


def varying_program(module: Trainable, examples: Examples) -> ExportedProgram:
    def export_on(batch: Tensors) -> ExportedProgram:
        rows, shapes = with_rows(batch, TRACED_ROWS), examples.dynamic_shapes()
        program = torch.export.export(module, rows, dynamic_shapes=(shapes,), strict=False)
        examples.check_still_varying(program, module.input_names)
        return program

    try:
        return export_on(examples.batch)
    except FixedSizeError:
        # Torch fixes a size that fills what it slices, as in mask[:T, :T] at the block size.
        with contextlib.suppress(Exception):
            return export_on(examples.narrowed(examples.varying, lambda size: size - 1))
        raise


def faithful_program(
    module: Trainable, examples: Examples, mode: str, autocast: torch.dtype | None, least_size: int
) -> ExportedProgram:
    """Exports and checks one graph for every precision, with the regions that only autocast opens."""
    weight_dtype = weight_type(module)
    idle = weight_dtype if weight_dtype in NARROW_TYPES.values() else torch.float32

    def checked_export(dtype: torch.dtype | None) -> ExportedProgram:
        is_narrow = dtype not in (None, idle)
        with (
            autocast_to(dtype) if dtype else contextlib.nullcontext(),
            tracing(module, examples, least_size),
            AsOnCuda() if is_narrow else contextlib.nullcontext(),
        ):
            program = varying_program(module, examples)
        restore_ctc(program)
        if is_narrow:
            widen(program, dtype)
        check_graph(module, program, examples, mode)
        return program

    if autocast is not None and weight_dtype == torch.float32:
        # This fails for a model that names the 16-bit type itself, or computes something else in it.
        with contextlib.suppress(Exception):
            return checked_export(autocast)
    try:
        return checked_export(idle)
    except Exception as error:  # An error that also occurs without autocast is raised again below.
        cause = str(error).partition("\n")[0].partition(". ")[0]
    with naming_branches():
        program = checked_export(None)
    warnings.warn(
        f"the model could not be exported as it runs under autocast ({cause}). It is exported as it runs "
        "without, and --mixed_precision_dtype will use that graph",
        stacklevel=5,
    )
    return program


def trace(
    module: Trainable, examples: Examples, training: bool, autocast: torch.dtype | None, is_new: bool
) -> ExportedProgram:
    with in_mode(module, training):
        mode = "training" if training else "evaluation"
        program = faithful_program(module, examples, mode, autocast, least_size=2)
        # Transformers' models are full of branches on a length of 1 that change nothing.
        if differs_at_size_one(module, program, examples):
            program = faithful_program(module, examples, mode, autocast, least_size=1)
        check_batch_range(program)
        if training and is_new:
            refuse_lost_tensors(module, program)
        if training:
            check_gradients(module, program, examples)
    # The examples would be pickled, and both they and the paths in stack traces may be private.
    program.example_inputs = None
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program


def save(training: ExportedProgram, evaluation: ExportedProgram, extras: dict[str, Any], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".lockstep-") as folder:
        first, second = Path(folder, "model.pt2"), Path(folder, "evaluation.pt2")
        for name, frozen in list(training.named_parameters()):
            if not frozen.requires_grad and frozen in NARROW_VALUES:  # The trainer keeps their stored type.
                training.state_dict[name] = nn.Parameter(NARROW_VALUES[frozen], requires_grad=False)
        torch.export.save(training, first)
        for name, _ in list(evaluation.named_parameters()):  # The training program has the values.
            evaluation.state_dict[name] = nn.Parameter(torch.empty(0))
        torch.export.save(evaluation, second)
        with zipfile.ZipFile(first, "a") as archive, zipfile.ZipFile(second) as other:
            root = archive.namelist()[0].partition("/")[0]
            for entry in other.namelist():
                name = entry.partition("/")[2]
                if name.startswith(("models/", "data/constants/")):
                    archive.writestr(f"{root}/lockstep/evaluation/{name}", other.read(entry))
            archive.writestr(f"{root}/lockstep/extras.json", json.dumps(extras))
        first.replace(path)
