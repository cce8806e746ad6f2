"""Keeps all that the modules hold besides their weights the same on every rank, and saves it."""

import json
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep._engine import engine
from lockstep._errors import TrainingError
from lockstep._rank.process import Process, packed, unpacked
from lockstep._rank.statistics import RunningStatistics
from lockstep._snapshots import Snapshot, checksum_of
from lockstep._state import PythonState, Slot
from lockstep._state_codec import Encoded


class Changes(NamedTuple):
    """Changes tell the other ranks what has changed on one, and whether theirs has changed alike."""

    slots: frozenset[Slot] = frozenset()
    digest: int = 0
    has_statistics: bool = False


class Moment(NamedTuple):
    snapshots: list[Snapshot]
    statistics: torch.Tensor


class SavedState:
    """Puts a PythonState into checkpoints."""

    must_agree = False

    def __init__(self, process: Process, state: PythonState) -> None:
        self.process, self.state, self.warned = process, state, set[str]()

    def warn_of(self, unsavable: Mapping[str, str]) -> None:
        for name in unsavable.keys() - self.warned if self.process.rank == 0 else ():
            self.warned.add(name)
            engine().warn(
                f"{name} holds {unsavable[name]}, which can't be saved or sent to other ranks. If a later "
                "step reads it, keep it as numbers, tensors, lists or dicts"
            )

    def check_thoroughly(self) -> None:
        self.state.take_changes(thorough=True)

    def encoded(self) -> Encoded:
        self.check_thoroughly()
        encoded = self.state.encode(self.state.changing_slots())
        self.warn_of(self.state.unsavable)
        return encoded

    def load(self, text: str, tensors: Mapping[str, torch.Tensor]) -> None:
        # A rollback must also undo what the checkpoint does not mention.
        self.state.restore(self.state.first)
        self.state.apply(text, tensors, self.process.device)


class Replica(SavedState):
    def __init__(
        self,
        process: Process,
        roots: Mapping[str, Any],
        weights: Sequence[nn.Parameter],
        unwatched: Sequence[torch.Tensor] = (),
    ) -> None:
        """The engine holds the trained `weights`. They count as state only once a forward pass writes to
        them."""
        modules = [part for root in roots.values() if isinstance(root, nn.Module) for part in root.modules()]
        self.statistics, self.weights = RunningStatistics(list(dict.fromkeys(modules))), weights
        super().__init__(
            process, PythonState(roots, set(map(id, [*weights, *unwatched, *self.statistics.buffers])))
        )
        self.warn_of(dict.fromkeys(self.state.iterators(), "an iterator"))
        self.is_loading = True  # The engine writes to the modules' tensors after load(), unseen.
        self.is_checked = False  # A thorough look for changes has been made since the last step.

    def load(self, text: str, tensors: Mapping[str, torch.Tensor]) -> None:
        super().load(text, tensors)
        self.is_loading = True

    def finish_loading(self) -> bool:
        """Returns whether there was anything to finish."""
        was_loading, self.is_loading = self.is_loading, False
        if was_loading:
            self.state.accept_all()
            self.statistics.take_motion()
            self.statistics.values = self.statistics.read()
        return was_loading

    def check_thoroughly(self) -> None:
        if not (self.is_loading or self.is_checked):
            self.is_checked = True
            self.state.take_changes(thorough=True)

    def changed_tensors(self) -> set[int]:
        """Returns the ids of the values that have ever changed."""
        self.check_thoroughly()
        return {
            id(self.state.namespaces[index].entries.get(key)) for index, key in self.state.changing_slots()
        }

    def mark_weights(self, thorough: bool) -> list[Any]:
        """Returns values that change when the user's code writes to the weights."""
        return (
            [(w._version, checksum_of(w)) for w in self.weights]
            if thorough
            else [w._version for w in self.weights]
        )

    def refuse_renamed_weights(self, changes: Collection[Slot]) -> None:
        for index, key in changes:
            namespace = self.state.namespaces[index]
            if namespace.kind == "parameters" and key not in namespace.entries:
                raise TrainingError(
                    f"the parameter {self.state.name_of((index, key))} has been renamed or removed in "
                    "training, which no checkpoint could repeat. Do that before training; to prune later, "
                    "begin with prune.identity()"
                )

    def take_changes(self, thorough: bool = False, weights_before: list[Any] | None = None) -> set[Slot]:
        changes = self.state.take_changes(thorough)
        self.refuse_renamed_weights(changes)
        if weights_before is not None and weights_before != (marks := self.mark_weights(thorough)):
            written = [
                w for w, one, other in zip(self.weights, weights_before, marks, strict=True) if one != other
            ]
            self.state.add_changes(slots := self.state.slots_of(written))
            changes |= slots
        return changes

    def summary_of(self, slots: Collection[Slot], has_statistics: bool = False) -> Changes:
        if not slots or self.process.size == 1:
            return Changes(frozenset(slots), 0, has_statistics)
        text, tensors = self.state.encode(slots)
        digest = zlib.crc32(repr((text, [checksum_of(tensor) for _, tensor in tensors])).encode())
        return Changes(frozenset(slots), digest, has_statistics)

    def changes_outside_updates(self, thorough: bool = False) -> Changes:
        return self.summary_of(self.take_changes(thorough), self.statistics.take_motion())

    def pack(self, slots: Collection[Slot]) -> bytearray:
        text, tensors = self.state.encode(slots)
        self.warn_of(self.state.unsavable)
        return packed((text, dict(tensors)))

    def unpack(self, message: bytearray) -> None:
        text, tensors = unpacked(message)
        self.state.apply(text, tensors, self.process.device)

    def follow(self, source: int, changes: Sequence[Changes]) -> None:
        """Gives every rank the state of rank `source`, wherever any rank has reported `changes`.
        Collective."""
        if any(one.has_statistics for one in changes):
            values = self.statistics.read()
            self.process.engine.broadcast(values, source)
            self.statistics.write(values)
        if len({(one.slots, one.digest) for one in changes}) == 1:
            return
        slots = frozenset().union(*(one.slots for one in changes))
        self.state.add_changes(slots)
        is_source = self.process.rank == source
        message = self.process.meet("a hand-over of state", self.pack(slots) if is_source else None)[source]
        if not is_source:
            self.unpack(message)

    def now(self) -> Moment:
        """Returns the state as of the last look for changes."""
        return Moment(self.state.snapshots, self.statistics.values)

    def go_back_to(self, moment: Moment, thorough: bool = False) -> None:
        if lost := self.state.restore(moment.snapshots, thorough):
            raise TrainingError(
                f"{lost[0]} has been changed in place, and there is no copy to undo that from", 1
            )
        self.statistics.write(moment.statistics)
        self.statistics.take_motion()


class Description:
    """Has a resume refuse a model whose classes, code or plain attributes are no longer those of the run."""

    must_agree = False

    def __init__(self, state: PythonState, run_folder: str, may_change: bool) -> None:
        self.state, self.run_folder, self.may_change = state, run_folder, may_change
        self.texts = state.description()

    def encoded(self) -> Encoded:
        changing = set(map(self.state.name_of, self.state.changing_slots()))
        return json.dumps({name: text for name, text in self.texts.items() if name not in changing}), []

    def load(self, text: str, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, before in {} if self.may_change else json.loads(text).items():
            if (now := self.texts.get(name, before)) != before:
                raise TrainingError(
                    f"{self.run_folder} holds another run: {name} is {now} but was {before}; choose a new "
                    "model_dir, or pass allow_change='model'"
                )
