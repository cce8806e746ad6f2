"""Implements lockstep.fit and lockstep.predict, which start the ranks and bring back the result."""

import contextlib
import hashlib
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from lockstep._call import (
    NoGraphError,
    PathLike,
    checked_settings,
    is_on_this_host,
    launcher_options,
    run_on_some_engine,
)
from lockstep._conventions import Loss, unwrapped
from lockstep._devices import on_the_cpu, preferring_the_cpu
from lockstep._eager_call import EagerCall, give_shapes_to_lazy_modules, name_of
from lockstep._errors import BAD_INPUT, DataError, TrainingError, UnusableDataError
from lockstep._fingerprints import digest_of
from lockstep._folders import first_free, has_run, owning, scratch_in
from lockstep._hand_back import hand_back, keeping_modes, stored_states
from lockstep._identity import CHANGING_FILE, IDENTITY_FILE, Identity, weights_digest
from lockstep._launch import (
    flags_of,
    launched_as,
    program,
    refuse_other_launchers,
    refuse_unused_gpus,
    run_job,
)
from lockstep._loading.loaders import source_of
from lockstep._loading.source import Source
from lockstep._metrics import Metrics
from lockstep._recipe import Recipe
from lockstep._run import PREDICTIONS_FILE, Line, Run
from lockstep._samples import Collate, Samples, is_path, is_stream
from lockstep._state_codec import Decoder

if TYPE_CHECKING:
    from lockstep._graph_call import GraphCall

    Call = GraphCall | EagerCall

UNFINISHED_FILE = "fit/interrupted"  # This file exists from a call's start until it has returned the weights.


class Launch(NamedTuple):
    command: list[str]
    token: str  # the token of the run folder's owner
    new_files: set[Path]  # These files were made for a resume, and are deleted if the trainer refuses it.


def may_be_the_graphs(error: Exception) -> bool:
    """Returns false for a wrong call, and for an exception in the user's data, which Python would meet
    too."""
    cause = error.__cause__ if isinstance(error.__cause__, DataError) else error
    return type(cause) not in (TrainingError, UnusableDataError)


@contextlib.contextmanager
def unless_chosen(call: "Call", is_cause: Callable[[Exception], bool] = may_be_the_graphs) -> Iterator[None]:
    """Turns the failure of a graph that nobody has asked for into a reason to run Python."""
    try:
        yield
    except Exception as error:
        if getattr(call, "is_chosen", True) or not is_cause(error):
            raise
        raise NoGraphError from error


def refuses_the_archive(error: Exception) -> bool:
    return (
        isinstance(error, TrainingError)
        and error.exit_code == BAD_INPUT
        and ".pt2" in str(error).partition("\n")[0]
    )


def refuse_another_run(
    folder: Path, model: nn.Module, identity: Identity, allowed: set[str], from_a_file: bool
) -> None:
    """Raises if `folder` holds another run, whose weights, frozen or not, would replace the model's."""
    record = folder / "fit/frozen.txt"
    base = frozen_digest(model)
    if not has_run(folder):
        identity.store_in(folder)
        record.write_text(base)
    elif not from_a_file and record.exists() and base not in record.read_text().split():
        raise TrainingError(f"{folder} has other frozen weights than this model; give another model_dir")
    else:
        identity.resume(folder, model, allowed | ({"weights"} if from_a_file else set()))


def frozen_digest(model: nn.Module) -> str:
    return digest_of(p for p in model.parameters() if not p.requires_grad)


def unnamed_folders(runs: Path, call: "Call", identity: Identity) -> Iterator[Path]:
    """Yields the run folders in which this very call was interrupted, and new ones."""
    model, train = call.recipe.model, call.recipe.source.train
    facts = (
        call.mark(),
        digest_of(model.state_dict().values()),
        len(train) if isinstance(train, Sized) and not is_stream(train) else 0,
    )
    mark = hashlib.sha256(repr((facts, flags_of(call.settings))).encode()).hexdigest()[:6]
    for folder in (runs / f"{name_of(model).lower()}-{mark}-{number}" for number in itertools.count(1)):
        if not folder.exists() or (
            (folder / UNFINISHED_FILE).exists()
            and not identity.data_change_since(Identity.stored_in(folder) or identity)
        ):
            yield folder


def with_mode(settings: dict[str, Any], source: Source, has_evaluation: bool) -> dict[str, Any]:
    if has_evaluation or settings.get("validation_fraction"):
        return settings
    if source.metrics is not None:
        raise TrainingError("metrics need eval_data, or a validation_fraction")
    return {"mode": "train"} | settings


def refuse_beside_a_launcher(
    source: Source, nproc: int | None, hostfile: PathLike | None, ranks: int
) -> None:
    if hostfile is not None or nproc not in (None, ranks):
        raise TrainingError(
            f"a launcher has started {ranks} ranks, which this call joins; leave out nproc and hostfile"
        )
    if is_path(source.train) or is_path(source.eval):
        raise TrainingError(
            "under a launcher, the data must be a Dataset; for a path, run the script with plain python"
        )


