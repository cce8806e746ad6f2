"""Turns keyword arguments into the engine's settings for Python ranks."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import yaml

from lockstep._engine import engine
from lockstep._errors import AgreedError, TrainingError
from lockstep._launch import LAUNCHER_SETTINGS, flags_of, torch_switches
from lockstep._rank.process import Process

FIXED = {"experiment": "plain", "engine": "eager"}


def parse(settings: Mapping[str, Any]) -> Any:
    """Every rank has the same settings, so a wrong one is reported once."""
    if launcher := [name for name in (*LAUNCHER_SETTINGS, "nproc", "hostfile") if name in settings]:
        raise AgreedError(
            f"{launcher[0]} is for the launcher; start the script with trainrun and its options"
        )
    if settings.get("engine") == "graph":
        raise AgreedError("engine='graph' needs fit to start the ranks; run the script with plain python")
    try:
        return engine().Settings(
            flags_of(torch_switches() | {k: v for k, v in settings.items() if v is not None} | FIXED)
        )
    except TrainingError as error:
        raise AgreedError(str(error), error.exit_code) from None


def texts_of(settings: Any, name: str) -> list[str]:
    """Returns a setting's values, of which a setting that is no list has one."""
    value = yaml.load(settings.text(name), yaml.BaseLoader)
    return value if isinstance(value, list) else [value]


def word_of(settings: Any, name: str) -> str:
    return texts_of(settings, name)[0]


def evaluation_batch_size(settings: Any) -> int:
    return int(settings.text("eval_batch_size")) or int(settings.text("batch_size"))


def refuse_beside_torch_optimizer(settings: Any) -> None:
    if word_of(settings, "shard_update") == "on":
        raise AgreedError("shard_update needs one of Lockstep's own optimizers, and not torch.optim's")
    for flag in engine().learner_flags():
        if flag != "clip_norm" and settings.given(flag):
            raise AgreedError(
                f"{flag} has no effect beside a torch.optim optimizer; give it to that, or to its scheduler"
            )


def autocast_for(process: Process, settings: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    if (name := word_of(settings, "mixed_precision_dtype")) == "none":
        return contextlib.nullcontext
    # A cached cast of a weight would outlive the update, which leaves the weight's version alone.
    return functools.partial(torch.autocast, process.device.type, getattr(torch, name), cache_enabled=False)
