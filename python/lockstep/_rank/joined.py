"""Runs fit and predict in a job that trainrun, mpirun or srun has started, where each rank has made its own
objects."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lockstep._engine import engine
from lockstep._errors import AgreedError, TrainingError
from lockstep._hand_back import hand_back, keeping_modes, stored_states
from lockstep._identity import Identity, weights_digest
from lockstep._launch import flags_of
from lockstep._loading.source import Source
from lockstep._pickling import write
from lockstep._rank.collectives import offer_collectives
from lockstep._rank.fit import Fit
from lockstep._rank.learner import broadcastable
from lockstep._rank.predict import predict
from lockstep._rank.process import Process, packed, report_exceptions, unpacked
from lockstep._rank.settings import parse
from lockstep._recipe import Recipe
from lockstep._run import Line, Run
from lockstep._state import PythonState


def join(settings: dict[str, Any]) -> Process:
    report_exceptions()
    process = Process.join(parse(settings))
    offer_collectives(process)
    return process


def copy_of(recipe: Recipe) -> Recipe:
    """The members of an array share the data."""
    without_data = dataclasses.replace(recipe, source=Source(metrics=recipe.source.metrics))
    write(without_data, file := io.BytesIO(), recipe.model)
    file.seek(0)
    copy: Recipe = torch.load(file, weights_only=False)
    copy.source = dataclasses.replace(recipe.source, metrics=copy.source.metrics)
    return copy


def unnamed_folder(recipe: Recipe, settings: dict[str, Any]) -> Path:
    """Returns this call's first folder whose run has not finished, so that a restart goes on with it."""
    facts = (PythonState(recipe.roots(None), watches=False).description(), flags_of(settings))
    name = f"{settings['model'].lower()}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:6]}"
    folders = (Path("runs", f"{name}-{number}").absolute() for number in itertools.count(1))
    return next(folder for folder in folders if not (folder / "result.json").exists())


def objection_to(folder: Path, recipe: Recipe, first_weights: str) -> str | None:
    """Returns why this model must not get the finished run's result. An unfinished run resumes whatever the
    model's weights are, since a launcher may restart a script that does not seed them."""
    if (folder / "result.json").exists():
        try:
            # The ranks compare the data themselves.
            stored = Identity.stored_in(folder) or Identity([], "", "")
            Identity([first_weights], stored.data, "").resume(folder, recipe.model, ())
        except TrainingError as error:
            return str(error)
    return None


def record_weights(folder: Path, digests: list[str]) -> None:
    (folder / "fit").mkdir(exist_ok=True)
    identity = Identity.stored_in(folder) or Identity([], "", "")
    identity.weights = list(dict.fromkeys([*identity.weights, *digests]))
    identity.store_in(folder)


def following(path: Path, on_event: Callable[[Line], object]) -> Callable[[], None]:
    """Returns a function that passes on the lines that the file has gained. Its first call only finds the
    end."""
    offset: int | None = None

    def follow() -> None:
        nonlocal offset
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(*(0, io.SEEK_END) if offset is None else (offset,))
            lines, offset = file.readlines(), file.tell()
            for line in lines:
                on_event(json.loads(line))

    return follow


def fit_in_this_job(
    recipe: Recipe,
    settings: dict[str, Any],
    on_event: Callable[[Line], object] | None,
    may_change_weights: bool,
) -> Run:
    process = join(settings)
    named, first_weights = settings.get("model_dir"), weights_digest(recipe.model)
    folder = Path(named or process.meet("fit()", unnamed_folder(recipe, settings))[0]).absolute()
    is_checked = process.rank == 0 and not may_change_weights and "init_checkpoint" not in settings
    if text := process.meet("fit()", objection_to(folder, recipe, first_weights) if is_checked else None)[0]:
        raise AgreedError(text)
    parsed = parse(settings | {"model_dir": folder})
    engine().info("the model runs eagerly, since a launcher has started the ranks")
    recipes = [recipe] if parsed.members == 1 else [copy_of(recipe) for _ in range(parsed.members)]
    with keeping_modes(recipe):
        Fit(process, parsed, recipes).run(
            following(folder / "metrics.jsonl", on_event) if on_event and process.rank == 0 else lambda: None
        )
        # Only rank 0 is sure to see the run folder.
        run = process.meet("the end of fit()", Run(folder, [], "eager") if process.rank == 0 else None)[0]
        states = process.meet(
            "the end of fit()",
            packed(stored_states(run)) if process.rank == 0 and parsed.members > 1 else None,
        )[0]
        hand_back(
            recipe,
            run,
            unpacked(states) if states else {},
            run.tensors(run.export) if process.rank == 0 else {},
        )
    process.engine.broadcast_where_different(broadcastable(recipe.parts()))
    if process.rank == 0:
        record_weights(folder, [first_weights, weights_digest(recipe.model)])
    return run


def predict_in_this_job(recipe: Recipe, settings: dict[str, Any]) -> Any:
    settings = {name: value for name, value in settings.items() if name != "model_dir"}
    return predict(join(settings), parse(settings), recipe)
