"""Loads the C++ engine, which worker/python/module.cpp makes an extension module."""

import ctypes
import functools
import importlib.util
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import torch  # The engine links to the LibTorch that this import loads.

from lockstep._errors import TrainingError
from lockstep._launch import program

NAME = "_lockstep"


def folder_of_engine() -> Path:
    """Returns the wheel's folder for this PyTorch, or else the one that is installed with the programs."""
    if importlib.util.find_spec("lockstep_programs") is not None:
        return Path(importlib.import_module("lockstep_programs").prepare_engine())
    return Path(program("trainer")).resolve().parents[1] / "lib/lockstep"


@functools.cache
def engine() -> Any:
    path = folder_of_engine() / (NAME + EXTENSION_SUFFIXES[0])
    if not path.exists() or (spec := importlib.util.spec_from_file_location(NAME, path)) is None:
        raise TrainingError(
            f"there is no {path}; install Lockstep for this Python ({sys.version.split()[0]}) and PyTorch "
            f"({torch.__version__}), as docs/install.md says"
        )
    # UCX's hooks take half a second to patch mmap, which only a network between hosts gains from.
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == os.environ.get("OMPI_COMM_WORLD_SIZE") and (
        "SLURM_STEP_NUM_TASKS" not in os.environ
    ):
        os.environ.setdefault("UCX_MEM_EVENTS", "no")
    # Exceptions pass between LibTorch and the engine, so both must use the C++ run time that torch has
    # loaded. A packaged engine brings a newer one, which then supplies only what this one lacks.
    ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
    module = importlib.util.module_from_spec(spec)
    assert spec.loader is not None
    spec.loader.exec_module(module)
    return module
