"""Lets any torch.optim optimizer take the place of the engine's update."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lockstep._errors import TrainingError


class TorchOptimizer:
    """Runs a torch.optim optimizer, and its scheduler, on gradients that the engine has summed and
    checked."""

    def __init__(self, modules: nn.Module, optimizer: Any, scheduler: Any, may_change: bool) -> None:
        """The optimizer and the scheduler are either given, or functions that make them."""
        weights = [weight for weight in modules.parameters() if weight.requires_grad]
        self.optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer(weights)
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise TrainingError(
                f"optimizer gave a {type(self.optimizer).__name__}, and no torch.optim.Optimizer"
            )
        self.scheduler = scheduler(self.optimizer) if callable(scheduler) else scheduler
        known = set(map(id, weights))
        for group in self.optimizer.param_groups:
            if strays := [p for p in group["params"] if p.requires_grad and id(p) not in known]:
                raise TrainingError(
                    f"the optimizer has a tensor of shape {list(strays[0].shape)} that the model lacks; put "
                    "all that it trains in one nn.ModuleList"
                )
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.follows_scores = isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        tables = (part for part in modules.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
        self.sparse = {id(table.weight) for table in tables if table.sparse}
        self.first_settings = self.describe()
        self.may_change = may_change

    def describe(self) -> str:
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.optimizer.param_groups
        ]
        schedule = [type(self.scheduler).__name__, self.scheduler.state_dict()] if self.scheduler else None
        return json.dumps(
            [type(self.optimizer).__name__, groups, schedule],
            default=lambda value: type(value).__name__,
            skipkeys=True,
        )

    def state_dict(self) -> dict[str, Any]:
        scheduler = self.scheduler.state_dict() if self.scheduler else None
        return {
            "settings": self.first_settings,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": scheduler,
            # An optimizer of the user's may count its steps in an attribute, which its state dict leaves out.
            "numbers": {
                name: value for name, value in vars(self.optimizer).items() if type(value) in (int, float)
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["settings"] == self.first_settings:
            self.optimizer.load_state_dict(state["optimizer"])
            vars(self.optimizer).update(state["numbers"])
            if self.scheduler:
                self.scheduler.load_state_dict(state["scheduler"])
            return
        if not self.may_change:
            raise TrainingError(
                f"the run has another optimizer or scheduler: {state['settings']}, and not "
                f"{self.first_settings}; choose a new model_dir, or pass allow_change='optimizer'"
            )
        # The stored options would replace the new ones, so only the moments and the step are taken.
        if json.loads(state["settings"])[0] == type(self.optimizer).__name__:
            self.optimizer.load_state_dict(
                self.optimizer.state_dict() | {"state": state["optimizer"]["state"]}
            )
        for _ in range(
            (state["scheduler"] or {}).get("last_epoch", 0)
            if self.scheduler and not self.follows_scores
            else 0
        ):
            self.scheduler.step()

    def rate(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr") or 0)

    def set_gradients(
        self, summed: Sequence[tuple[torch.Tensor, torch.Tensor | None]], factor: float
    ) -> None:
        for weight, gradient in summed:
            if gradient is not None:
                gradient = gradient if factor == 1 else gradient.mul_(factor)
                gradient = (torch.view_as_complex(gradient) if weight.is_complex() else gradient).to(
                    weight.dtype
                )
                gradient = gradient.to_sparse(1) if id(weight) in self.sparse else gradient
            weight.grad = gradient

    def step(self, closure: Callable[[], torch.Tensor]) -> None:
        self.optimizer.step(closure) if self.needs_closure else self.optimizer.step()
        if self.scheduler and not self.follows_scores:
            self.scheduler.step()
