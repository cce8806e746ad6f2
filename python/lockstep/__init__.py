"""Trains a PyTorch model with the Lockstep trainer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep._errors import ExportError, TrainingError
    from lockstep._export import export
    from lockstep._fit import fit, predict
    from lockstep._loading.mixture import mix
    from lockstep._rank.collectives import all_gather
    from lockstep._rank.job import Job
    from lockstep._rank.learner import Learner
    from lockstep._rank.step import Step
    from lockstep._run import Run

__all__ = [
    "ExportError",
    "Job",
    "Learner",
    "Run",
    "Step",
    "TrainingError",
    "all_gather",
    "export",
    "fit",
    "mix",
    "predict",
]
_MODULES = dict(
    ExportError="_errors",
    Job="_rank.job",
    Learner="_rank.learner",
    Run="_run",
    Step="_rank.step",
    TrainingError="_errors",
    all_gather="_rank.collectives",
    export="_export",
    fit="_fit",
    mix="_loading.mixture",
    predict="_fit",
)


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that a data process starts without the exporter's imports."""
    if name not in _MODULES:
        raise AttributeError(f"module 'lockstep' has no attribute '{name}'")
    return getattr(importlib.import_module(f"lockstep.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
