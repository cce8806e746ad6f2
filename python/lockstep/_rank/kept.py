"""Puts objects that have state_dict() and load_state_dict() into checkpoints."""

import json
import time
from collections.abc import Mapping
from typing import Any

import torch

from lockstep._errors import FAILED, TrainingError
from lockstep._snapshots import version_of
from lockstep._state_codec import Decoder, Encoded, Encoder, UnsavableError
from lockstep._trees import flat_bytes

MOST_COPIED_BYTES = 1 << 16  # A larger tensor is not copied at each step, and is known by its version.
# A state that takes longer than this to copy, and also more than a share of its step, is no longer copied.
MOST_COPY_SECONDS, MOST_COPY_SHARE = 0.005, 0.05
MOST_SLOW_COPIES = 3

Copy = tuple[str, list[tuple[str, torch.Tensor, int | None]]]  # A tensor with no version is a copy.


class Kept:
    def __init__(self, name: str, holder: Any, device: torch.device, must_agree: bool = True) -> None:
        if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
            raise TrainingError(
                f"{name}, a {type(holder).__name__}, needs state_dict() and load_state_dict()"
            )
        self.name, self.holder, self.device, self.slow_copies = name, holder, device, 0
        self.must_agree = must_agree  # The ranks compare such a state at each checkpoint.
        self.encoded()

    def encoded(self) -> Encoded:
        encoder = Encoder()
        try:
            return encoder.finish(encoder.encode(self.holder.state_dict()))
        except UnsavableError as error:
            raise TrainingError(
                f"the state_dict() of {self.name} holds {error}, but a checkpoint holds no pickle; give "
                "numbers, texts, tensors, arrays or generators, in lists, tuples or dicts"
            ) from None

    def load(self, text: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self.holder.load_state_dict(Decoder(tensors, self.device).decode(json.loads(text)))

    def copy(self, step_seconds: float) -> Copy | None:
        """Returns what go_back_to() needs, unless that would slow the steps down."""
        if self.slow_copies == MOST_SLOW_COPIES:
            return None
        began = time.perf_counter()
        text, tensors = self.encoded()
        held: list[tuple[str, torch.Tensor, int | None]] = [
            (name, tensor.clone(), None)
            if tensor.nbytes <= MOST_COPIED_BYTES
            else (name, tensor, version_of(tensor))
            for name, tensor in tensors
        ]
        is_slow = time.perf_counter() - began > max(MOST_COPY_SECONDS, MOST_COPY_SHARE * step_seconds)
        self.slow_copies = self.slow_copies + 1 if is_slow else 0
        return text, held

    def go_back_to(self, copy: Copy | None) -> None:
        if copy is None or any(version not in (None, version_of(tensor)) for _, tensor, version in copy[1]):
            raise TrainingError(
                f"{self.name} may have changed in the unfinished step, and is too large to undo", FAILED
            )
        (text, now), before = self.encoded(), {name: tensor for name, tensor, _ in copy[1]}
        if text != copy[0] or not all(
            torch.equal(flat_bytes(tensor), flat_bytes(before[name])) for name, tensor in now
        ):
            self.load(copy[0], before)
