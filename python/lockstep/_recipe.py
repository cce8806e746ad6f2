"""Has what one call of fit or predict is to run as Python, and sends that to the ranks that it starts."""

import argparse
import contextvars
import copyreg
import dataclasses
import enum
import functools
import io
import os
import pickle
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch
from torch import nn

from lockstep._conventions import Loss, unwrapped
from lockstep._errors import DataError, TrainingError
from lockstep._namespaces import CONTAINERS, PLAIN, Reach, items_of, reach_of
from lockstep._origins import is_library_module, is_users_code
from lockstep._run import LOSS_PREFIX
from lockstep._transformers import register_outputs
from lockstep._trees import tensors_in
from lockstep._worker import Source

TENSOR_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}

Assignment = tuple[Any, str, Any]  # An assignment gives an object's attribute a value.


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

    def check(self) -> None:
        refuse_lone_scheduler(self.optimizer, self.lr_scheduler)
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


def hooks_of(tensor: torch.Tensor) -> dict[str, list[Any]]:
    """Returns the tensor's gradient hooks, by the method that registers them."""
    return {
        method: list(hooks.values())
        for name, method in TENSOR_HOOKS.items()
        if (hooks := getattr(tensor, name))
    }


def register_hooks(tensor: torch.Tensor, hooks: dict[str, list[Any]]) -> None:
    was_trained = tensor.requires_grad
    for method, functions in hooks.items():
        for function in functions:
            getattr(tensor.requires_grad_(), method)(function)
    tensor.requires_grad_(was_trained)


def load_scripted(archive: bytes) -> nn.Module:
    return unwrapped(torch.jit.load(io.BytesIO(archive)))


class Pickler(cloudpickle.Pickler):
    """Also keeps a tensor's hooks, which PyTorch drops, and takes the parametrized and scripted modules that
    it refuses."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_leaf and (hooks := hooks_of(value)):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "backward hook")
                return (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), hooks, None, None, register_hooks)
        if isinstance(value, nn.Module) and nn.utils.parametrize.is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        if isinstance(value, torch.jit.ScriptModule):
            return load_scripted, (value.save_to_buffer(),)
        if name := name_of_context(value):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


def name_of_context(value: Any) -> str | None:
    """Returns the name of a module's global that wraps a ContextVar, as the one that Transformers' hooks
    write to does. The rank must use its own, and no copy."""
    home = sys.modules.get(type(value).__module__)
    fields = vars(value).values() if home and type(value).__dictoffset__ else ()
    if not any(type(field) is contextvars.ContextVar for field in fields) or home is None:
        return None
    return next((f"{home.__name__}:{name}" for name, one in vars(home).items() if one is value), None)


def patches_under(model: nn.Module) -> Iterator[Assignment]:
    """Yields the user's functions that have replaced a library's in the model's classes or their modules."""
    classes = {base for part in model.modules() for base in type(part).__mro__ if not is_users_code(base)}
    homes = {sys.modules.get(base.__module__) for base in classes} - {None}
    for owner in (*classes, *homes, torch, nn.functional):
        for name, value in list(vars(owner).items()):
            if isinstance(value, types.FunctionType | type) and is_users_code(value):
                yield owner, name, value


def global_hooks() -> Iterator[Assignment]:
    home = nn.modules.module
    return (
        (home, name, value) for name, value in vars(home).items() if name.startswith("_global_") and value
    )


def is_setting(value: Any) -> bool:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if type(value) in (dict, list, tuple):
        items = [item for _, item in items_of(value)]
        return len(items) == len(value) and all(isinstance(item, PLAIN) for item in (*items, *value))
    return isinstance(value, PLAIN)


def module_settings() -> dict[str, bytes]:
    """Returns the plain values in the user's modules and their classes, which the script may have assigned.

    Each module has a pickle of its own, since reading one imports the classes of its values, and a rank may
    be unable to import a module that it does not need.
    """
    settings = {}
    for name, module in list(sys.modules.items()):
        if name != "__main__" and getattr(module, "__file__", None) and not is_library_module(name):
            classes = {
                f"{k}.": v for k, v in vars(module).items() if isinstance(v, type) and v.__module__ == name
            }
            values = {
                prefix + key: value
                for prefix, owner in ({"": module} | classes).items()
                for key, value in vars(owner).items()
                if not key.startswith("_") and is_setting(value)
            }
            settings[name] = cloudpickle.dumps(values)
    return settings


def assign_module_settings(settings: dict[str, bytes]) -> None:
    for name in settings.keys() & sys.modules.keys():
        for path, value in pickle.loads(settings[name]).items():
            *outer, key = path.split(".")
            owner = getattr(sys.modules[name], outer[0], None) if outer else sys.modules[name]
            if owner is not None and not isinstance(owner, enum.EnumMeta):  # An enum's members are fixed.
                setattr(owner, key, value)


def write(contents: Any, file: IO[bytes]) -> None:
    # Unlike pickle, torch.save writes a tensor once for all its views, and the file can be mapped.
    pickling = types.SimpleNamespace(Pickler=Pickler, __name__=__name__)
    try:
        torch.save(contents, file, pickling, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError) as error:
        raise DataError(
            f"the data or the model can't be sent to other processes: {error}. Open files and connections in "
            "__getitem__, not in __init__; or start the script with trainrun, which pickles nothing"
        ) from error


def store(contents: Any, path: Path) -> None:
    """Writes a file that only its owner can read."""
    path.unlink(missing_ok=True)  # An earlier copy may have the file mapped.
    try:
        with open(path, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
            write(contents, file)
    except RuntimeError as error:  # PyTorch's writer hides why a write has failed.
        if not isinstance(error.__context__, OSError):
            raise
        raise DataError(
            f"cannot write the data into {path.parent.parent}: {error.__context__.strerror}"
        ) from None


def store_recipe(recipe: Recipe, path: Path) -> None:
    """Also stores what the script has changed in this process that a pickle of the objects would leave
    behind."""
    assignments = [*patches_under(recipe.model), *global_hooks()]
    store((recipe, assignments, module_settings(), torch.get_default_dtype()), path)


def load_recipe(path: Path, device: torch.device) -> Recipe:
    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    recipe, assignments, settings, dtype = torch.load(path, place, weights_only=False, mmap=True)
    torch.set_default_dtype(dtype)
    assign_module_settings(settings)
    for owner, name, value in assignments:
        setattr(owner, name, value)
    reach = reach_of(recipe.roots(None) | recipe.callback_roots(None))
    for module in (value for value in reach.objects.values() if isinstance(value, nn.Module)):
        register_outputs(module)
    return recipe
