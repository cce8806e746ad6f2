"""Runs fit's step, callbacks and evaluation in a rank."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lockstep._conventions import has_float64, is_stock_loss, scalars_in
from lockstep._engine import engine
from lockstep._errors import AgreedError, DataError, cause_of, raised_in
from lockstep._lora import set_alpha
from lockstep._metrics import call_metrics
from lockstep._predictions import predictions_in
from lockstep._rank.collectives import as_one_process
from lockstep._rank.evaluation import evaluate, in_evaluation_mode
from lockstep._rank.kept import Kept
from lockstep._rank.learner import Learner, apply_freeze
from lockstep._rank.loader import Loader, MicroBatch
from lockstep._rank.losses import LabelCounter, MeanWatcher, Sums, added, sums_of, terms_of
from lockstep._rank.process import Process, packed, unpacked
from lockstep._rank.replica import Description, Replica, SavedState
from lockstep._rank.scores import concatenated, line_of, measures, on_the_host
from lockstep._rank.settings import evaluation_batch_size, refuse_beside_torch_optimizer, texts_of, word_of
from lockstep._rank.step import Step
from lockstep._rank.torch_optimizer import TorchOptimizer
from lockstep._rank.training import Training
from lockstep._recipe import Recipe
from lockstep._samples import generator_states, keeping_generators, restore_generators
from lockstep._state import PythonState, Slot
from lockstep._supervised import Result, Supervised
from lockstep._transformers import in_training_mode
from lockstep._trees import map_tensors


def prepare(recipe: Recipe, member: int, process: Process, settings: Any) -> None:
    dtype = getattr(torch, word_of(settings, "dtype")) if converts(recipe, settings) else None
    for module in recipe.parts().values():
        module.to(process.device, dtype)
    if not in_training_mode(recipe.model):
        recipe.model.train()
    apply_freeze(recipe.parts(), texts_of(settings, "freeze"))
    if alphas := texts_of(settings, "lora_alpha"):
        set_alpha(recipe.model, float(alphas[member % len(alphas)]))


def converts(recipe: Recipe, settings: Any) -> bool:
    """Returns whether the `dtype` setting asks for another type than the model has."""
    return has_float64(recipe.model) != (word_of(settings, "dtype") == "float64")


def modules_in_evaluation_mode(model: nn.Module, prefix: str = "") -> Iterator[str]:
    for name, child in model.named_children():
        yield from (
            modules_in_evaluation_mode(child, f"{prefix}{name}.") if child.training else [prefix + name]
        )


def metrics_of(recipe: Recipe, parts: list[Any], is_trial: bool) -> dict[str, float]:
    """Empties `parts`, so that the metrics have the memory of one copy."""
    assert recipe.source.metrics is not None
    outputs, targets = concatenated(list(map(unpacked, parts)))
    parts.clear()
    return call_metrics(recipe.source.metrics, outputs, targets, is_trial)


class Fit(Training):
    counts_labels = True  # A batch without a label must change nothing.

    def __init__(self, process: Process, settings: Any, recipes: Sequence[Recipe]) -> None:
        """An array has a recipe for each member."""
        self.recipes, self.source = recipes, recipes[0].source
        is_converted = converts(recipes[0], settings)
        for member, recipe in enumerate(recipes):
            prepare(recipe, member, process, settings)
        task = word_of(settings, "task") if settings.given("task") else None
        smoothing = float(settings.text("label_smoothing"))
        self.calls = [
            Supervised(recipe.model, recipe.loss, task, smoothing, is_converted) for recipe in recipes
        ]
        allowed = texts_of(settings, "allow_change")
        if recipes[0].optimizer is not None:
            refuse_beside_torch_optimizer(settings)
        optimizers = [
            TorchOptimizer(
                nn.ModuleList(recipe.parts().values()),
                recipe.optimizer,
                recipe.lr_scheduler,
                "optimizer" in allowed,
            )
            for recipe in recipes
            if recipe.optimizer is not None
        ]
        learner = Learner(process, "model", [recipe.parts() for recipe in recipes], settings, optimizers)
        numbered = list(zip(range(len(recipes)) if len(recipes) > 1 else [None], recipes, strict=True))
        replica = Replica(
            process, {k: v for m, recipe in numbered for k, v in recipe.roots(m).items()}, learner.weights
        )
        super().__init__(
            process,
            settings,
            [learner],
            replica,
            Loader(process, settings, recipes[0].collating_source(), "train", trains=True),
        )

        roots = {
            name: root for member, recipe in numbered for name, root in recipe.callback_roots(member).items()
        }
        callbacks = PythonState(roots, replica.state.unwatched, replica.state.reach)
        self.states["callbacks"] = SavedState(process, callbacks)
        # The model or a callback may step an optimizer of its own, as an online probe does.
        self.kept = [
            Kept(path, value, process.device, must_agree=False)
            for path, value in callbacks.reach.objects.items()
            if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)
        ]
        self.states |= {f"kept {place}": kept for place, kept in enumerate(self.kept)}
        self.states["description"] = Description(
            replica.state, word_of(settings, "model_dir"), "model" in allowed or process.rank > 0
        )
        self.has_metrics = self.source.metrics is not None
        self.split_data(settings)
        if self.eval_loader is None and any(optimizer.follows_scores for optimizer in optimizers):
            raise AgreedError("ReduceLROnPlateau needs eval_data, or a validation_fraction")
        self.couples_samples: bool | None = None if recipes[0].loss is not None else False
        self.needs_gradients = False  # The model computes gradients within its forward, in evaluation too.

    def split_data(self, settings: Any) -> None:
        self.eval_loader: Loader | None = None
        if word_of(settings, "mode") == "train":
            return
        fraction, seed = float(settings.text("validation_fraction")), int(settings.text("split_seed"))
        source = self.loader.source
        if not fraction and source.eval is None:
            raise DataError("there is no evaluation data; pass eval_data, or a validation_fraction")
        self.eval_loader = Loader(self.process, settings, source, "train" if fraction else "eval")
        self.eval_ids = torch.arange(len(self.eval_loader))
        if fraction:
            self.sample_ids, self.eval_ids = (
                torch.tensor(engine().held_out_ids(len(self.loader), held, fraction, seed))
                for held in (False, True)
            )

    def describe_data(self, same_samples: bool) -> list[Any]:
        if self.process.rank == 0:
            self.source.take_digests(staged=True)
        described = [
            self.describe_split(
                self.loader, self.sample_ids, lambda: self.source.training_digest, same_samples
            )
        ]
        if self.eval_loader is not None:
            described.append(
                self.describe_split(
                    self.eval_loader, self.eval_ids, lambda: self.source.evaluation_digest, None
                )
            )
        return described

    def explain(self) -> None:
        settings, optimizers = self.settings, self.learners[0].optimizers
        rule = (
            type(optimizers[0].optimizer).__name__
            if optimizers
            else f"{word_of(settings, 'optimizer')} at a rate of {', '.join(texts_of(settings, 'lr'))}"
        )
        engine().info(f"the optimizer is {rule}")
        if loose := [name for name, weight in self.recipes[0].loose_weights.items() if weight.requires_grad]:
            engine().info(f"the loss function's parameters are trained too: {', '.join(loose)}")
        trained = set(map(id, self.learners[0].weights))
        for path, value in self.replica.state.reach.objects.items():
            if isinstance(value, nn.Parameter) and value.requires_grad and id(value) not in trained:
                self.warn(f"{path} is not trained, since it is no parameter of the model or of a loss module")
                break
        if kept := list(modules_in_evaluation_mode(self.recipes[0].model)):
            more = f" and {len(kept) - 3} more" * (len(kept) > 3)
            engine().info(
                f"{', '.join(kept[:3])}{more} will stay in evaluation mode, unless you call model.train() "
                "first"
            )

    def run(self, after_step: Callable[[], None] = lambda: None) -> None:
        self.open()
        if self.is_open:
            self.explain()
        while (step := self.next_step()) is not None:
            after_step()
            with as_one_process():
                self.train(step)
            for step.member, recipe in enumerate(self.recipes):
                for callback in recipe.callbacks:
                    callback(step, recipe.model)
        after_step()

    def call(self, member: int, batch: Any) -> Result:
        supervised = self.calls[member]
        if supervised.model.training in supervised.ways:
            return supervised(batch)
        # The trials have a state of their own, since the replica must still find what the last of them
        # changes.
        state = PythonState(self.recipes[member].roots(None), set(map(id, self.learners[0].weights)))
        generators = generator_states()

        def undo() -> None:
            state.restore(state.first, thorough=True)
            restore_generators(generators)

        result = supervised.choose_way(batch, undo, self.warn if member == 0 else lambda _: None)
        self.recipes[member].refuse_stray_weights(result.terms.get("loss"))
        return result

    def outputs(self, member: int, batch: Any) -> tuple[Any, Any]:
        supervised = self.calls[member]
        if (way := supervised.ways.get(supervised.model.training)) is None:  # This rank has had no batch yet.
            return self.call(member, batch)[:2]
        output, arguments = supervised.run(batch, way)
        return output, arguments.target

    def terms_from(self, member: int, outputs: tuple[Any, Any]) -> dict[str, Any]:
        return self.calls[member].terms(*outputs)

    def train(self, step: Step) -> None:
        members, learners, batches = range(self.members), self.learners, step._batches
        if self.couples_samples is None and step._samples > self.batch_size:
            self.couples_samples = self.loss_couples_samples(step)
        if not self.couples_samples or step._samples <= self.batch_size:
            forwards = [lambda batch, member=member: self.call(member, batch).terms for member in members]
            step._update(learners, batches, forwards, None)
            return
        step._update(
            learners,
            batches,
            [functools.partial(self.outputs, member) for member in members],
            [functools.partial(self.terms_from, member) for member in members],
        )

    def loss_couples_samples(self, step: Step) -> bool:
        """Returns whether `loss` must see the whole global batch. It need not if it is known to add up over
        the samples, and can't if it builds on scalars that the model has computed for each micro-batch.
        Collective."""

        def examine(member: int, batch: Any) -> tuple[bool, bool]:
            with MeanWatcher() as watcher:
                result = self.call(member, batch)
            adds_up = isinstance(result.terms["loss"], tuple | list) or watcher.has_made(result.terms["loss"])
            return adds_up, bool(scalars_in(result.output))

        if is_stock_loss(loss := self.recipes[0].loss) and getattr(loss, "reduction", "mean") != "sum":
            return False
        found = step._survey(
            self.learners,
            step._batches,
            [functools.partial(examine, member) for member in range(self.members)],
        )[0]
        if all(adds_up or has_scalars for adds_up, has_scalars in found):
            return False
        engine().info(
            "loss= may couple the samples, so it gets the outputs of the whole global batch, and forward "
            "runs twice. One that returns (sum, count) is computed for each micro-batch"
        )
        return True

    def loss_reads_any(self, changed: Collection[Slot], losses: Sequence[Any]) -> bool:
        if name := self.first_reached(changed, [recipe.loss for recipe in self.recipes]):
            self.couples_samples = False
            self.warn(f"loss= is computed for each micro-batch, since it can read {name}, which forward sets")
        return name is not None

    def give_up_whole_batch(self, error: Exception) -> None:
        self.couples_samples = False
        self.warn(
            "loss= is computed for each micro-batch, since it can't take their outputs joined along the "
            f"first dimension: {cause_of(error)}"
        )

    def measure(self, member: int, batch: MicroBatch) -> tuple[Sums, Any]:
        """Returns the micro-batch's sums, and what the user's metrics need of it."""
        with (
            self.autocast(),
            as_one_process(),
            torch.set_grad_enabled(self.needs_gradients),
            LabelCounter(keeps=True) as counter,
        ):
            result = self.call(member, batch.data)
        sums = sums_of(terms_of(result.terms, batch.rows, counter)) | measures(
            self.calls[member], result, counter
        )
        if not self.has_metrics:
            return sums, None
        if (predictions := predictions_in(result.output)) is None:
            raise DataError("metrics need the model's outputs, but it returns only its loss")
        if (preprocess := self.recipes[member].preprocess) is not None:
            predictions = preprocess(predictions, result.target)
        return sums, packed(on_the_host((predictions, result.target)))

    def measure_members(self, batch: MicroBatch) -> list[tuple[Sums, Any]]:
        def copy() -> MicroBatch:  # A model may write to its inputs.
            return batch._replace(data=map_tensors(torch.clone, batch.data))

        try:
            return [self.measure(member, copy()) for member in range(self.members)]
        except RuntimeError as error:
            if self.needs_gradients or "require grad" not in str(error):
                raise
        self.needs_gradients = True
        return self.measure_members(batch)

    def evaluate(self, samples: int, is_trial: bool) -> list[Any] | None:
        assert self.eval_loader is not None
        self.finish_loading()
        settings, ids = self.engine.run_settings(), self.eval_ids
        if 0 < samples < len(ids):
            ids = ids[engine().held_out_ids(len(ids), True, samples / len(ids), 0)]
        size = evaluation_batch_size(settings)
        learner, start = self.learners[0], self.replica.now()
        with learner.averaged():
            local = evaluate(
                self.process,
                self.replica,
                learner.modules(),
                self.eval_loader,
                ids,
                size,
                self.measure_members,
                self.engine.stop_wanted,
            )
            if local is None:
                return None
            sums = self.process.meet(
                "the scores of an evaluation", [[one for one, _ in batch] for batch in local]
            )
            lines = [
                line_of(added(batch[member] for of_rank in sums for batch in of_rank), len(ids))
                for member in range(self.members)
            ]
            kept = [[batch[member][1] for batch in local] for member in range(self.members)]
            del local
            values = self.users_metrics(kept, is_trial)
        if is_trial:
            self.replica.go_back_to(start)
        scores = [
            engine().Scores(list((line | more).items()), main)
            for (line, main), more in zip(lines, values, strict=True)
        ]
        if not is_trial:
            self.follow_scores(
                settings, [(line | more, main) for (line, main), more in zip(lines, values, strict=True)]
            )
        return scores

    def follow_scores(self, settings: Any, lines: list[tuple[dict[str, float], str]]) -> None:
        chosen = word_of(settings, "best_checkpoint_eval_metric")
        is_ranked = (
            self.members > 1
            or settings.text("early_stopping_patience") != "0"
            or word_of(settings, "lr_scheduler_type") == "plateau"
        )
        if is_ranked and not (chosen or lines[0][1]):
            raise AgreedError(
                "the model has no loss in evaluation; name one of the metrics as best_checkpoint_eval_metric"
            )
        for optimizer, (line, _) in zip(self.learners[0].optimizers, lines, strict=False):
            if optimizer.follows_scores:
                optimizer.scheduler.step(line[chosen or "loss"])

    def users_metrics(self, kept: list[list[Any]], is_trial: bool) -> list[dict[str, float]]:
        """Calls the metrics on rank 0, where they see the weights that are being evaluated. Collective."""
        if not self.has_metrics:
            return [{} for _ in kept]
        kept = [self.process.gather("the outputs for the metrics", parts) for parts in kept]
        outcome: Any = None
        if self.process.rank == 0:
            start = self.replica.now()
            try:
                # Work in this phase has io_timeout, as metrics on a data process do.
                self.engine.enter("starting")
                with (
                    keeping_generators(),
                    as_one_process(),
                    in_evaluation_mode(self.learners[0].modules()),
                    torch.no_grad(),
                ):
                    outcome = [
                        metrics_of(recipe, parts, is_trial)
                        for recipe, parts in zip(self.recipes, kept, strict=True)
                    ]
            except Exception as error:
                outcome = str(raised_in("the metrics function", error))
            self.replica.go_back_to(start)  # The other ranks have not made these calls.
        outcome = self.process.meet("the metrics", outcome)[0]
        if isinstance(outcome, str):
            raise AgreedError(outcome)
        return outcome
