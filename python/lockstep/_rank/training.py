"""Drives the engine's loop from Python, and answers what the engine asks of the script; see
worker/python/script.h."""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lockstep._engine import engine
from lockstep._errors import FAILED, AgreedError, TrainingError
from lockstep._loading.worker import warning_about
from lockstep._namespaces import reach_of
from lockstep._rank.kept import Copy, Kept
from lockstep._rank.learner import Frozen, Learner
from lockstep._rank.loader import Loader, MicroBatch, deal
from lockstep._rank.process import Process, report_and_exit
from lockstep._rank.replica import Changes, Moment, Replica
from lockstep._rank.script_state import CarriedState
from lockstep._rank.settings import autocast_for, texts_of, word_of
from lockstep._rank.step import Step
from lockstep._rank.streams import Streams
from lockstep._state import Slot


class Boundary(NamedTuple):
    """A Boundary holds what it takes to undo a step that has made no update."""

    moment: Moment
    weights: list[Any]
    kept: list[Copy | None]


class Training:
    """A Training is one run. Subclasses say what its data is and how it is evaluated."""

    has_metrics = False
    counts_labels = False  # If true, a global batch of one micro-batch is watched for cross-entropies too.

    def __init__(
        self, process: Process, settings: Any, learners: Sequence[Learner], replica: Replica, loader: Loader
    ) -> None:
        self.process, self.engine, self.settings = process, process.engine, settings
        self.learners, self.replica, self.loader = learners, replica, loader
        self.members = len(learners[0].members)
        self.kept: Sequence[Kept] = ()
        # Checkpoints hold these, by name.
        self.states: dict[str, Any] = {"modules": replica, "frozen": Frozen(learners)}
        for index, learner in enumerate(learners):
            learner.index, learner.replica = index, replica
            learner.prefix = f"{learner.name}." if len(learners) > 1 else ""
            for member, optimizer in enumerate(learner.optimizers):
                name = f"{learner.prefix}optimizer {member}"
                self.states[name] = Kept(name, optimizer, process.device, must_agree=False)
        self.streams = Streams(loader) if loader.about.size is None else None
        self.states |= {"streams": self.streams} if self.streams else {}
        self.counts_tokens = settings.text("train_tokens") != "0"
        # Unless this is None, the run trains on these samples alone.
        self.sample_ids: torch.Tensor | None = None

        self.seed_value = int(settings.text("seed"))
        self.slices = int(settings.text("virtual_ranks")) or process.size
        self.local_slices = range(*engine().share_of(self.slices, process.size, process.rank))
        self.autocast = autocast_for(process, settings)

        # Updates learn these facts about the script as they go. The sets hold the updates' names.
        self.updates, self.has_collectives = 0, False
        self.takes_turns, self.counts_first, self.explained = set[str](), set[str](), set[str]()
        self.rates: dict[int, float] = {}  # A torch.optim optimizer's last rate is kept by member.

        self.carried: CarriedState | None = None
        self.step: Step | None = None
        self.batches: Iterator[list[MicroBatch]] = iter(())
        self.boundary: Boundary | None = None
        self.at_exit_from_loop: Boundary | None = None
        self.step_began, self.step_seconds = time.perf_counter(), 0.0
        self.is_open = self.is_breaking = self.was_finished = False
        self.last_step = self.steps_taken = 0

    def seed(self, *key: int) -> None:
        self.process.seed(self.seed_value, *key)

    def take_turns_for(self, update: str, slots: Collection[Slot], is_lasting: bool) -> None:
        self.takes_turns.add(update)
        if is_lasting and update not in self.explained:
            self.explained.add(update)
            self.warn(
                f"forward changes {self.replica.state.name_of(min(slots))}, so each micro-batch waits for "
                "the state that the one before leaves, and more ranks make it no faster. Change such state "
                "between updates"
            )

    def first_reached(self, slots: Collection[Slot], functions: Sequence[Any]) -> str | None:
        """Returns the name of one of these values, if the functions' code can get at it."""
        state, reach = (
            self.replica.state,
            reach_of(dict(zip(map(str, itertools.count()), functions, strict=False))),
        )
        reached = (slot for slot in sorted(slots) if id(state.namespaces[slot[0]].owner) in reach.paths)
        return next(map(state.name_of, reached), None)

    def loss_reads_any(self, changed: Collection[Slot], losses: Sequence[Any]) -> bool:
        """Returns whether the loss must follow each micro-batch's forward, since that leaves values for
        it."""
        if name := self.first_reached(changed, losses):
            raise AgreedError(
                f"loss= gets the whole global batch, but can read {name}, which forward sets for each "
                "micro-batch; return that from forward"
            )
        return False

    def give_up_whole_batch(self, error: Exception) -> None:
        """Raises `error`, which a loss over the whole global batch has met, unless micro-batches will do."""
        raise error

    def warn(self, text: str) -> None:
        if self.process.rank == 0:
            engine().warn(text)

    def open(self) -> None:
        """Loads the run's state into the modules, and makes the loop ready. Collective."""
        with self.closing_on_agreed_errors(BaseException):
            code = self.engine.open_run(self.settings, self)
            self.settings = self.engine.run_settings()
            self.batch_size = int(self.settings.text("batch_size"))
            self.last_step, self.steps_taken = self.engine.last_step(), self.engine.steps_taken()
        self.is_open, self.was_finished = True, code is not None
        self.process.close_open_run = self.close_unfinished
        self.finish_loading()
        if code is not None:
            return self.close(code)
        self.explain_idle_ranks()
        with self.closing_on_agreed_errors():
            if self.streams:
                self.streams.open(self.settings, self.slices)
            self.engine.start()

    def explain_idle_ranks(self) -> None:
        whole = int(self.settings.text("global_batch_size"))
        if (count := -(-whole // self.batch_size)) < self.process.size:
            self.warn(
                f"only {count} of {self.process.size} ranks compute, since a micro-batch is never split: "
                f"the model may couple its samples. batch_size={-(-whole // self.process.size)} would use "
                "them all"
            )

    @contextlib.contextmanager
    def closing_on_agreed_errors(self, kind: type[BaseException] = AgreedError) -> Iterator[None]:
        try:
            yield
        except kind:
            self.close()
            raise

    def close(self, code: int = 0) -> None:
        """Lets go of the run folder. A run that was stopped ends the script, which must not go on as if
        done."""
        self.is_open, self.step, self.batches = False, None, iter(())
        self.process.close_open_run = None
        if self.streams:
            self.streams.feeds.clear()
        self.engine.close_run()
        if code != 0 and not self.is_breaking:
            raise SystemExit(code)

    def finish_loading(self) -> None:
        if self.replica.finish_loading():
            self.batches = iter(())
            self.boundary = self.boundary_here()

    def boundary_here(self) -> Boundary:
        self.step_seconds = seconds = time.perf_counter() - self.step_began
        return Boundary(
            self.replica.now(), self.replica.mark_weights(False), [kept.copy(seconds) for kept in self.kept]
        )

    def planned_batches(
        self, steps: int, epoch: int, position: int
    ) -> Iterator[tuple[int, list[MicroBatch]]]:
        order = self.engine.order()
        for _ in range(steps):
            ids = order.ids(epoch, position)
            ids = ids if self.sample_ids is None else self.sample_ids[ids]
            yield epoch, deal(ids, self.batch_size, self.slices, self.local_slices)
            epoch, position = order.next(epoch, position)

    def begin_step(self) -> Step:
        """The engine says which samples a step has, except that it must be told of a stream's."""
        self.engine.enter("loading")
        batches = self.streams.take() if self.streams else None
        number, epoch, position, samples = self.engine.begin_step()
        self.step_began, self.replica.is_checked = time.perf_counter(), False
        if batches is None and (batches := next(self.batches, None)) is None:
            self.batches = self.loader.load(self.planned_batches(self.last_step - number, epoch, position))
            batches = next(self.batches)
        return Step(self, number, epoch, batches, samples)

    def next_step(self) -> Step | None:
        """Ends the step that has begun, and begins the next. Returns None when the run has ended."""
        if not self.is_open:
            return None
        try:
            if self.step is not None:
                self.end_step(self.step)
            while self.engine.has_steps_left():
                self.finish_loading()  # A rollback may have loaded a checkpoint.
                self.step = self.begin_step()
                if self.step._samples > 0:
                    self.engine.enter("forward")
                    return self.step
                self.end_step(self.step)  # This batch has made the run diverge before.
            code = self.engine.finish()
        except AgreedError:
            self.close()
            raise
        self.close(code)
        return None

    def end_step(self, step: Step) -> None:
        self.changes = self.replica.changes_outside_updates()
        self.boundary, self.stops, self.step = self.boundary_here(), step._stops, None
        if self.streams:
            self.streams.finish_step()
        evaluations = [list(line.items()) for line in step._evaluations]
        self.engine.end_step(step._lines(), evaluations, step._has_user_values, step._tokens)
        self.last_step, self.steps_taken = self.engine.last_step(), self.engine.steps_taken()

    def agree_on_next_step(self, stop: bool, save: bool) -> tuple[bool, bool, bool]:
        call = "a break out of the loop" if self.is_breaking else "the end of the step"
        arrivals = self.process.meet(call, (stop or self.is_breaking, save, self.stops, tuple(self.changes)))
        stops, saves, ends, changes = zip(*arrivals, strict=True)
        if any(slots or has_statistics for slots, _, has_statistics in changes):
            self.replica.follow(0, [Changes(*one) for one in changes])
            assert self.boundary is not None
            self.boundary = self.boundary._replace(moment=self.replica.now())
        return any(stops), any(saves), any(ends)

    def undo_step(self) -> None:
        self.go_back_to(self.boundary)

    def go_back_to(self, boundary: Boundary | None) -> None:
        assert boundary is not None
        changing = self.replica.changed_tensors()
        marks = zip(self.replica.weights, boundary.weights, self.replica.mark_weights(False), strict=True)
        if any(before != now and id(weight) not in changing for weight, before, now in marks):
            raise TrainingError("the script has written to the weights since the last step", FAILED)
        self.replica.go_back_to(boundary.moment, thorough=True)
        for kept, copy in zip(self.kept, boundary.kept, strict=True):
            kept.go_back_to(copy)

    def on_exit_from_loop(self, exception: type[BaseException] | None) -> None:
        """Is called when the script drops its iterator, with the exception that makes it do so, if any."""
        if not self.is_open or self.step is None:
            return
        self.engine.set_patient(True)
        if exception is None:
            try:
                self.break_out(self.step, None)
            except BaseException as error:
                report_and_exit(error)
        elif exception is GeneratorExit:
            # A wrapper such as tqdm hides whether this is a break, which only the script's end will show.
            self.replica.take_changes()
            self.replica.statistics.values = self.replica.statistics.read()
            self.at_exit_from_loop = self.boundary_here()

    def break_out(self, step: Step, as_left: Boundary | None) -> None:
        """Saves and stops. The step counts if it has made an update, and is undone otherwise. Collective."""
        self.is_breaking, obstacle = True, ""
        try:
            if not step._has_update or as_left is not None:
                self.go_back_to(as_left if step._has_update else self.boundary)
        except TrainingError as error:
            obstacle = str(error)
        if obstacle := max(self.process.meet("a break out of the loop", obstacle)):
            self.warn(
                f"the run will go on from its last checkpoint: {obstacle}; step.stop() ends a run in order"
            )
            return self.close()
        with self.closing_on_agreed_errors():
            self.end_step(step) if step._has_update else self.engine.cancel_step()
            self.engine.finish()
        self.close()

    def close_unfinished(self) -> None:
        """Saves what is finished of a run that the script has left, at its end or before another job.
        Collective."""
        if self.step is not None and self.at_exit_from_loop is not None:
            return self.break_out(self.step, self.at_exit_from_loop)
        self.process.meet("the end of the script, from within its loop")
        self.engine.save_unfinished_run()
        self.close()

    def describe_data(self, same_samples: bool) -> list[Any]:
        raise NotImplementedError

    def describe_split(
        self, loader: Loader, ids: torch.Tensor | None, digest: Callable[[], str], same_samples: bool | None
    ) -> Any:
        """`digest` covers all that the data set holds. `same_samples` is None for data that is not
        recorded."""
        contents = digest() if self.process.rank == 0 else ""
        if self.streams and loader is self.loader:
            self.streams.may_change = "data" in texts_of(self.settings, "allow_change")
            return engine().Data(len(loader), "", contents)
        folder = "" if same_samples is None else word_of(self.settings, "model_dir")
        traits, samples, batches = loader.survey(folder, bool(same_samples))
        if warning := warning_about(loader.about.name, traits, ids is not None and same_samples is None):
            self.warn(warning)
        return engine().Data(
            len(loader if ids is None else ids), f"{samples:08x}", f"{contents}{batches:08x}"
        )


class Steps:
    """This is what Job.steps() returns. Its length is the number of steps that are left."""

    def __init__(self, training: Training) -> None:
        self.training = training

    def __len__(self) -> int:
        if self.training.is_open and self.training.last_step == engine().UNKNOWN_COUNT:
            raise TypeError("the number of steps is not known yet; give train_steps")
        return self.training.last_step - self.training.steps_taken if self.training.is_open else 0

    def __next__(self) -> Step:
        if (step := self.training.next_step()) is None:
            raise StopIteration
        return step

    def __iter__(self) -> Iterator[Step]:
        if self.training.is_breaking:
            raise TrainingError("the loop over these steps has been left; a new Job goes on from there")
        return Loop(self.training)


class Loop(Steps):
    """This is one for-loop's iterator, which Python drops at a break or an exception."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.notice = engine().when_dropped(training.on_exit_from_loop)

    def __iter__(self) -> Iterator[Step]:
        return self
