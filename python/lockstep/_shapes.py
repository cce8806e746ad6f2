"""Describes the batches that a model is exported and checked with, and which of their dimensions vary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from lockstep._errors import ExportError
from lockstep._trainable import Tensors

Axis = tuple[int, int]  # (input index, dimension), never the batch dimension


class FixedSizeError(ExportError):
    """The export has fixed a size that varies in the data."""


@dataclass
class Examples:
    batch: Tensors
    varying: set[Axis] = field(default_factory=set)
    free: set[Axis] = field(default_factory=set)  # These axes may vary too, if the model lets them.
    spare: set[Axis] = field(default_factory=set)  # The export can do without these axes of `free`.
    others: list[Tensors] = field(default_factory=list)  # batches of other sizes
    rows: list[Tensors] = field(default_factory=list)  # the rows of `batch`, each as if collated alone
    padding_is_untried: bool = False  # There is a collate_fn, but it has had nothing to pad.
    short: Tensors | None = None  # `batch` with long axes cut, for the checks that run the model many times

    def narrowed(self, axes: set[Axis], size_of: Callable[[int], int], from_end: bool = False) -> Tensors:
        def cut(place: int, tensor: torch.Tensor) -> torch.Tensor:
            for dim, size in enumerate(tensor.shape):
                if (place, dim) in axes:
                    tensor = tensor.narrow(dim, size - size_of(size) if from_end else 0, size_of(size))
            return tensor.contiguous()

        return tuple(cut(place, tensor) for place, tensor in enumerate(self.batch))

    def without_spare_axes(self) -> "Examples":
        return replace(self, free=self.free - self.spare, spare=set(), short=None)

    def of_size_one(self) -> list[Tensors]:
        """Returns batches with varying axes cut to 1. Axes of one size, as of ids and mask, go together."""
        groups: dict[int, set[Axis]] = {}
        for place, dim in sorted(self.varying | self.free):
            groups.setdefault(self.batch[place].shape[dim], set()).add((place, dim))
        return [self.narrowed(axes, lambda _: 1) for axes in groups.values()]

    def dynamic_shapes(self) -> tuple[dict[int, Any], ...]:
        axes = self.varying | self.free
        return tuple(
            {0: Dim.DYNAMIC} | {dim: Dim.AUTO for dim in range(tensor.dim()) if (place, dim) in axes}
            for place, tensor in enumerate(self.batch)
        )

    def check_still_varying(self, program: ExportedProgram, names: Sequence[str]) -> None:
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        inputs = [nodes[name].meta["val"] for name in program.graph_signature.user_inputs]
        for place, dim in sorted(self.varying):
            size = inputs[place].shape[dim]
            if isinstance(size, int) or size.node.expr.is_number:
                raise FixedSizeError(
                    f"dimension {dim} of '{names[place]}' varies, but the export fixes it at {size}: the "
                    "model needs that size, loops over it, or the example has only 1 there. Pad all samples "
                    "to one size"
                )


def axes_of(tensors: Tensors) -> set[Axis]:
    return {(place, dim) for place, tensor in enumerate(tensors) for dim in range(1, tensor.dim())}


def differing_axes(batches: Sequence[Tensors]) -> set[Axis]:
    return {
        (place, dim)
        for place, dim in axes_of(batches[0])
        if len({batch[place].shape[dim : dim + 1] for batch in batches}) > 1
    }


def as_declared(batch: Tensors, dynamic_shapes: Any, places: Mapping[str | int, int | None]) -> Examples:
    """Builds Examples from torch.export's `dynamic_shapes`. `places` has each argument's index in `batch`."""
    examples = Examples(batch)
    if not isinstance(dynamic_shapes, Mapping | tuple | list):
        raise ExportError("dynamic_shapes must be a dict by argument name, or a tuple")
    for argument, dims in (
        dynamic_shapes.items() if isinstance(dynamic_shapes, Mapping) else enumerate(dynamic_shapes)
    ):
        if argument not in places:
            raise ExportError(
                f"dynamic_shapes has an entry for {argument!r}, which is not among the examples"
            )
        if (place := places[argument]) is None or dims is None:
            continue
        for dim, kind in dims.items() if isinstance(dims, Mapping) else enumerate(dims):
            if not -batch[place].dim() <= dim < batch[place].dim():
                raise ExportError(
                    f"dynamic_shapes names dimension {dim} of {argument!r}, which has no such one"
                )
            if dim % batch[place].dim() > 0 and not (
                kind is None or kind == Dim.STATIC or isinstance(kind, int)
            ):
                (examples.free if kind == Dim.AUTO else examples.varying).add(
                    (place, dim % batch[place].dim())
                )
    if axes := examples.varying | examples.free:
        # The target's axes may vary too.
        examples.free |= {axis for axis in axes_of(batch) if axis[0] not in places.values()}
        examples.others = [examples.narrowed(axes | examples.free, lambda size: (size + 1) // 2)]
    return examples