def fit(
    model: nn.Module,
    train_data: Samples | Iterable[Any] | PathLike,
    eval_data: Samples | Iterable[Any] | PathLike | None = None,
    *,
    loss: Loss | None = None,
    metrics: Metrics | None = None,
    preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
    collate_fn: Collate | None = None,
    sampler: Iterable[Any] | None = None,
    callbacks: Sequence[Callable[..., object]] = (),
    optimizer: str | Callable[..., torch.optim.Optimizer] | None = None,
    lr_scheduler: Callable[..., Any] | None = None,
    on_event: Callable[[Line], object] | None = None,
    nproc: int | None = None,
    hostfile: PathLike | None = None,
    **settings: Any,
) -> Run:
    """Trains `model` on `nproc` ranks, and loads the trained weights back into it.

    The data is a Dataset, a stream, a DataLoader, or a path for the trainer's own readers. An item, or what
    `collate_fn` makes of a micro-batch's items, is `(*inputs, target)`, or a mapping by forward's argument
    names with `labels`. Under trainrun, mpirun or srun, every rank makes this call, and it joins their job.

    `loss(output, target)` gives a mean or (sum, count). Without it, the model's own loss is used, or else
    cross-entropy.
    `metrics(outputs, targets)` gets the whole evaluation set, and gives a dict of numbers.
    `preprocess_logits_for_metrics(outputs, targets)` first turns each micro-batch's outputs into smaller
    ones.
    `sampler` is a torch Sampler, or a weight for each sample.
    `callbacks` are each called as `f(step, model)` on every rank after each update, with the live model.
    `optimizer` is a name, or a function from the parameters to a torch.optim optimizer.
    `lr_scheduler` is a function from that optimizer to a scheduler, which steps after each update.
    `on_event(line)` is called here with each new line of metrics.jsonl.
    `settings` are the trainer's, as in `lr=1e-3, epochs=3`. The same call with the same `model_dir` resumes.
    With early stopping, `model` gets the best weights. One whose trained weights had 16 bits becomes float32.

    Raises TrainingError, or on Ctrl-C saves, stops and raises KeyboardInterrupt. `model` is then as it was.
    """
    if train_data is None:
        raise TrainingError("there is no training data")
    refuse_other_launchers()
    source, settings = source_of(train_data, eval_data, collate_fn, sampler, settings)
    source.metrics, is_named = metrics, optimizer is None or isinstance(optimizer, str)
    recipe = Recipe(
        unwrapped(model),
        source,
        loss,
        list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] * (callbacks is not None),
        None if isinstance(optimizer, str) else optimizer,
        lr_scheduler,
        preprocess_logits_for_metrics,
    )
    recipe.check()
    settings = checked_settings(
        recipe, {"save_frozen": False} | settings | {"optimizer": optimizer if is_named else None}
    )
    allowed = settings.pop("allow_change", [])
    allowed = set(allowed.split(",") if isinstance(allowed, str) else allowed)
    settings["allow_change"] = sorted(allowed - {"weights"}) or None  # Only fit compares the weights.

    if (launch := launched_as()) is not None:
        from lockstep._rank.joined import fit_in_this_job

        refuse_beside_a_launcher(source, nproc, hostfile, launch[1])
        give_shapes_to_lazy_modules(recipe)
        return fit_in_this_job(
            recipe,
            with_mode(settings, source, eval_data is not None) | {"model": name_of(recipe.model)},
            on_event,
            "weights" in allowed,
        )

    refuse_unused_gpus(settings)
    options, named = launcher_options(nproc, hostfile, settings), settings.pop("model_dir", None)
    folder = Path(named).absolute() if named else None
    if not is_path(train_data):
        settings = with_mode(settings, source, eval_data is not None)
    return run_on_some_engine(
        recipe,
        settings,
        folder,
        is_on_this_host(hostfile),
        lambda call: fit_with(call, folder, options, allowed, on_event),
    )


def fit_with(
    call: "Call",
    named: Path | None,
    options: list[str],
    allowed: set[str],
    on_event: Callable[[Line], object] | None,
) -> Run:
    recipe, place = call.recipe, named or Path("runs").absolute()
    model, modules = recipe.model, nn.ModuleList(recipe.parts().values())

    def prepare() -> tuple[Path, Launch, Identity]:
        held.close()  # This releases the folder that a first attempt has taken.
        token = held.enter_context(owning(place)) if named else ""
        with scratch_in(place) as scratch, contextlib.ExitStack() as preparing:
            with unless_chosen(call):
                preparing.enter_context(call.preparing(scratch))
            call.settings = with_mode(call.settings, recipe.source, call.has_evaluation)
            identity, folder = Identity([weights_digest(model)], *call.data_digests), place
            if not named:
                folder, token = first_free(unnamed_folders(place, call, identity), held)
            before = {*folder.glob("fit/*.pt2"), *folder.glob(CHANGING_FILE)}
            held.enter_context(forgetting_unless_run(folder))
            refuse_another_run(folder, model, identity, allowed, "init_checkpoint" in call.settings)
            with unless_chosen(call):
                command = [program("trainrun"), *options, *call.command(folder)]
            new_files = {*folder.glob("fit/*.pt2"), *folder.glob(CHANGING_FILE)} - before
            return folder, Launch(command, token, new_files if has_run(folder) else set()), identity

    with contextlib.ExitStack() as held:
        folder, launch, identity = preferring_the_cpu(modules, prepare)
        with on_the_cpu(modules), keeping_modes(recipe):
            call.release_memory()
            with (
                unless_chosen(call, lambda error: refuses_the_archive(error) and not has_run(folder)),
                call.serving(),
            ):
                train(folder, launch, on_event)
            run = Run(folder, launch.command, call.engine)
            hand_back(
                recipe, run, stored_states(run) if call.engine == "eager" else {}, run.tensors(run.export)
            )
        identity.weights = list(dict.fromkeys([*identity.weights, weights_digest(model)]))
        identity.store_in(folder)
        if call.engine == "eager":  # Python may have changed frozen weights, such as a momentum teacher's.
            with (folder / "fit/frozen.txt").open("a") as record:
                record.write(f" {frozen_digest(model)}")
        (folder / CHANGING_FILE).unlink(missing_ok=True)
        (folder / UNFINISHED_FILE).unlink()
    return run


