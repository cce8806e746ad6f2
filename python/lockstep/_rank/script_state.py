"""Finds the state that a loop of the user's has outside its learners."""

import contextlib
import functools
import traceback
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from lockstep._errors import AgreedError
from lockstep._namespaces import Reach, reach_of
from lockstep._origins import is_library_module
from lockstep._rank.process import Process
from lockstep._rank.statistics import keeps_moving_average
from lockstep._state import PythonState

WATCHED_UPDATES = 4
REMEDY = (
    "each rank has for itself; make it an attribute of a learner, or of a module that you give to job.keep()"
)


class Variables:
    """Shows the variables that the user's functions on the stack can see, as they are at any later time."""

    def __init__(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        self.frames = [
            one for one in frames if not is_library_module(one.f_globals.get("__name__", "__main__"))
        ]

    def objects_beyond(self, known: Reach) -> dict[str, Any]:
        """Returns what the variables lead to, by path."""
        scopes = (scope for frame in self.frames for scope in (frame.f_locals, frame.f_globals))
        roots = {name: value for name, value in ChainMap(*scopes).items() if not name.startswith("_")}
        objects = reach_of(roots, known).objects
        return {path: value for path, value in objects.items() if id(value) not in known.paths}


class StateDicts(dict[str, Any]):
    """Saves several objects as one. A script that has since gained or lost one still resumes."""

    def state_dict(self) -> dict[str, Any]:
        return {name: holder.state_dict() for name, holder in self.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name in self.keys() & states.keys():
            self[name].load_state_dict(states[name])


class Replacements(StateDicts):
    """Saves the networks that the script has put in the place of its first ones, as with
    `target = copy.deepcopy(model)`. A resume loads them into those first ones."""

    def __init__(self, networks: Mapping[str, nn.Module], find: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(networks)
        self.find = find

    def state_dict(self) -> dict[str, Any]:
        now = self.find() if self else {}
        return {
            path: now[path].state_dict()
            for path, first in self.items()
            if type(now.get(path)) is type(first) and now[path] is not first
        }


class ScriptObjects:
    """Holds the script's networks, optimizers and schedulers that the job has not been given, such as a
    moving average of a learner. Each is known by the variable that leads to it."""

    def __init__(self, process: Process, given: Collection[Any]) -> None:
        """Collective."""
        known = reach_of({str(place): value for place, value in enumerate(given)})
        find = functools.partial(Variables().objects_beyond, known)
        found = find()
        modules = {path: value for path, value in found.items() if isinstance(value, nn.Module)}
        self.networks = {path: module for path, module in modules.items() if list(module.parameters())}
        self.replacements = Replacements(self.networks, find)
        self.optimizers = StateDicts(
            (path, value)
            for path, value in found.items()
            if isinstance(value, torch.optim.Optimizer | LRScheduler)
        )
        norms = {
            path
            for path, module in modules.items()
            if keeps_moving_average(module) and module.running_mean.device == process.device
        }
        # The ranks merge the statistics of the BatchNorm layers that all of them have.
        shared = sorted(set.intersection(*process.meet("job.steps()", norms)))
        self.batch_norms = StateDicts((path, modules[path]) for path in shared)


class CarriedState:
    """Checks that the first updates' forward functions carry nothing from one call to the next that the job
    does not hold, since each rank would have its own."""

    def __init__(self, process: Process, known: Reach, warn: Callable[[str], None]) -> None:
        self.process, self.known, self.warn = process, known, warn
        self.updates, self.checked = 0, set[str]()
        self.writers: dict[str, Any] = {}  # This has the code of the forward that has changed each variable.

    @contextlib.contextmanager
    def watching(self, forward: Any, losses: Callable[[], bytes | None]) -> Iterator[None]:
        """Surrounds an update whose micro-batches lie on several ranks. `losses` runs forward on them again,
        and gives None if that raises. Collective."""
        self.updates += 1
        if self.updates > WATCHED_UPDATES:
            yield
            return
        state, code = PythonState({"forward": forward}, known=self.known), getattr(forward, "__code__", None)
        for key in {key for space in state.namespaces for key in space.entries} & self.writers.keys():
            if self.writers[key] is not code:
                self.warn(f"two forward functions share {key}, which one changes and {REMEDY}")
                del self.writers[key]
        yield
        changes = state.take_changes(thorough=True)
        names, have_iterators = zip(
            *self.process.meet(
                "a check of forward", (set(map(state.name_of, changes)), any(state.iterators()))
            ),
            strict=True,
        )
        if new := set[str]().union(*names) - self.checked:
            self.checked |= new
            self.writers |= {key: code for _, key in changes}
            # Another call of forward would use up an iterator's items.
            if not any(have_iterators) and losses_follow(state, losses):
                raise AgreedError(
                    f"the loss depends on {' or '.join(sorted(new))}, which forward changes and {REMEDY}"
                )


def losses_follow(state: PythonState, losses: Callable[[], bytes | None]) -> bool:
    """Returns whether the losses differ with and without the state's changes. They don't for a running total
    that is only logged."""
    changed, results = state.snapshots, []
    for snapshots in (
        state.first,
        changed,
        state.first,
    ):  # The third pass shows whether the bits repeat at all.
        state.restore(snapshots, thorough=True)
        results.append(losses())
    state.restore(changed, thorough=True)
    return None not in results and results[0] == results[2] != results[1]
