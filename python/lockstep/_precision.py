"""Traces under autocast in such a way that one float32 graph serves every precision.

A model may read an activation's type, as in `x.to(query.dtype)`. An export keeps the answer and not the
question, so the model is traced under real autocast. Each mention of the 16-bit type then becomes float32,
and its node is marked. In a marked node, the trainer puts the type that its own autocast has.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep._transformers import NARROW_VALUES

NARROW_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
AUTOCAST_MARK = {"lockstep": "autocast_type"}  # worker/import/program.cpp reads this mark.
# CUDA's autocast computes these functions in float32, while the CPU's leaves them in 16 bits.
WIDE_ON_CUDA = {
    "__pow__", "__rdiv__", "__rpow__", "__rtruediv__", "acos", "asin", "cosh", "cosine_similarity", "cumprod",
    "cumsum", "dist", "erfinv", "exp", "expm1", "group_norm", "interpolate", "layer_norm", "log", "log10",
    "log1p", "log2", "log_softmax", "logsumexp", "norm", "normalize", "pow", "reciprocal", "renorm",
    "rms_norm", "rsqrt", "sinh", "softmax", "softmin", "softplus", "sum", "tan",
}  # fmt: skip
WIDENING = torch.ops.aten._autocast_to_full_precision.default  # No model calls this operator itself.


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def stored_type(model: nn.Module) -> torch.dtype:
    """Returns the type in which most of the weights came. A 16-bit base may have adapters in float32."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for parameter in model.parameters():
        sizes[NARROW_VALUES.get(parameter, parameter).dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def weight_type(model: nn.Module) -> torch.dtype:
    """Returns the type that the model computes in now, which is that of its trained weights if it has any."""
    weights = [p for p in model.parameters() if p.is_floating_point()]
    return next((p.dtype for p in [p for p in weights if p.requires_grad] or weights), torch.float32)


def expected_autocast(model: nn.Module, settings: Mapping[str, Any]) -> torch.dtype | None:
    """Returns the 16-bit type that a run with these settings is likely to use. The trainer decides."""
    default = torch.float16 if settings.get("amp") else stored_type(model)
    return NARROW_TYPES.get(type_name(settings.get("mixed_precision_dtype", default)))


@contextlib.contextmanager
def autocast_to(dtype: torch.dtype) -> Iterator[None]:
    """Turns autocast on for every device. Unlike torch.autocast, it also takes the weights' own type."""
    before = {
        name: (torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name in ("cpu", "cuda")
    }

    def apply(states: Mapping[str, tuple[bool, torch.dtype]]) -> None:
        for device, (enabled, target) in states.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, target)

    apply(dict.fromkeys(before, (True, dtype)))
    try:
        yield
    finally:
        apply(before)
        torch.clear_autocast_cache()


class AsOnCuda(TorchFunctionMode):
    """Shows a model that is traced on the CPU the float32 results that it would see on a GPU."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        is_wide = getattr(function, "__name__", "") in WIDE_ON_CUDA and kwargs.get("dtype") is None
        if (
            is_wide
            and torch.is_autocast_enabled("cpu")
            and getattr(result, "dtype", None) in NARROW_TYPES.values()
        ):
            return WIDENING(result, True, True)
        return result


def widen(program: ExportedProgram, narrow: torch.dtype) -> None:
    """Turns a program that was traced under autocast into a float32 one, and marks the changed nodes."""

    def wide_type(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == narrow else dtype

    def wide_tensor(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == narrow else tensor

    program.constants.update(tree_map_only(torch.Tensor, wide_tensor, dict(program.constants)))
    for part in (part for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=WIDENING):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
            if all(user.op != "output" for user in node.users):  # The signature names each output's node.
                node.replace_all_uses_with(node.args[0])
                part.graph.erase_node(node)
        for node in part.graph.nodes:
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(torch.Tensor, wide_tensor, node.meta["val"])
            if any(leaf is narrow for leaf in tree_leaves((node.args, node.kwargs))):
                node.args, node.kwargs = tree_map_only(torch.dtype, wide_type, (node.args, node.kwargs))
                node.meta["custom"] = AUTOCAST_MARK
        part.recompile()
