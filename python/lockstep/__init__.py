"""Trains a PyTorch model with the Lockstep trainer."""

from lockstep._export import export
from lockstep._fit import fit, predict
from lockstep._job import TrainingError
from lockstep._run import Run
from lockstep._trainable import ExportError

__all__ = ["ExportError", "Run", "TrainingError", "export", "fit", "predict"]
