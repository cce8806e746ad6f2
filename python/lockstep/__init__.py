"""Trains a PyTorch model with the Lockstep trainer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep._export import export
    from lockstep._fit import fit, predict
    from lockstep._job import TrainingError
    from lockstep._run import Run
    from lockstep._trainable import ExportError

__all__ = ["ExportError", "Run", "TrainingError", "export", "fit", "predict"]
_MODULES = dict(
    ExportError="_trainable", Run="_run", TrainingError="_job", export="_export", fit="_fit", predict="_fit"
)


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that a data process starts without the exporter's imports."""
    if name not in _MODULES:
        raise AttributeError(f"module 'lockstep' has no attribute '{name}'")
    return getattr(importlib.import_module(f"lockstep.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
