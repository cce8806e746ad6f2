"""Tracks the Python state of a model: its attributes, its buffers, and the variables that its code names.

Only what has changed since the start is saved, sent to other ranks or handed back. A process that has made
the same objects finds each value's place by its path.
"""

import collections
import io
import json
import os
import sys
import types
import zlib
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lockstep._fingerprints import codes_in
from lockstep._namespaces import CONTAINERS, PLAIN, Reach, reach_of
from lockstep._snapshots import MISSING, Snapshot, TensorCopy, is_same, overwrite, version_of
from lockstep._state_codec import Decoder, Encoded, Encoder, UnsavableError

Slot = tuple[int, str]  # A slot is a key in the namespace of that index.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Everything:
    def __contains__(self, _: object) -> bool:
        return True


class PythonState:
    def __init__(
        self,
        roots: Mapping[str, Any],
        unwatched: Container[int] = (),
        known: Reach | None = None,
        watches: bool = True,
    ) -> None:
        """The tensors whose ids are `unwatched` are another's concern, until add_changes() names them.
        A state that only has values applied to it need not watch any."""
        self.reach, self.unwatched = reach_of(roots, known), unwatched if watches else Everything()
        self.namespaces = self.reach.namespaces
        self.changing: dict[int, set[str]] = collections.defaultdict(set)  # These keys have ever changed.
        self.unsavable: dict[str, str] = {}  # This gives, by name, what kind of object could not be encoded.
        self.first = self.snapshots = [Snapshot(namespace, (), unwatched) for namespace in self.namespaces]
        modules = [owner for owner in self.reach.objects.values() if isinstance(owner, nn.Module)]
        self.exposed = set[int]()  # The next look compares the values of the tensors with these ids.
        self.hook_tables = [getattr(module, table) for module in modules for table in HOOK_TABLES]
        self.hook_count = sum(map(len, self.hook_tables))
        self.index_snapshots()

    def name_of(self, slot: Slot) -> str:
        return f"{self.namespaces[slot[0]].path}.{slot[1]}"

    def slots_of(self, values: Collection[Any]) -> set[Slot]:
        ids = set(map(id, values))
        return {
            (index, key)
            for index, namespace in enumerate(self.namespaces)
            for key, value in namespace.entries.items()
            if id(value) in ids and namespace.kind != "variables"
        }

    def changing_slots(self) -> set[Slot]:
        return {(index, key) for index, keys in self.changing.items() for key in keys}

    def index_snapshots(self) -> None:
        """Lays the snapshots out in flat lists, since most steps change nothing and must find that
        quickly."""
        self.containers, self.copies, self.tensors = list[Any](), list[Any](), list[Any]()
        self.slow, self.holders = set[int](), dict[int, int]()
        for index, snapshot in enumerate(self.snapshots):
            if isinstance(snapshot.namespace.entries, dict):
                self.containers.append(snapshot.namespace.entries)
                self.copies.append(snapshot.entries)
            else:
                self.slow.add(index)
            for _, held in snapshot.copies:
                if isinstance(held.value, CONTAINERS):
                    self.containers.append(held.value)
                    self.copies.append(held.copy)
                elif isinstance(held, TensorCopy) and not held.changes:
                    self.tensors.append(held.value)
                    self.holders[id(held.value)] = index
                else:
                    self.slow.add(index)
        self.versions = list(map(version_of, self.tensors))

    def take_changes(self, thorough: bool = False) -> set[Slot]:
        """Returns what has changed since the last call. Only a `thorough` look finds a first write to
        `.data`."""
        is_quiet = (
            is_same(self.containers, self.copies) and list(map(version_of, self.tensors)) == self.versions
        )
        suspects = self.slow if is_quiet and not thorough else range(len(self.snapshots))
        changes = {(index, key) for index in suspects for key in self.snapshots[index].changed_keys(thorough)}
        for index in {self.holders[tensor] for tensor in self.exposed & self.holders.keys()}:
            changes |= {(index, key) for key in self.snapshots[index].changed_keys(thorough=True)}
        self.exposed.clear()
        hooks_before, self.hook_count = self.hook_count, sum(map(len, self.hook_tables))
        flags = self.flags_of_a_set_up(changes, self.hook_count > hooks_before)
        self.add_changes(changes - flags, flags)
        return changes - flags

    def flags_of_a_set_up(self, changes: set[Slot], has_new_hooks: bool) -> set[Slot]:
        """Returns the flags that say that something has been made which can't leave this process.

        Transformers, for one, installs hooks in its first forward and notes that it has. Another process must
        not get the note without the hooks, and makes both itself.
        """
        flags = {
            (index, key)
            for index, key in changes
            if self.namespaces[index].entries.get(key) is True
            and key not in {"training", *self.changing[index]}
        }
        if flags and not has_new_hooks:
            self.encode(changes)
            return flags if any(self.name_of(slot) in self.unsavable for slot in changes) else set()
        return flags

    def add_changes(self, changes: Collection[Slot], overlooked: Collection[Slot] = ()) -> None:
        if not changes and not overlooked:
            return
        self.snapshots = list(self.snapshots)  # A caller may hold the earlier list, to restore it.
        for index, key in changes:
            self.changing[index].add(key)
        for index in {index for index, _ in (*changes, *overlooked)}:
            self.snapshots[index] = Snapshot(self.namespaces[index], self.changing[index], self.unwatched)
        self.index_snapshots()

    def accept_all(self) -> None:
        """Takes the present values for unchanged, after the engine has loaded the modules' tensors."""
        self.snapshots = [
            Snapshot(namespace, self.changing.get(index, ()), self.unwatched)
            for index, namespace in enumerate(self.namespaces)
        ]
        self.index_snapshots()

    def restore(self, snapshots: list[Snapshot], thorough: bool = False) -> list[str]:
        """Goes back to an earlier value of `self.snapshots`. Returns the names of what could not be put
        back."""
        self.take_changes(thorough)
        lost, restored = [], set()
        for index, (then, now) in enumerate(zip(snapshots, self.snapshots, strict=True)):
            if then is not now:
                lost += [self.name_of((index, key)) for key in then.restore(self.changing[index])]
                restored |= {(index, key) for key in self.changing[index]}
        self.add_changes(restored)
        return sorted(lost)

    def encode(self, slots: Collection[Slot]) -> Encoded:
        encoder, records = Encoder(self.reach.paths), []
        for index, key in sorted(slots):
            namespace = self.namespaces[index]
            record: dict[str, Any] = {"path": namespace.path, "in": namespace.kind, "key": key}
            value = namespace.entries.get(key, MISSING)
            is_first = value is self.first[index].entries.get(key)
            try:
                if value is not MISSING:
                    record["value"] = encoder.encode(
                        value.data if is_first and isinstance(value, nn.Parameter) else value
                    )
                    record["in_place"] = is_first and not isinstance(value, (*PLAIN, tuple))
                records.append(record)
            except (UnsavableError, RecursionError) as error:
                self.unsavable[self.name_of((index, key))] = (
                    str(error) if isinstance(error, TypeError) else "a cycle"
                )
        return encoder.finish(records)

    def apply(self, text: str, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        """Takes the values that another process has encoded. Those of objects that this one lacks are left
        out."""
        indices = {(namespace.path, namespace.kind): index for index, namespace in enumerate(self.namespaces)}
        decoder, changes = Decoder(tensors, device, self.reach.objects), set()
        for record in json.loads(text):
            if (index := indices.get((record["path"], record["in"]))) is None:
                continue
            entries, key = self.namespaces[index].entries, record["key"]
            changes.add((index, key))
            if "value" not in record:
                entries.pop(key, None)
                continue
            value, first = decoder.decode(record["value"]), self.first[index].entries.get(key)
            if record["in_place"] and value is not first and isinstance(first, type(value)):
                overwrite(first, value)
                value = first
            entries[key] = value
        self.add_changes(changes)

    def iterators(self) -> Iterator[str]:
        """Yields the names of objects such as itertools.count(), which change in a way that can't be seen."""
        for path, value in self.reach.objects.items():
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                yield path

    def description(self) -> dict[str, str]:
        """Returns the classes, the code and the plain settings that the objects had at the start, by name."""
        texts = {}
        for snapshot in self.first:
            path, kind, owner, _ = snapshot.namespace
            if isinstance(owner, types.FunctionType):  # Each version of Python has its own bytecode.
                texts[f"the code of {path} in Python 3.{sys.version_info.minor}"] = code_checksum(owner)
            elif isinstance(owner, nn.Module) and kind == "attributes":
                texts[path] = f"a {type(owner).__name__}"
            else:
                continue
            for key, value in snapshot.entries.items():
                is_word = isinstance(value, str) and kind == "attributes" and os.sep not in value
                if (
                    (is_word or isinstance(value, int | float))
                    and not key.startswith("_")
                    and key != "training"
                ):
                    texts[f"{path}.{key}"] = repr(value)
        return texts


def code_checksum(function: types.FunctionType) -> str:
    parts = [
        (code.co_code, code.co_names, [value for value in code.co_consts if isinstance(value, PLAIN)])
        for code in codes_in(function.__code__)
    ]
    return f"{zlib.crc32(repr(parts).encode()):08x}"
