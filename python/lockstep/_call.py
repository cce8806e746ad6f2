"""Chooses how a call of fit or predict runs its model: as an exported graph, or as Python."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lockstep._conventions import has_float64
from lockstep._eager_call import EagerCall
from lockstep._errors import DataError, TrainingError
from lockstep._folders import has_run
from lockstep._groups import with_patterns
from lockstep._launch import LAUNCHER_SETTINGS, ask_trainer, flags_of
from lockstep._recipe import Recipe
from lockstep._samples import is_path
from lockstep._trust import doubts_about, needs_python

if TYPE_CHECKING:
    from lockstep._graph_call import GraphCall

PathLike = str | os.PathLike[str]
Result = TypeVar("Result")
ARGUMENTS = ("model", "datadir", "dataroot", "data_source", "python")


def launcher_options(nproc: int | None, hostfile: PathLike | None, settings: dict[str, Any]) -> list[str]:
    """Takes the launcher's settings out of `settings`."""
    options = [] if nproc is None else ["-np", str(nproc)]
    options += ["--oversubscribe"] if hostfile is None else ["--hostfile", os.path.abspath(hostfile)]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)  # Containers and notebooks run as root.
    for name in LAUNCHER_SETTINGS:
        if (value := settings.pop(name, None)) is not None:
            options += ["--" + name.replace("_", "-"), str(value)]
    return options


def is_on_this_host(hostfile: PathLike | None) -> bool:
    return hostfile is None and (
        "SLURM_JOB_ID" not in os.environ
        or (os.environ.get("SLURM_JOB_NUM_NODES") == "1" and os.environ.get("SLURMD_NODENAME") is not None)
    )


def checked_settings(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses a call that neither engine could run, and adds the settings that follow from the model."""
    source = recipe.source
    if taken := [name for name in ARGUMENTS if name in given]:
        raise TrainingError(f"{taken[0]} is no setting here, since the model and the data are arguments")
    if source.metrics and is_path(source.train):
        raise TrainingError("metrics need a Dataset, and not a path")
    if isinstance(recipe.loss, type):
        raise DataError(
            f"loss is the class {recipe.loss.__name__}; give an instance, {recipe.loss.__name__}()"
        )
    settings = {"experiment": "plain", "dtype": "float64" if has_float64(recipe.model) else None} | dict(
        given
    )
    if "param_groups" in settings:
        settings["param_groups"] = with_patterns(settings["param_groups"], recipe.model)
    return {name: value for name, value in settings.items() if value is not None}


def engine_of_run(folder: Path | None) -> str | None:
    """Returns the engine with which the run in `folder` began, if it holds one."""
    if folder is None or not has_run(folder):
        return None
    return (
        "eager"
        if any(folder.glob("checkpoints/step-*/state.safetensors")) and not any(folder.glob("fit/*.pt2"))
        else "graph"
    )


def show(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


def need_of_a_graph(recipe: Recipe, settings: Mapping[str, Any]) -> str | None:
    """Returns why Python ranks can't take these settings. Raises if no engine can."""
    if is_path(recipe.source.eval if recipe.source.train is None else recipe.source.train):
        return "the trainer's own readers feed only a graph"
    if settings.get("mode") == "predict" and "init_checkpoint" in settings:
        return "predict reads init_checkpoint only into a graph"
    try:
        ask_trainer("--print_config", *flags_of({**settings, "engine": "eager", "model": "python"}))
    except TrainingError as error:
        if "--engine eager" not in str(error):
            raise
        return str(error)
    return None


def run_on_some_engine(
    recipe: Recipe,
    settings: Mapping[str, Any],
    folder: Path | None,
    is_local: bool,
    run: Callable[["GraphCall | EagerCall"], Result],
) -> Result:
    """Calls `run` with a graph if that is sure to be right or can't be done without, and otherwise with
    Python. A job that `is_local` has all its ranks on this host."""

    def as_graph(is_chosen: bool) -> Result:
        from lockstep._graph_call import GraphCall  # The exporter takes a second to import.

        return run(GraphCall(recipe, settings, is_local, is_chosen))

    def eagerly(reason: str) -> Result:
        show(f"the model runs eagerly, since {reason}")
        return run(EagerCall(recipe, settings, is_local))

    asked, began, python = (
        settings.get("engine", "auto"),
        engine_of_run(folder),
        needs_python(recipe, settings),
    )
    if asked not in ("auto", "graph", "eager"):
        raise TrainingError(f"engine is auto, graph or eager, and not {asked!r}")
    if began is not None and asked not in ("auto", began):
        raise TrainingError(f"{folder} holds a run with engine={began!r}; choose a new model_dir")
    if "graph" in (asked, began):
        if python is not None:
            raise TrainingError(
                f"{'this run' if began else 'engine'} is a graph, which has no Python, but {python}"
            )
        show(
            "the model runs as a graph, since "
            + ("the run began as one" if began else "engine='graph' asks for it")
        )
        return as_graph(is_chosen=True)

    doubt = "engine='eager' asks for it" if asked == "eager" else "the run began so" if began else python
    is_settled, doubt = doubt is not None, doubt or next(doubts_about(recipe), None)
    if doubt is not None:
        if (need := need_of_a_graph(recipe, settings)) is None:
            return eagerly(doubt)
        if is_settled:
            raise TrainingError(f"{need}; and the model runs eagerly, since {doubt}")
        show(f"the model runs as a graph, since {need}")
        return as_graph(is_chosen=True)

    show("the model runs as a graph if its export passes the checks, since it is made of stock modules")
    try:
        return as_graph(is_chosen=False)
    except NoGraphError as error:
        if need_of_a_graph(recipe, settings) is None:
            return eagerly(f"it has no graph: {str(error.__cause__).partition(chr(10))[0]}")
    return as_graph(is_chosen=True)  # This raises the cause, or warns of it.


class NoGraphError(Exception):
    """A graph that the user has not asked for can't be made. The cause says why."""
