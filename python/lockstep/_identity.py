"""Records what a run was started with, so that a resume is the same run or is told what differs."""

import contextlib
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn

from lockstep._errors import TrainingError
from lockstep._fingerprints import digest_of
from lockstep._run import Run
from lockstep._transformers import NARROW_VALUES

IDENTITY_FILE = "fit/identity.json"
# This file exists while a call that changes the data runs. Meanwhile only the trainer compares the data.
CHANGING_FILE = "fit/changing-data"


def changing_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the trained weights and the buffers, in their original types."""
    return {
        name: NARROW_VALUES.get(tensor, tensor)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor) and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
    }


def weights_digest(model: nn.Module) -> str:
    return digest_of(changing_state(model).values())


def holds_an_export(model: nn.Module, folder: Path) -> bool:
    """Returns whether the model has the run's weights, as after load_state_dict(run.weights("best"))."""
    from safetensors import SafetensorError

    for export in ("latest", "best"):
        with contextlib.suppress(OSError, KeyError, ValueError, SafetensorError):
            stored = Run(folder, []).weights(export)
            if all(
                torch.equal(stored[name].to(value), value) for name, value in changing_state(model).items()
            ):
                return True
    return False


@dataclass
class Identity:
    """Holds a run's digests. The trainer itself compares the graph, the settings, and data that it reads."""

    weights: list[str]  # digests of the first weights and of the run's results
    data: str
    collator: str  # the digest of a few collated samples; empty if it differs each time

    @staticmethod
    def stored_in(folder: Path) -> "Identity | None":
        path = folder / IDENTITY_FILE
        return Identity(**json.loads(path.read_text())) if path.exists() else None

    def store_in(self, folder: Path) -> None:
        draft = (folder / IDENTITY_FILE).with_suffix(".new")
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.replace(folder / IDENTITY_FILE)

    def data_change_since(self, earlier: "Identity") -> str | None:
        if earlier.data and self.data != earlier.data:  # A call under a launcher records no data here.
            return "the training data has changed"
        if self.collator and earlier.collator and self.collator != earlier.collator:
            return "the collate_fn makes other batches"
        return None

    def resume(self, folder: Path, model: nn.Module, allowed: Collection[str]) -> None:
        """Raises unless the run in `folder` has this identity, and then adopts its digests of the weights."""
        if (earlier := Identity.stored_in(folder)) is None:
            return
        change = None if (folder / CHANGING_FILE).exists() else self.data_change_since(earlier)
        if change and "data" not in allowed:
            raise TrainingError(
                f"{folder} holds another run: {change}; choose a new model_dir, or pass allow_change='data'"
            )
        if (
            "weights" not in allowed
            and self.weights[0] not in earlier.weights
            and not holds_an_export(model, folder)
        ):
            raise TrainingError(
                f"{folder} holds another run: the model's weights or buffers are neither those that it "
                "began with nor its result; choose a new model_dir. To go on from the run's own weights, "
                "seed the model as before, or pass allow_change='weights'"
            )
        if change:
            (folder / CHANGING_FILE).touch()
        self.weights = list(dict.fromkeys([*earlier.weights, *self.weights]))
