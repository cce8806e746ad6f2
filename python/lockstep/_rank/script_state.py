"""Finds the state that a loop of the user's has outside its learners."""

import inspect
from collections.abc import Callable, Collection, Mapping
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


def variables_of_callers() -> dict[str, Any]:
    """Returns the variables that the user's functions on the stack can see."""
    variables: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not is_library_module(frame.f_globals.get("__name__", "__main__")):
            variables = {**frame.f_globals, **frame.f_locals, **variables}
    return {name: value for name, value in variables.items() if not name.startswith("_")}


def is_network_on(device: torch.device, value: Any) -> bool:
    """A module without weights, such as a metric, may be meant to differ between the ranks."""
    return isinstance(value, nn.Module) and {weight.device for weight in value.parameters()} == {device}


class ScriptObjects:
    """Holds the script's networks, optimizers and schedulers that the job has not been given, such as a
    moving average of a learner. Each is known by the variable that leads to it."""

    def __init__(self, process: Process, given: Collection[Any]) -> None:
        """Only what every rank has counts. Collective."""
        known = reach_of({str(place): value for place, value in enumerate(given)})
        found = {
            path: value
            for path, value in reach_of(variables_of_callers(), known).objects.items()
            if id(value) not in known.paths
            and (
                is_network_on(process.device, value) or isinstance(value, torch.optim.Optimizer | LRScheduler)
            )
        }
        shared = sorted(set.intersection(*process.meet("job.steps()", set(found))))
        self.networks = {path: found[path] for path in shared if isinstance(found[path], nn.Module)}
        self.optimizers = StateDicts((path, found[path]) for path in shared if path not in self.networks)
        # A replica keeps BatchNorm's statistics the same on all ranks, but leaves it to others to save them.
        self.batch_norms = StateDicts(
            (name, layer)
            for path, network in self.networks.items()
            for name, layer in network.named_modules(prefix=path)
            if keeps_moving_average(layer) and id(layer) not in known.paths
        )


class StateDicts(dict[str, Any]):
    """Saves several objects as one. A script that has since gained or lost one still resumes."""

    def state_dict(self) -> dict[str, Any]:
        return {name: holder.state_dict() for name, holder in self.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name in self.keys() & states.keys():
            self[name].load_state_dict(states[name])


class CarriedState:
    """Checks that the first updates' forward functions carry nothing from one call to the next that the job
    does not hold. The ranks would each have their own, and a resume would lose it."""

    def __init__(self, process: Process, known: Reach, warn: Callable[[str], None]) -> None:
        self.process, self.known, self.warn = process, known, warn
        self.updates, self.checked = 0, set[str]()

    def before_update(self, forward: Any) -> PythonState | None:
        """Returns what check() needs, unless enough updates have been checked."""
        self.updates += 1
        return (
            PythonState({"forward": forward}, known=self.known) if self.updates <= WATCHED_UPDATES else None
        )

    def check(self, state: PythonState, losses: Callable[[], object], is_shared: bool) -> None:
        """`losses` runs forward on all micro-batches, which lie on several ranks if the update `is_shared`.

        A change is harmless, as a running total for the log is, if the losses are the same with and without
        it. Collective.
        """
        changed = set(map(state.name_of, state.take_changes(thorough=True)))
        names = set[str]().union(*self.process.meet("a check of forward", changed)) - self.checked
        if not names:
            return
        self.checked |= names
        after = state.snapshots

        def losses_from(snapshots: Any) -> object:
            state.restore(snapshots, thorough=True)
            return losses()

        first = losses_from(state.first)
        is_carried = losses_from(after) != first and losses_from(state.first) == first
        state.restore(after, thorough=True)
        if not is_carried:
            return
        cause = f"the loss depends on what forward leaves in {' or '.join(sorted(names))}"
        remedy = "make it an attribute of a learner, or of a module that you give to job.keep()"
        if is_shared:
            raise AgreedError(f"{cause}, of which each rank has its own; {remedy}")
        self.warn(f"{cause}, which no checkpoint has; {remedy}")
