"""Implements lockstep.fit and lockstep.predict, which export, run the trainer and bring back the result."""

import contextlib
import hashlib
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep._data import Data, image_settings_of, is_path, path_settings, python_data, stored_data
from lockstep._devices import on_the_cpu, preferring_the_cpu, release_memory
from lockstep._export import unwrapped
from lockstep._export_cache import archive_in, digest_of, graph_key
from lockstep._export_spec import ExportSpec, export_spec_of, prediction_spec
from lockstep._folders import DATA_FILE, SOURCE_FILE, first_free, has_run, owning, scratch_in
from lockstep._groups import with_patterns
from lockstep._identity import CHANGING_FILE, Identity, weights_digest
from lockstep._job import (
    BAD_INPUT,
    TrainingError,
    ask_trainer,
    flags_of,
    program,
    refuse_other_launchers,
    refuse_unused_gpus,
    run_job,
)
from lockstep._lora import set_alpha, with_unit_alpha
from lockstep._metrics import Metrics
from lockstep._precision import expected_autocast
from lockstep._run import Line, Run
from lockstep._samples import Collate, DataError, Samples
from lockstep._trainable import Loss, keeping_state
from lockstep._transformers import as_reference
from lockstep._worker import Source

PathLike = str | os.PathLike[str]
LAUNCHER_SETTINGS = ("max_restarts", "min_np", "backoff", "grace")
UNFINISHED_FILE = "fit/interrupted"  # This file exists from a call's start until it has returned the weights.
ARGUMENTS = ("model", "datadir", "dataroot", "data_source", "python")


class Launch(NamedTuple):
    command: list[str]
    token: str  # the token of the run folder's owner
    new_files: set[Path]  # These files were made for a resume, and are deleted if the trainer refuses it.


class Call:
    """A Call holds what fit and predict share. Its files go into the subfolder fit/ of the run folder."""

    def __init__(
        self,
        model: nn.Module,
        source: Source,
        nproc: int | None,
        hostfile: PathLike | None,
        settings: dict[str, Any],
    ) -> None:
        self.model, self.source, settings = unwrapped(model), source, dict(settings)
        refuse_other_launchers()
        refuse_unused_gpus(settings)
        if taken := [name for name in ARGUMENTS if name in settings]:
            raise TrainingError(f"{taken[0]} is no setting here, since the model and the data are arguments")
        self.launch = [] if nproc is None else ["-np", str(nproc)]
        self.launch += ["--oversubscribe"] if hostfile is None else ["--hostfile", os.path.abspath(hostfile)]
        self.launch += ["--allow-run-as-root"] * (os.geteuid() == 0)  # Containers and notebooks run as root.
        for name in LAUNCHER_SETTINGS:
            if (value := settings.pop(name, None)) is not None:
                self.launch += ["--" + name.replace("_", "-"), str(value)]

        allowed = settings.pop("allow_change", None) or []
        self.allowed_changes = set(allowed.split(",") if isinstance(allowed, str) else allowed)
        # Only fit compares the weights.
        settings["allow_change"] = sorted(self.allowed_changes - {"weights"}) or None

        self.predicts = source.train is None
        splits = (source.eval, None) if self.predicts else (source.train, source.eval)
        self.from_files = is_path(splits[0])
        if self.from_files and (source.collate_fn or source.metrics):
            raise TrainingError("collate_fn and metrics need a Dataset, and not a path")
        in_float64 = any(p.dtype == torch.float64 for p in self.model.parameters())
        defaults = {"experiment": "plain", "model": "model.pt2", "dtype": "float64" if in_float64 else None}
        if self.from_files:
            defaults |= path_settings(self.model, *splits)
        else:
            defaults |= {"data_source": f"{SOURCE_FILE}:load", "python": sys.executable}
        if settings.get("compile"):
            defaults |= {"python": sys.executable}
        self.settings = defaults | {name: value for name, value in settings.items() if value is not None}
        if not isinstance(self.settings.get("optimizer", ""), str):
            raise TrainingError(
                "optimizer takes a name, such as 'adamw', with lr and the rest as settings of their own"
            )
        if "param_groups" in self.settings:
            self.settings["param_groups"] = with_patterns(self.settings["param_groups"], self.model)

    def take_data(self, scratch: Path) -> Data:
        if self.from_files:
            return stored_data(self.settings, scratch, self.predicts)
        ask_trainer("--print_config", *flags_of(self.settings))  # This refuses a wrong setting at once.
        sizes = (self.settings.get("batch_size"), self.settings.get("global_batch_size"))
        return python_data(self.source, self.model, scratch, one_by_one=1 in sizes)

    def command(self, spec: ExportSpec, digests: tuple[str, str], scratch: Path, folder: Path) -> list[str]:
        fit_folder = folder / "fit"
        resumes = has_run(folder)
        autocast = expected_autocast(self.model, self.settings)
        archive = archive_in(fit_folder, spec, *digests, autocast, resumes=resumes, trains=not self.predicts)
        settings = {"task": spec.task} | self.settings | {"model": archive, "model_dir": folder}
        launch = list(self.launch)
        if not self.from_files:
            for name in (DATA_FILE, SOURCE_FILE):
                (scratch / name).replace(fit_folder / name)
            settings["data_source"] = f"{fit_folder / SOURCE_FILE}:load"
            home = Path(__file__).parents[1]
            search_path = [str(home)] * (home.name != "site-packages") + os.environ.get(
                "PYTHONPATH", ""
            ).split(os.pathsep)
            launch += ["-x", "PYTHONPATH=" + os.pathsep.join(dict.fromkeys(filter(None, search_path)))]
        return [program("trainrun"), *launch, program("trainer"), *flags_of(settings)]

    def refuse_another_run(self, folder: Path, identity: Identity) -> None:
        """Raises if `folder` holds another run, whose weights, frozen or not, would replace the model's."""
        from_a_file = "init_checkpoint" in self.settings
        record = folder / "fit/frozen.txt"
        base = digest_of(p for p in self.model.parameters() if not p.requires_grad)
        if not has_run(folder):
            identity.store_in(folder)
            record.write_text(base)
        elif not from_a_file and record.exists() and record.read_text() != base:
            raise TrainingError(f"{folder} has other frozen weights than this model; give another model_dir")
        else:
            identity.resume(
                folder, self.model, self.allowed_changes | ({"weights"} if from_a_file else set())
            )

    def digests(self, spec: ExportSpec) -> tuple[str, str]:
        """Returns the digests of the graph and of the weights."""
        return graph_key(spec), digest_of(self.model.state_dict().values())


