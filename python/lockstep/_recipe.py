"""Has what one call of fit or predict is to run as Python, and sends that to the ranks that it starts."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep._collator import Collator
from lockstep._conventions import Loss
from lockstep._errors import DataError, TrainingError
from lockstep._loading.source import Source
from lockstep._namespaces import CONTAINERS, Reach, items_of, reach_of
from lockstep._pickling import load, store
from lockstep._run import LOSS_PREFIX
from lockstep._transformers import register_outputs
from lockstep._trees import tensors_in


@dataclasses.dataclass
class Recipe:
    """One pickle holds it all, so that a callback, a loss or the metrics that name the model get the
    rank's."""

    model: nn.Module
    source: Source
    loss: Loss | None = None
    callbacks: Sequence[Callable[..., object]] = ()
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    lr_scheduler: Callable[..., Any] | None = None
    # This makes a micro-batch's outputs smaller for the metrics.
    preprocess: Callable[[Any, Any], Any] | None = None

    def check(self) -> None:
        refuse_lone_scheduler(self.optimizer, self.lr_scheduler)
        if self.preprocess is not None and self.source.metrics is None:
            raise TrainingError("preprocess_logits_for_metrics has no effect without metrics")
        for name, value in (("optimizer", self.optimizer), ("lr_scheduler", self.lr_scheduler)):
            if value is not None and not callable(value):
                raise TrainingError(
                    f"{name} takes a function that makes one, and not this {type(value).__name__}, since "
                    "each rank needs its own: optimizer=lambda weights: torch.optim.AdamW(weights), "
                    "lr_scheduler=lambda optimizer: ..."
                )
        if odd := [callback for callback in self.callbacks if not callable(callback)]:
            raise TrainingError(
                f"a callback is a function of (step, model), and not a {type(odd[0]).__name__}"
            )

    def collating_source(self) -> Source:
        return self.source.collated_by(functools.partial(Collator.of, self.model))

    def loss_module(self) -> nn.Module | None:
        loss = self.loss.func if isinstance(self.loss, functools.partial) else self.loss
        owner = getattr(loss, "__self__", loss)
        return owner if isinstance(owner, nn.Module) else None

    def reach_of_loss(self) -> Reach:
        """The namespaces are those that the loss reaches and the model does not."""
        return reach_of({"loss": self.loss}, reach_of({"model": self.model}))

    @functools.cached_property
    def loose_weights(self) -> nn.ParameterDict:
        """These are the parameters that a loss function names and no module has, such as a temperature."""
        reach = self.reach_of_loss() if self.loss is not None else Reach()
        modules = [value for value in reach.objects.values() if isinstance(value, nn.Module)]
        owned = {id(weight) for module in modules for weight in module.parameters(recurse=False)}
        return nn.ParameterDict(
            (f"{namespace.path}.{key}".replace(".", "_"), value)
            for namespace in reach.namespaces
            for key, value in namespace.entries.items()
            if isinstance(value, nn.Parameter) and id(value) not in owned
        )

    def parts(self) -> dict[str, nn.Module]:
        """Returns the modules that are trained, by the prefix of their tensors' names."""
        if (of_loss := self.loss_module()) is None and not self.loose_weights:
            return {"": self.model}
        return {"": self.model, LOSS_PREFIX: self.loose_weights if of_loss is None else of_loss}

    def refuse_stray_weights(self, loss: Any) -> None:
        """Raises if the value of a loss function has gradients for a module that the function only names.
        That may be a head to train, or a fixed network that compares images."""
        if self.loss is None:
            return
        trained = {id(weight) for part in self.parts().values() for weight in part.parameters()}
        leaves = {id(leaf) for tensor in tensors_in(loss) for leaf in leaves_of(tensor)} - trained
        for namespace in self.reach_of_loss().namespaces if leaves else ():
            for key, value in namespace.entries.items():
                items = [item for _, item in items_of(value)] if isinstance(value, CONTAINERS) else [value]
                if not leaves.isdisjoint(map(id, items)):
                    raise DataError(
                        f"{namespace.path}.{key} gets a gradient, but it is not clear that it is to be "
                        "trained. If it is, make the loss an nn.Module that holds it; if not, call "
                        "requires_grad_(False) on it"
                    )

    def roots(self, member: int | None) -> dict[str, Any]:
        """Returns the objects whose Python state belongs to the model. `member` is None outside an array."""
        suffix = "" if member is None else f"[{member}]"
        module = self.loss_module()
        return {f"model{suffix}": self.model, f"loss{suffix}": self.loss if module is None else module}

    def callback_roots(self, member: int | None) -> dict[str, Any]:
        return {"callbacks" + ("" if member is None else f"[{member}]"): tuple(self.callbacks)}


def leaves_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the tensors to which a backward pass from this one would give a gradient."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def refuse_lone_scheduler(optimizer: Any, scheduler: Any) -> None:
    if scheduler is not None and (optimizer is None or isinstance(optimizer, str)):
        raise TrainingError(
            "lr_scheduler needs a torch.optim optimizer, as in optimizer=lambda weights: "
            "torch.optim.AdamW(weights); Lockstep's own optimizers take lr_scheduler_type"
        )


def store_recipe(recipe: Recipe, path: Path) -> None:
    store(recipe, path, nn.ModuleList(recipe.parts().values()))


def load_recipe(path: Path, device: torch.device) -> Recipe:
    recipe: Recipe = load(path, device)
    reach = reach_of(recipe.roots(None) | recipe.callback_roots(None))
    for module in (value for value in reach.objects.values() if isinstance(value, nn.Module)):
        register_outputs(module)
    return recipe
