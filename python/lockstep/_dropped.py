"""Refuses, by name, whatever an export would drop from a model without a word."""

from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.export import ExportedProgram

from lockstep._errors import ExportError
from lockstep._pickling import global_hooks, hooks_of
from lockstep._snapshots import has_values
from lockstep._state import PythonState
from lockstep._trainable import Tensors, Trainable, in_mode, keeping_state, leaving_no_trace, with_rows
from lockstep._transformers import host_randomness

REMEDY = "lockstep.fit and lockstep.Job run such a model as it is"


def shown(name: str) -> str:
    return name.removeprefix("model.").removeprefix("model.").replace("lockstep_loss", "loss")


def refuse_hooks(module: Trainable) -> None:
    """An export runs forward hooks while it traces, but keeps no hook of backward."""
    hooked = [name for name, weight in module.named_parameters() if hooks_of(weight)]
    hooked += [
        name for name, part in module.named_modules() if part._backward_hooks or part._backward_pre_hooks
    ]
    hooked += ["every module" for _, name, _ in global_hooks() if "backward" in name and "hooks" in name]
    if hooked:
        raise ExportError(f"a graph would drop the gradient hook on '{shown(hooked[0])}'; {REMEDY}")


class HookFinder(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.register_hook:
            raise ExportError(
                f"a graph would drop the gradient hook that forward puts on an activation; {REMEDY}"
            )
        return function(*args, **kwargs or {})


def refuse_changed_state(module: Trainable, batch: Tensors) -> None:
    """A graph keeps a buffer that forward writes to in place, and no other change."""
    if remedies := host_randomness(module):
        raise ExportError(
            "the model skips layers or masks its input by random numbers that Python reads, and an export "
            f"can't; pass {', '.join(remedies)} to from_pretrained"
        )
    roots = {"model": module.model, "loss": module.lockstep_loss}
    with keeping_state(module), in_mode(module, training=True), leaving_no_trace(module), torch.enable_grad():
        state = PythonState(roots)
        buffers = {id(buffer): buffer._version for buffer in module.buffers()}
        statistics = {
            id(b)
            for part in module.modules()
            if isinstance(part, nn.modules.batchnorm._NormBase)
            for b in part.buffers()
        }
        try:
            # No backward follows, so autograd need keep nothing.
            with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)), HookFinder():
                module(*with_rows(batch, 2))
            changes = sorted(state.take_changes(thorough=True))
            values: list[Any] = [state.namespaces[index].entries.get(key) for index, key in changes]
            names = [
                state.name_of(slot)
                for slot, value in zip(changes, values, strict=True)
                if id(value) not in statistics
                and not (id(value) in buffers and value._version != buffers[id(value)])
                and "cache" not in slot[1]
            ]
        finally:
            state.restore(state.first)
    if names := [*names, *state.iterators()]:
        raise ExportError(
            f"forward changes '{shown(names[0])}', which a graph would keep as it is now; {REMEDY}"
        )


def refuse_lost_tensors(module: Trainable, program: ExportedProgram) -> None:
    weights = {
        weight.data_ptr(): name
        for name, weight in module.named_parameters()
        if weight.requires_grad and weight.numel()
    }
    for constant in program.constants.values():
        if isinstance(constant, torch.Tensor) and has_values(constant) and constant.data_ptr() in weights:
            raise ExportError(
                f"'{shown(weights[constant.data_ptr()])}' is also read from outside its module, as from a "
                f"list, and a graph would take that for a constant; {REMEDY}"
            )
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    for name, node in zip(module.input_names, inputs, strict=True):
        if not node.users:
            raise ExportError(f"nothing in the model reads its input '{name}'; leave that out of the example")