@contextlib.contextmanager
def as_training_errors() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise TrainingError(str(error)) from None


def load_back(model: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    """Loads the weights. A model that trains 16-bit weights becomes all float32 first, since rounding would
    lose much of an update, and a model of two types would not run."""
    if any(p.requires_grad and p.element_size() == 2 for p in model.parameters()):
        model.float()
    model.load_state_dict(weights)


def unnamed_folders(
    runs: Path, call: Call, spec: ExportSpec, digests: tuple[str, str], identity: Identity
) -> Iterator[Path]:
    """Yields the run folders in which this very call was interrupted, and new ones."""
    train = call.source.train
    data = (digest_of(spec.examples.batch), len(train) if isinstance(train, Sized) else 0)
    mark = hashlib.sha256(repr((digests, data, flags_of(call.settings))).encode()).hexdigest()[:6]
    name = re.sub(r"\W", "", type(call.model).__name__).lower()
    for folder in (runs / f"{name}-{mark}-{number}" for number in itertools.count(1)):
        if not folder.exists() or (
            (folder / UNFINISHED_FILE).exists()
            and not identity.data_change_since(Identity.stored_in(folder) or identity)
        ):
            yield folder


def fit(
    model: nn.Module,
    train_data: Samples | PathLike,
    eval_data: Samples | PathLike | None = None,
    *,
    loss: Loss | None = None,
    metrics: Metrics | None = None,
    collate_fn: Collate | None = None,
    on_event: Callable[[Line], object] | None = None,
    nproc: int | None = None,
    hostfile: PathLike | None = None,
    **settings: Any,
) -> Run:
    """Trains `model` on `nproc` ranks, and loads the trained weights back into it.

    The data is any map-style Dataset, or a path for the trainer's own readers. An item, or what
    `collate_fn` makes of a micro-batch's items, is `(*inputs, target)`, or a mapping by forward's argument
    names with `labels`.

    `loss(output, target)` gives a mean or (sum, count). Without it, the model's own loss is used, or else
    cross-entropy.
    `metrics(outputs, targets)` gets the whole evaluation set, and gives a dict of numbers.
    `on_event(line)` is called here with each new line of metrics.jsonl.
    `settings` are the trainer's, as in `lr=1e-3, epochs=3`. The same call with the same `model_dir` resumes.
    With early stopping, `model` gets the best weights. One whose trained weights had 16 bits becomes float32.

    Raises TrainingError, or on Ctrl-C saves, stops and raises KeyboardInterrupt. `model` is then as it was.
    """
    if train_data is None:
        raise TrainingError("there is no training data")
    named = settings.pop("model_dir", None)
    place = Path(named or "runs").absolute()
    splits: tuple[Any, Any] = (train_data, eval_data)
    model = unwrapped(model)
    with_its_loss = nn.ModuleList([model, *([loss] if isinstance(loss, nn.Module) else [])])

    def prepare() -> tuple[Path, Launch, Identity]:
        held.close()  # This releases the folder that a first attempt has taken.
        token = held.enter_context(owning(place)) if named else ""
        with (
            as_training_errors(),
            scratch_in(place) as scratch,
            keeping_state(model),
            as_reference(model),
            contextlib.ExitStack() as while_exporting,
        ):
            call = Call(model, Source(*splits, collate_fn, metrics), nproc, hostfile, settings)
            call.settings.setdefault("save_frozen", False)
            if "lora_alpha" in call.settings:
                while_exporting.enter_context(with_unit_alpha(model))
            data = call.take_data(scratch)
            if not data.has_evaluation and not settings.get("validation_fraction"):
                if metrics is not None:
                    raise TrainingError("metrics need eval_data, or a validation_fraction")
                call.settings.setdefault("mode", "train")
            with keeping_state(model):
                spec = export_spec_of(model, data.first_batch, loss, settings.get("task"), call.from_files)
            identity = Identity([weights_digest(model)], data.digest, data.collator_digest)
            data.add_shapes_to(spec)
            digests, folder = call.digests(spec), place
            if not named:
                folder, token = first_free(unnamed_folders(place, call, spec, digests, identity), held)
            before = {*folder.glob("fit/*.pt2"), *folder.glob(CHANGING_FILE)}
            call.refuse_another_run(folder, identity)
            command = call.command(spec, digests, scratch, folder)
            new_files = {*folder.glob("fit/*.pt2"), *folder.glob(CHANGING_FILE)} - before
            return folder, Launch(command, token, new_files if has_run(folder) else set()), identity

    with contextlib.ExitStack() as held:
        folder, launch, identity = preferring_the_cpu(with_its_loss, prepare)
        with on_the_cpu(model):
            release_memory()
            run = train(folder, launch, on_event)
            load_back(model, run.weights(run.export))
        identity.weights = list(dict.fromkeys([*identity.weights, weights_digest(model)]))
        identity.store_in(folder)
        (folder / CHANGING_FILE).unlink(missing_ok=True)
        (folder / UNFINISHED_FILE).unlink()
    if (alpha := run.lora_alpha) is not None:
        set_alpha(model, alpha)
    return run


def train(folder: Path, launch: Launch, on_event: Callable[[Line], object] | None) -> Run:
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
    return Run(folder, launch.command)


def predict(
    model: nn.Module,
    data: Samples | PathLike,
    *,
    collate_fn: Collate | None = None,
    nproc: int | None = None,
    hostfile: PathLike | None = None,
    **settings: Any,
) -> torch.Tensor | list[torch.Tensor]:
    """Returns the model's first output for every sample, in order and in evaluation mode.

    The result is one tensor, or a list where the outputs' sizes vary. The data needs no labels.

    With a `model_dir`, the files stay in its subfolder predict/, and images are read as that run read them.
    """
    from safetensors.torch import load

    named = settings.pop("model_dir", None)
    given: Any = data
    # Other hosts can't see this host's temporary folder.
    across_hosts = hostfile is not None or "SLURM_JOB_ID" in os.environ
    place = named or ("runs" if across_hosts else tempfile.gettempdir())
    if named and is_path(data):
        settings = image_settings_of(Path(named)) | settings
    with as_training_errors(), scratch_in(Path(place).absolute()) as scratch, contextlib.ExitStack() as held:
        folder = Path(named, "predict").absolute() if named else scratch / "run"
        token = held.enter_context(owning(folder))
        call = Call(model, Source(None, given, collate_fn), nproc, hostfile, settings | {"mode": "predict"})

        def prepare() -> list[str]:
            with frozen(call.model), keeping_state(call.model), as_reference(call.model):
                taken = call.take_data(scratch)
                spec = prediction_spec(call.model, taken.first_batch)
                taken.add_shapes_to(spec)
                return call.command(spec, call.digests(spec), scratch, folder)

        command = preferring_the_cpu(call.model, prepare)
        with on_the_cpu(call.model):
            release_memory()
            run_job(command, token)
        stored = load((folder / "predictions.safetensors").read_bytes())
    if "shapes" not in stored:
        return stored["predictions"]
    pieces = stored["predictions"].split(stored["shapes"].prod(1).tolist())
    return [piece.view(shape) for piece, shape in zip(pieces, stored["shapes"].tolist(), strict=True)]


@contextlib.contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Freezes all weights for a while, so that the trainer keeps their stored type and makes no gradients."""
    trained = [p for p in model.parameters() if p.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad = False
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True
