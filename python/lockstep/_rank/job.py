"""Has lockstep.Job, under which a script runs its own loop."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from lockstep._conventions import as_parameters, has_float64, unwrapped
from lockstep._engine import engine
from lockstep._errors import AgreedError, DataError, TrainingError
from lockstep._fingerprints import data_digest
from lockstep._groups import with_patterns
from lockstep._loading.loaders import source_of
from lockstep._loading.sampling import Sampled
from lockstep._loading.source import Source
from lockstep._rank.collectives import offer_collectives
from lockstep._rank.evaluation import evaluate
from lockstep._rank.kept import Kept
from lockstep._rank.learner import Learner, apply_freeze, broadcastable
from lockstep._rank.loader import Loader, MicroBatch
from lockstep._rank.losses import LabelCounter, Sums, added, means_of, sums_of, terms_of
from lockstep._rank.process import Process, report_exceptions
from lockstep._rank.replica import Replica, SavedState
from lockstep._rank.script_state import CarriedState, ScriptObjects
from lockstep._rank.settings import (
    autocast_for,
    evaluation_batch_size,
    parse,
    refuse_beside_torch_optimizer,
    texts_of,
)
from lockstep._rank.step import Step
from lockstep._rank.torch_optimizer import TorchOptimizer
from lockstep._rank.training import Steps, Training
from lockstep._recipe import refuse_lone_scheduler
from lockstep._samples import Collate, Samples
from lockstep._state import PythonState

# These settings act on what fit does around its step, which a loop of one's own does itself.
ONLY_FOR_FIT = (
    "mode", "model", "task", "label_smoothing", "lora_alpha", "ema_decay", "validation_interval",
    "validation_steps", "validation_fraction", "best_checkpoint_eval_metric", "best_checkpoint_metric_comp",
    "early_stopping_patience", "target_accuracy",
)  # fmt: skip


class ScriptTraining(Training):
    epoch, sampler_digest = -1, ""

    def begin_step(self) -> Step:
        step, data = super().begin_step(), self.loader.source.train
        if isinstance(data, Sampled) and step.epoch != self.epoch:
            before, self.sampler_digest, self.epoch = (
                self.sampler_digest,
                data.digest_of_sampler(),
                step.epoch,
            )
            if before not in ("", self.sampler_digest):
                raise DataError(
                    "the loop has changed the sampler, but the epochs' orders come from the sampler as it "
                    "was given. Compute the change in its set_epoch(), or weight the loss instead"
                )
        return step

    def describe_data(self, same_samples: bool) -> list[Any]:
        # A script may stage its files anew at each start.
        digest = functools.partial(data_digest, self.loader.source.train, staged=True)
        return [self.describe_split(self.loader, None, digest, same_samples)]


class Job:
    """A Job trains modules in a loop that you write, on the ranks that trainrun, mpirun or srun has started,
    or on one rank under plain python. Every rank runs the script, and makes the same calls of the job.

    `settings` are the trainer's, as in `global_batch_size=128, epochs=3`. Those of an optimizer are the
    defaults of the learners. The same script with the same `model_dir` resumes.

    rank, world_size, device: this process's rank, the number of ranks, and where this one computes.
    """

    def __init__(self, **settings: Any) -> None:
        report_exceptions()
        if others := [name for name in ONLY_FOR_FIT if name in settings]:
            raise AgreedError(f"{others[0]} is a setting of fit; a loop of your own does that itself")
        if not isinstance(settings.get("optimizer", ""), str) or "lr_scheduler" in settings:
            raise AgreedError("give a torch.optim optimizer and its scheduler to job.learner()")
        folder = Path(
            settings.pop("model_dir", None) or Path("runs", Path(sys.argv[0]).stem.strip("-") or "job")
        )
        self._given = {"save_frozen": False} | settings | {"mode": "train", "model_dir": folder.absolute()}
        self._settings = self._parse({})
        self._process = Process.join(self._settings)
        offer_collectives(self._process)
        self.rank, self.world_size, self.device = self._process.rank, self._process.size, self._process.device
        self._learners: dict[Learner, dict[str, Any]] = {}  # Each learner has the settings that it was given.
        self._kept: dict[str, Kept] = {}
        self._training: Training | None = None

    def _parse(self, more: Mapping[str, Any]) -> Any:
        settings = parse({**self._given, **more})
        if settings.members > 1:
            raise AgreedError(
                "a list of values makes an array, which only fit trains; give each setting one value"
            )
        return settings

    def _check_is_early(self, call: str) -> None:
        if self._training is not None:
            raise TrainingError(f"{call} must come before steps(), which a job calls once for all its epochs")

    def learner(
        self,
        module: nn.Module | Iterable[nn.Parameter],
        *,
        optimizer: str | torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None = None,
        lr_scheduler: Any = None,
        name: str | None = None,
        **settings: Any,
    ) -> Learner:
        """Moves the module to the rank's device, gives it rank 0's weights, and returns it as a learner.

        `optimizer` is a name, with `settings` such as `lr` and `clip_norm`; or a torch.optim optimizer, or a
        function from the parameters to one. Such an optimizer may have an `lr_scheduler`, or a function from
        it to one, which steps after each update. With several learners, files and logs know each by its
        `name`.
        """
        self._check_is_early("learner()")
        if not isinstance(module, nn.Module):
            module = nn.ParameterList(as_parameters([module] if isinstance(module, torch.Tensor) else module))
        module = unwrapped(module).to(self.device)
        if others := sorted(settings.keys() - {"freeze", *engine().learner_flags()}):
            self._parse({others[0]: settings[others[0]]})  # This names the nearest setting to a misspelt one.
            raise AgreedError(f"{others[0]} is a setting of the whole run; give it to Job()")
        refuse_lone_scheduler(optimizer, lr_scheduler)
        is_named = optimizer is None or isinstance(optimizer, str)
        own = settings | ({"optimizer": optimizer} if isinstance(optimizer, str) else {})
        if "param_groups" in own:
            own["param_groups"] = with_patterns(own["param_groups"], module)
        parsed = self._parse(own)
        apply_freeze({"": module}, texts_of(parsed, "freeze"))
        optimizers = []
        if not is_named:
            refuse_beside_torch_optimizer(parse(own))
            may_change = "optimizer" in texts_of(parsed, "allow_change")
            optimizers.append(TorchOptimizer(module, optimizer, lr_scheduler, may_change))
            if optimizers[0].follows_scores:
                raise AgreedError("step a ReduceLROnPlateau yourself, and give it to job.keep()")
        learner = Learner(self._process, self._name_for(module, name), [{"": module}], parsed, optimizers)
        for other in self._learners:
            if not set(map(id, other.weights)).isdisjoint(map(id, learner.weights)):
                raise AgreedError(
                    f"{learner.name} and {other.name} share a parameter, but it can have only one learner"
                )
        self._process.meet(f"job.learner({learner.name})")
        self._process.engine.broadcast_where_different(broadcastable({"": module}))
        self._learners[learner] = own
        return learner

    def _name_for(self, module: nn.Module, given: str | None) -> str:
        taken = {learner.name for learner in self._learners}
        if given is not None and (given in taken or not re.fullmatch(r"\w+", given)):
            raise AgreedError(f"a learner's name must be one word that no other has, and not {given!r}")
        name = given or type(module).__name__.lower()
        return f"{name}{len(taken) + 1}" if name in taken else name

    def keep(self, **objects: Any) -> None:
        """Puts objects with state_dict() and load_state_dict() into the checkpoints. Their state must be the
        same on every rank, and steps() loads it on a resume."""
        self._check_is_early("keep()")
        self._kept |= {name: Kept(name, holder, self.device) for name, holder in objects.items()}

    def _loader(self, source: Source, settings: Any, split: str) -> Loader:
        collating = source.collated_by(lambda collate: collate or default_collate)
        return Loader(self._process, settings, collating, split, trains=split == "train")

    def _modules(self) -> list[nn.Module]:
        return [module for learner in self._learners for module in learner.modules()]

    def _script_objects(self) -> ScriptObjects:
        optimizers = [optimizer for learner in self._learners for optimizer in learner.optimizers]
        given = [
            *self._modules(),
            *(kept.holder for kept in self._kept.values()),
            *(part for optimizer in optimizers for part in (optimizer.optimizer, optimizer.scheduler)),
        ]
        return ScriptObjects(self._process, given)

    def _replica(self, batch_norms: Mapping[str, nn.Module]) -> Replica:
        """The buffers and attributes of a kept module, and of the script's other `batch_norms`, follow the
        same rules as a learner's. Their weights are saved with their state dicts."""
        roots = {learner.name: learner.modules()[0] for learner in self._learners}
        others = {
            f"kept {name}": one.holder
            for name, one in self._kept.items()
            if isinstance(one.holder, nn.Module)
        }
        others |= {f"the script's {path}": layer for path, layer in batch_norms.items()}
        weights = [weight for learner in self._learners for weight in learner.weights]
        unwatched = [weight for module in others.values() for weight in module.parameters()]
        return Replica(self._process, roots | others, weights, unwatched)

    def steps(
        self,
        data: Samples | Iterable[Any],
        collate_fn: Collate | None = None,
        sampler: Iterable[Any] | None = None,
    ) -> Steps:
        """Loads the run's last checkpoint, if it has one, and returns the steps that are left of all its
        epochs.

        `data` is a Dataset, a stream or a DataLoader, and `sampler` a torch Sampler or a weight for each
        sample. Saves, stops and resizes happen between two iterations. After a stop, the script exits with
        code 75.
        """
        self._check_is_early("a second call of steps()")
        if not (learners := list(self._learners)):
            raise AgreedError("steps() needs a learner; call job.learner(module) first")
        # A single learner's settings are the run's, so that params.yaml has them.
        own = self._learners[learners[0]] if len(learners) == 1 else {}
        dtype = self._given.get("dtype") or ("float64" if has_float64(*self._modules()) else None)
        source, given = source_of(data, None, collate_fn, sampler, self._given)
        settings = self._parse(
            given | own | {"dtype": dtype, "model": "+".join(learner.name for learner in learners)}
        )
        if all(learner.has_torch_optimizer for learner in learners):
            refuse_beside_torch_optimizer(self._settings)
        others = self._script_objects()
        replica = self._replica(others.batch_norms)
        training = ScriptTraining(
            self._process, settings, learners, replica, self._loader(source, settings, "train")
        )
        kept = {f"kept {name}": one for name, one in self._kept.items()}
        kept["optimizers"] = Kept("an optimizer", others.optimizers, self.device, must_agree=False)
        training.kept = list(kept.values())
        training.states |= kept
        training.states["norms"] = Kept("BatchNorm", others.batch_norms, self.device, must_agree=False)
        networks = PythonState(others.networks, replica.state.unwatched, replica.state.reach)
        training.states["networks"] = SavedState(self._process, networks)
        training.states["replaced"] = Kept("a network", others.replacements, self.device, must_agree=False)
        training.carried = CarriedState(self._process, replica.state.reach, training.warn)
        self._training = training
        training.open()
        return Steps(training)

    def evaluate(
        self, data: Samples | Iterable[Any], measure: Callable[[Any], Any], collate_fn: Collate | None = None
    ) -> dict[str, float]:
        """Returns the values of `measure(batch)` over the whole data set, on every rank, and logs them.

        `measure` gives a dict of means or (sum, count)s. The learners' modules are in evaluation mode
        meanwhile, and no gradients are computed.
        """
        source, given = source_of(None, data, collate_fn, None, self._given)
        training, loader = self._training, self._loader(source, self._settings, "eval")
        is_open = training is not None and training.is_open
        replica = training.replica if training is not None and is_open else self._replica({})
        autocast = autocast_for(self._process, self._settings)

        def compute(batch: MicroBatch) -> Sums:
            with autocast(), LabelCounter() as counter:
                result = measure(batch.data)
            return sums_of(terms_of(result, batch.rows, counter))

        size = given.get("eval_batch_size") or evaluation_batch_size(
            training.settings if training else self._settings
        )
        ids = torch.arange(len(loader))
        local = evaluate(self._process, replica, self._modules(), loader, ids, size, compute)
        scores = means_of(
            added(sums for of_rank in self._process.meet("job.evaluate()", local) for sums in of_rank)
        )
        self._process.engine.enter("forward" if is_open else "starting")
        if training is not None and training.step is not None:
            training.step._evaluations.append(scores)
        elif training is not None and not training.was_finished and self.rank == 0:
            engine().log_evaluation(str(self._given["model_dir"]), training.steps_taken, list(scores.items()))
        return scores
