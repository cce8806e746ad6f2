"""Exports a PyTorch model for the Lockstep trainer."""

from lockstep._export import export
from lockstep._trainable import ExportError

__all__ = ["ExportError", "export"]
