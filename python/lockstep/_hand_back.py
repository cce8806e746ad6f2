"""Gives the caller's objects what a run has made of their copies: the weights, and the Python state."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from lockstep._conventions import named_tensors
from lockstep._lora import set_alpha
from lockstep._recipe import Recipe
from lockstep._run import Run
from lockstep._snapshots import overwrite
from lockstep._state import PythonState

States = Mapping[str, tuple[str, Mapping[str, torch.Tensor]]]


@contextlib.contextmanager
def keeping_modes(recipe: Recipe) -> Iterator[None]:
    """Hands each module back in the mode that it came in, and each parameter as trainable as it was."""
    modes = [(module, module.training) for part in recipe.parts().values() for module in part.modules()]
    flags = [
        (weight, weight.requires_grad) for part in recipe.parts().values() for weight in part.parameters()
    ]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for weight, is_trained in flags:
            weight.requires_grad = is_trained


def stored_states(run: Run) -> States:
    """Returns the Python state of the run's last checkpoint, as worker/checkpoint/state_file.cpp writes
    it."""
    from safetensors import safe_open

    last = max(
        run.path.glob("checkpoints/step-*[0-9]"), key=lambda path: int(path.name.removeprefix("step-"))
    )
    with safe_open(last / "state.safetensors", "pt") as file:
        keys = [key.partition("/") for key in file.keys()]  # noqa: SIM118
        return {
            name: (
                file.metadata()[f"state.{name}"],
                {key[2]: file.get_tensor("".join(key)) for key in keys if key[0] == name},
            )
            for name in ("modules", "callbacks")
        }


def hand_back(recipe: Recipe, run: Run, states: States, tensors: Mapping[str, torch.Tensor]) -> None:
    """A model that trains 16-bit weights becomes all float32, since rounding would lose much of an update,
    and a model of two types would not run."""
    if any(p.requires_grad and p.element_size() == 2 for p in recipe.model.parameters()):
        recipe.model.float()
    device = next((p.device for p in recipe.model.parameters()), torch.device("cpu"))
    if states:  # The state comes first, since it may add or replace buffers.
        modules = PythonState(recipe.roots(run.member), watches=False)
        callbacks = PythonState(recipe.callback_roots(run.member), known=modules.reach, watches=False)
        modules.apply(*states["modules"], device)
        callbacks.apply(*states["callbacks"], device)
    with torch.no_grad():
        for name, tensor in named_tensors(recipe.parts()).items():
            if (values := tensors.get(name)) is None:
                continue
            if tensor.is_complex():  # A file aligns its tensors to 8 bytes, and complex128 needs 16.
                values = torch.view_as_complex(values.clone())
            if tensor.shape != values.shape:
                overwrite(tensor, values)
            elif 0 not in tensor.stride() or tensor.numel() < 2:  # An expanded buffer can't be written to.
                tensor.copy_(values)
    if (alpha := run.lora_alpha) is not None:
        set_alpha(recipe.model, alpha)
