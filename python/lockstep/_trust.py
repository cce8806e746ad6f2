"""Decides whether a graph is sure to train a model as its Python would."""

import contextlib
import io
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from lockstep._conventions import is_stock_loss
from lockstep._namespaces import reach_of
from lockstep._origins import is_users_code, module_name_of
from lockstep._recipe import Recipe, global_hooks, hooks_of, patches_under

# The tests hold these libraries' models to plain PyTorch, and an export checks each model again.
TRUSTED_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft")


def needs_python(recipe: Recipe) -> str | None:
    """Returns the argument that no graph can run, if there is one."""
    if recipe.callbacks:
        return "callbacks= run in the ranks"
    return "the optimizer is torch.optim's" if recipe.optimizer is not None else None


def metrics_use_the_model(recipe: Recipe) -> bool:
    """A graph's metrics run in a data process, where a copy of the model would keep its first weights."""
    parts = {id(part) for root in recipe.parts().values() for part in (*root.modules(), *root.parameters())}
    found = False

    class Search(cloudpickle.Pickler):
        """A pickler also looks into the objects of libraries, such as a pipeline's."""

        def persistent_id(self, value: Any) -> int | None:
            nonlocal found
            found |= id(value) in parts
            return 0 if found or isinstance(value, torch.Tensor | np.ndarray) else None

    search = Search(io.BytesIO())
    for value in reach_of({"metrics": recipe.source.metrics}).objects.values():
        with contextlib.suppress(Exception):  # What can't be pickled is reported when the call is stored.
            search.dump(value)
    return found


def doubts_about_class(kind: type) -> Iterator[str]:
    """A subclass that only has a constructor computes what its base does."""
    for base in kind.__mro__:
        if module_name_of(base).partition(".")[0] in (
            *TRUSTED_LIBRARIES,
            "builtins",
            "abc",
            "typing",
            "huggingface_hub",
        ):
            continue
        if any(
            callable(value) or isinstance(value, property)
            for name, value in vars(base).items()
            if name != "__init__"
        ):
            yield f"{base.__name__} is not a stock model of {', '.join(TRUSTED_LIBRARIES)}"


def doubts_about_module(name: str, module: nn.Module) -> Iterator[str]:
    yield from doubts_about_class(type(module))
    if getattr(module, "max_norm", None):
        yield f"{name} renormalises its weights in forward"
    if (
        getattr(module, "gradient_checkpointing", False) is True
        or getattr(module, "grad_checkpointing", False) is True
    ):
        yield f"{name} uses gradient checkpointing"
    if nn.utils.parametrize.is_parametrized(module) and any(True for _ in module.parametrizations.buffers()):
        yield f"{name} has a parametrization with state"
    if type(module).__module__.startswith("torchvision.models.detection"):
        yield f"{name} is a detector"


def doubts_about(recipe: Recipe) -> Iterator[str]:
    """Yields the reasons why a graph might differ. Only code that is known to be a pure function has none."""
    if recipe.loss is not None and not isinstance(recipe.loss, nn.Module) and not is_stock_loss(recipe.loss):
        yield "the loss is a function of your own"
    if metrics_use_the_model(recipe):
        yield "metrics use the model"
    for prefix, root in zip(("model", "loss"), recipe.parts().values(), strict=False):
        for name, module in root.named_modules(prefix=prefix):
            yield from doubts_about_module(name, module)
        yield from (
            f"{prefix}.{name} has a hook" for name, weight in root.named_parameters() if hooks_of(weight)
        )
    for path, value in reach_of(recipe.roots(None)).objects.items():
        is_function = isinstance(value, types.FunctionType) and is_users_code(value)
        if is_function or (
            callable(value) and not isinstance(value, nn.Module | type) and is_users_code(type(value))
        ):
            yield f"{path} is a function of your own"
    yield from (
        f"{getattr(owner, '__name__', owner)}.{name} has been replaced"
        for owner, name, _ in patches_under(recipe.model)
    )
    yield from ("all modules have a hook" for _ in global_hooks())
