"""Exports a model unless a run folder has its archive already."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lockstep._export import FORMAT, write_archive
from lockstep._export_spec import ExportSpec
from lockstep._fingerprints import digest_of
from lockstep._precision import NARROW_TYPES, type_name
from lockstep._trainable import in_mode, leaving_no_trace

# This marks a stored run's archive with no type in its name. It was traced in float32, without spare axes.
FIRST_TRACING = "first"


class CallLog(TorchFunctionMode):
    """Logs every call that a forward pass makes into torch, and where each of its tensors came from."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.names = WeakIdKeyDictionary()  # Weak keys let activations be freed as in any forward pass.
        self.names.update(
            (tensor, name) for name, tensor in named.items() if isinstance(tensor, torch.Tensor)
        )

    def describe(self, tensor: torch.Tensor) -> str:
        if tensor not in self.names:  # An unknown tensor is a constant, whose values go into the archive.
            self.names[tensor] = digest_of([tensor])
        return f"{self.names[tensor]} {tensor.dtype} {list(tensor.shape)} {tensor.requires_grad}"

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = tree_map_only(torch.Tensor, self.describe, (args, kwargs))
        arguments = tree_map_only(np.ndarray, lambda array: digest_of([torch.tensor(array)]), arguments)
        self.lines.append(f"{torch.overrides.resolve_name(function) or function.__name__} {arguments}")
        result = function(*args, **kwargs or {})
        for place, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, torch.Tensor):
                self.names[tensor] = f"{len(self.lines)}.{place}"
        return result


def graph_key(spec: ExportSpec) -> str:
    """Returns a key that changes whenever the exported graphs would.

    A hash of the source would miss attributes, globals and libraries. The examples are not cut short, since a
    sliding window, say, shows only in longer texts.
    """
    module, examples = spec.module, spec.examples.batch
    state = module.model.state_dict(keep_vars=True)
    log = CallLog(state | {f"input {place}": tensor for place, tensor in enumerate(examples)})
    for training in (True, False):
        with in_mode(module, training), leaving_no_trace(module), torch.enable_grad():
            # No backward follows, so autograd need keep nothing.
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)), log:
                outputs = module(*examples)
            log.lines += map(log.describe, outputs)
            del outputs
    shapes = {name: getattr(tensor, "shape", None) for name, tensor in state.items()}
    axes = sorted(spec.examples.varying | spec.examples.without_spare_axes().free)
    return hashlib.sha256(
        repr((FORMAT, torch.__version__, module.input_names, shapes, axes, log.lines)).encode()
    ).hexdigest()


def show_stage(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


def tracing_of(archive: Path) -> str:
    """Returns the autocast type that the archive was traced under, which ends its file name."""
    return "-".join(archive.stem.split("-")[3:]) or FIRST_TRACING


def archive_in(
    folder: Path,
    spec: ExportSpec,
    key: str,
    weights: str,
    autocast: torch.dtype | None,
    resumes: bool,
    trains: bool,
) -> Path:
    """Returns the archive, and exports it if need be. A resume ignores its weights, so any will do then."""
    if resumes and (any_earlier := next(folder.glob("model-*.pt2"), None)):
        # The run's graph must come out again, whatever the settings are now.
        tracing = tracing_of(any_earlier)
    else:
        tracing = type_name(autocast or torch.float32)
    examples = spec.examples.without_spare_axes() if tracing == FIRST_TRACING else spec.examples
    rest = hashlib.sha256(repr((weights, sorted(examples.spare))).encode()).hexdigest()
    path = folder / f"model-{key[:12]}-{rest[:12]}-{tracing}.pt2"
    if path.exists():
        return path
    if resumes and (earlier := next(folder.glob(f"model-{key[:12]}-*.pt2"), None)):
        return earlier
    if not resumes:
        for stale in folder.glob("model-*.pt2"):
            stale.unlink()
    options = (path, trains, NARROW_TYPES.get(tracing), show_stage, not resumes)
    if examples.spare:
        with contextlib.suppress(Exception):  # What fails without those axes too is raised again below.
            write_archive(spec.module, examples, *options)
            return path
    write_archive(spec.module, examples.without_spare_axes() if examples.spare else examples, *options)
    return path
