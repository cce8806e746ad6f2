"""Traces a block with its gradient, and cuts that into a forward and a backward graph over tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._inductor.lowering  # which the partitioner takes for imported
from torch import fx
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table


@dataclass
class Partition:
    forward: fx.GraphModule  # Forward maps the block's arguments to its outputs, then saved values.
    backward: fx.GraphModule | None = None  # Backward takes the saved tensors, then the tangents.
    saved: list[int] = field(default_factory=list)  # indices into forward's arguments, then its results
    tangents: list[dict[str, Any]] = field(default_factory=list)
    gradients: list[dict[str, Any]] = field(default_factory=list)


class Traced(Exception):
    """Ends AOTAutograd once it has made the graphs."""


def inputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def results_of(module: fx.GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])


def set_results(module: fx.GraphModule, results: list[fx.Node]) -> None:
    module.graph.output_node().args = (tuple(results),)
    module.recompile()


def dimension_order(tensor: torch.Tensor) -> list[int]:
    """Returns the dimensions from outermost to innermost, as the trainer's dimension_order() does."""

    def hint(size: int | torch.SymInt) -> int:
        return size.node.hint if isinstance(size, torch.SymInt) else size

    return sorted(range(tensor.dim()), key=lambda d: (-hint(tensor.stride(d)), hint(tensor.size(d)) < 2))


def has_gaps(tensor: torch.Tensor) -> bool:
    return tensor._is_view() and not tensor.permute(dimension_order(tensor)).is_contiguous()


def tangents_behind(result: fx.Node, tangents: list[fx.Node]) -> list[int]:
    reached, waiting = {result}, [result]
    while waiting:
        earlier = set(waiting.pop().all_input_nodes) - reached
        reached |= earlier
        waiting += earlier
    return [number for number, tangent in enumerate(tangents) if tangent in reached]


def pass_as_tensor(forward: fx.Graph, size: fx.Node, backward: fx.Graph, placeholder: fx.Node) -> fx.Node:
    """AOTInductor passes only tensors, so a saved size n travels as an empty one of [n, 0]."""
    with forward.inserting_before(forward.output_node()):
        carrier = forward.call_function(torch.ops.aten.empty.memory_format, ([size, 0],))
    with backward.inserting_before(next(node for node in backward.nodes if node.op != "placeholder")):
        read = backward.call_function(torch.ops.aten.sym_size.int, (placeholder, 0))
    placeholder.replace_all_uses_with(read, lambda user: user is not read)
    placeholder.meta["val"] = torch.empty(placeholder.meta["val"], 0)
    return carrier


def connect(forward: fx.GraphModule, backward: fx.GraphModule, differentiable: list[bool]) -> Partition:
    made = {node.name: node for node in forward.graph.nodes}
    tangents = [node for node in inputs_of(backward) if node.name not in made]
    if len(tangents) != sum(differentiable):
        raise ValueError("an operator of its backward has a side effect")
    sources = inputs_of(forward) + results_of(forward)[: len(differentiable)]
    partition = Partition(forward, backward)
    for placeholder in inputs_of(backward)[: -len(tangents)]:
        source = made[placeholder.name]
        if isinstance(placeholder.meta["val"], torch.SymInt):
            source = pass_as_tensor(forward.graph, source, backward.graph, placeholder)
        elif has_gaps(placeholder.meta["val"]) and source.op != "placeholder":
            raise ValueError(f"backward needs {source.name}, a view whose strides Inductor may not keep")
        sources += [source] * (source not in sources)
        partition.saved.append(sources.index(source))
    set_results(forward, sources[len(inputs_of(forward)) :])

    outputs = [number for number, flag in enumerate(differentiable) if flag]
    for output, tangent in zip(outputs, tangents, strict=True):
        partition.tangents.append({"output": output, "order": dimension_order(tangent.meta["val"])})
    gradients = {number: result for number, result in enumerate(results_of(backward)) if result is not None}
    for argument, gradient in gradients.items():
        partition.gradients.append({"argument": argument, "tangents": tangents_behind(gradient, tangents)})
    set_results(backward, list(gradients.values()))
    return partition


def partitioned(function: Callable[..., list[torch.Tensor]], arguments: list[torch.Tensor]) -> Partition:
    """Traces `function` and cuts it into forward and backward. It must not write to its fake arguments."""
    differentiable: list[bool] = []

    def without_aliases(*given: torch.Tensor) -> list[torch.Tensor]:
        """Calls `function` and clones outputs that are views, which AOTAutograd would handle in Python."""
        outputs: list[torch.Tensor] = []
        for output in function(*given):
            is_shared = any(torch._C._is_alias_of(output, other) for other in (*given, *outputs))
            outputs.append(output.clone() if is_shared or output._is_view() else output)
        differentiable[:] = [output.requires_grad for output in outputs]
        return outputs

    def refuse_side_effects(forward: fx.GraphModule, results: int) -> None:
        """Raises if AOTAutograd has added a result for a mutated argument, or a token for another effect."""
        if (len(inputs_of(forward)), results) != (len(arguments), len(differentiable)):
            raise ValueError("an operator has a side effect")

    def cut(*joint: Any, **options: Any) -> None:
        # Inductor may give a view other strides than backward would expect, so its base is saved instead.
        with functorch_config.patch(recompute_views=True):
            forward, backward = min_cut_rematerialization_partition(*joint, **options, compiler="inductor")
        refuse_side_effects(forward, options["num_fwd_outputs"])
        raise Traced(connect(forward, backward, differentiable))

    def take(forward: fx.GraphModule, _: object) -> None:
        refuse_side_effects(forward, len(results_of(forward)))
        raise Traced(Partition(forward))

    try:
        aot_function(without_aliases, take, partition_fn=cut, decompositions=select_decomp_table())(
            *arguments
        )
    except Traced as traced:
        return traced.args[0]
    raise AssertionError("AOTAutograd made no graph")