@contextlib.contextmanager
def forgetting_unless_run(folder: Path) -> Iterator[None]:
    """Removes the records of a call that is refused before its run has started, so that it leaves no
    folder."""
    try:
        yield
    except Exception:
        if not has_run(folder) and not (folder / "starts").exists():
            for pattern in ("fit/*.pt2", "fit/frozen.txt", IDENTITY_FILE, UNFINISHED_FILE):
                for path in folder.glob(pattern):
                    path.unlink()
        raise


def train(folder: Path, launch: Launch, on_event: Callable[[Line], object] | None) -> None:
    unfinished, starts = folder / UNFINISHED_FILE, set(folder.glob("starts/*"))
    added = launch.new_files | (set() if unfinished.exists() or not has_run(folder) else {unfinished})
    unfinished.touch()
    try:
        run_job(launch.command, launch.token, on_event)
    except KeyboardInterrupt:
        print(f"to go on, call it again with model_dir={str(folder)!r}", file=sys.stderr)
        raise
    except TrainingError as error:
        if error.exit_code == BAD_INPUT and set(folder.glob("starts/*")) == starts:
            for path in added:
                path.unlink()
        raise


def predict(
    model: nn.Module,
    data: Samples | Iterable[Any] | PathLike,
    *,
    collate_fn: Collate | None = None,
    nproc: int | None = None,
    hostfile: PathLike | None = None,
    **settings: Any,
) -> torch.Tensor | list[Any]:
    """Returns the model's first output for every sample, in order and in evaluation mode.

    The result is one tensor, or a list where the outputs' sizes vary or each is a mapping, as a detector's
    is. The data needs no labels.

    With a `model_dir`, the files stay in its subfolder predict/, and images are read as that run read them.
    """
    refuse_other_launchers()
    source, settings = source_of(None, data, collate_fn, None, settings)
    recipe = Recipe(unwrapped(model), source)
    settings = checked_settings(recipe, settings | {"mode": "predict"})
    if (launch := launched_as()) is not None:
        from lockstep._rank.joined import predict_in_this_job

        refuse_beside_a_launcher(recipe.source, nproc, hostfile, launch[1])
        give_shapes_to_lazy_modules(recipe)
        return predict_in_this_job(recipe, settings | {"model": name_of(recipe.model)})

    refuse_unused_gpus(settings)
    options, named = launcher_options(nproc, hostfile, settings), settings.pop("model_dir", None)
    is_local = is_on_this_host(hostfile)  # Other hosts can't see this host's temporary folder.
    place = Path(named or (tempfile.gettempdir() if is_local else "runs")).absolute()
    if named and is_path(data):
        from lockstep._data import image_settings_of

        settings = image_settings_of(Path(named)) | settings
    return run_on_some_engine(
        recipe, settings, None, is_local, lambda call: predict_with(call, place, bool(named), options)
    )


def predict_with(call: "Call", place: Path, is_named: bool, options: list[str]) -> Any:
    from safetensors import safe_open

    with scratch_in(place) as scratch, contextlib.ExitStack() as held:
        folder = place / "predict" if is_named else scratch / "run"
        token = held.enter_context(owning(folder))

        def prepare() -> list[str]:
            with unless_chosen(call), call.preparing(scratch):
                return [program("trainrun"), *options, *call.command(folder)]

        command = preferring_the_cpu(call.recipe.model, prepare)
        with on_the_cpu(call.recipe.model), unless_chosen(call, refuses_the_archive):
            call.release_memory()
            with call.serving():
                run_job(command, token)
        with safe_open(folder / PREDICTIONS_FILE, "pt") as file:
            stored, metadata = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
    if call.engine == "eager":
        return Decoder(stored, torch.device("cpu")).decode(json.loads(metadata["outputs"]))
    if "shapes" not in stored:
        return stored["predictions"]
    pieces = stored["predictions"].split(stored["shapes"].prod(1).tolist())
    return [piece.view(shape) for piece, shape in zip(pieces, stored["shapes"].tolist(), strict=True)]
