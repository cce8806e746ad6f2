"""Names state that a loop of the user's changes where the job can neither save it nor pass it between
ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lockstep._namespaces import Reach
from lockstep._state import PythonState

WATCHED_UPDATES = 4


class Outside:
    """Watches what the forward functions of a start's first updates reach, apart from the job's modules."""

    def __init__(self, known: Reach, kept: Sequence[Any], warn: Callable[[str], None]) -> None:
        self.known, self.kept, self.warn = known, set(map(id, kept)), warn
        self.updates, self.warned = 0, set[str]()
        self.last: PythonState | None = None

    @contextlib.contextmanager
    def watching(self, forward: Any, is_shared: bool) -> Iterator[None]:
        """Surrounds an update, whose micro-batches lie on several ranks if it `is_shared`."""
        earlier, self.last, self.updates = self.last, None, self.updates + 1
        if earlier is not None:
            self.warn_of_modules(earlier)
        if self.updates <= WATCHED_UPDATES:
            self.last = PythonState({"forward": forward}, known=self.known)
        yield
        if self.last is not None and is_shared:
            self.warn_of_carried_state(self.last)

    def warn_of_modules(self, state: PythonState) -> None:
        for slot in sorted(state.take_changes(thorough=True)):
            if isinstance(state.namespaces[slot[0]].owner, nn.Module) and slot[1] != "training":
                self.warn_once(
                    "module", f"{state.name_of(slot)} changes, but no checkpoint has it; use job.keep()"
                )

    def warn_of_carried_state(self, state: PythonState) -> None:
        for index, key in sorted(state.take_changes(thorough=True)):
            namespace = state.namespaces[index]
            if (
                isinstance(namespace.entries.get(key), torch.Tensor | tuple)
                or id(namespace.owner) in self.kept
            ):
                self.warn_once(
                    "carried",
                    f"forward changes {state.name_of((index, key))}, and each rank has its own. If a later "
                    "micro-batch or step reads it, make it an attribute of a learner or of a kept module",
                )

    def warn_once(self, kind: str, text: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            self.warn(text)
