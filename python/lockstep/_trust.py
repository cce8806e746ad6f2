"""Decides whether a graph is sure to train a model as its Python would."""

import contextlib
import io
import types
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from lockstep._conventions import is_stock_loss
from lockstep._loading.fetcher import reads_batches
from lockstep._loading.sampling import CollateWhole, Sampled, epoch_followers
from lockstep._namespaces import reach_of
from lockstep._origins import is_users_code, module_name_of
from lockstep._pickling import global_hooks, hooks_of, patches_under
from lockstep._recipe import Recipe
from lockstep._samples import is_stream

# The tests hold these libraries' models to plain PyTorch, and an export checks each model again.
TRUSTED_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft")


def needs_python(recipe: Recipe, settings: Mapping[str, Any]) -> str | None:
    """Returns the argument that no graph can run, if there is one."""
    needs = {
        "callbacks= run in the ranks": recipe.callbacks,
        "the optimizer is torch.optim's": recipe.optimizer is not None,
        "the data is a stream": is_stream(recipe.source.train),
        "the DataLoader's batches are its own": isinstance(recipe.source.collate_fn, CollateWhole),
        "train_tokens counts labels in the ranks": settings.get("train_tokens"),
        "evaluation has a collate_fn of its own": recipe.source.eval_collate_fn is not None,
        "preprocess_logits_for_metrics runs in the ranks": recipe.preprocess is not None,
    }
    return next((need for need, holds in needs.items() if holds), None)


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
    for data in (one.data if isinstance(one, Sampled) else one for one in recipe.source.splits().values()):
        if epoch_followers(data):
            yield "the data's set_epoch() may change its shapes"
        if is_users_code(type(data)) and reads_batches(data):
            yield "the data's __getitems__ may make batches of any form"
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
