"""Turns a model's Python branches into assertions, since an export keeps only one side of each."""

import ast
import contextlib
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from lockstep._errors import ExportError

TORCH, OURS = (f"{Path(file).parent}/" for file in (torch.__file__, __file__))


def caller(skipped: tuple[str, ...]) -> FrameType:
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_code.co_filename.startswith((__file__, *skipped)):
        frame = frame.f_back
    return frame


def place_of(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"  # The folder may be private.


def is_decided(condition: torch.SymBool, least_size: int) -> bool:
    expression = condition.node._expr  # The exporter's guards have not simplified _expr.
    sizes = {size: ValueRanges(least_size, int_oo) for size in expression.free_symbols}
    return bool(bound_sympy(expression, sizes).is_singleton())


@contextlib.contextmanager
def asserting_sizes(least_size: int) -> Iterator[None]:
    """Asserts the outcome of each of the model's branches on sizes from `least_size` on.

    Torch's own branches change no result. A size that is used as a plain int, as for a loop, becomes fixed.
    """
    decide, to_int = torch.SymBool.__bool__, SymNode.guard_int

    def decide_and_assert(condition: torch.SymBool) -> bool:
        outcome, frame = decide(condition), caller((torch.__file__,))
        if not frame.f_code.co_filename.startswith(TORCH) and not is_decided(condition, least_size):
            torch.ops.aten._assert_scalar(
                condition if outcome else torch.sym_not(condition),
                f"the model branches on a size in {place_of(frame)}, and this batch takes another path than "
                "the exported one. Pad or cut the samples so that all take the same, or remove the branch",
            )
        return outcome

    def fix_sizes(node: SymNode, *where: Any) -> int:
        value: int = to_int(node, *where)
        for size in node.expr.free_symbols:
            node.shape_env.evaluate_expr(size)
        return value

    with (
        mock.patch.object(torch.SymBool, "__bool__", decide_and_assert),
        mock.patch.object(SymNode, "guard_int", fix_sizes),
    ):
        yield


def passing_value(frame: FrameType) -> bool | None:
    """Returns the value with which the frame's `assert` or raising `if` passes, or None for other code."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    for node in ast.walk(ast.parse(source)):
        raises = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
        if not (raises or isinstance(node, ast.Assert)):
            continue
        test = node.test  # type: ignore[attr-defined]
        if test.lineno <= frame.f_lineno <= test.end_lineno:
            last = test.values[-1] if isinstance(test, ast.BoolOp) else test
            return raises == (isinstance(last, ast.UnaryOp) and isinstance(last.op, ast.Not))
    return None


class AssertingChecks(TorchFunctionMode):
    """Turns a model's checks of its input's values, which an export can't decide, into assertions."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__bool__:
            frame = caller((TORCH, OURS))
            if (value := passing_value(frame)) is not None:
                passes = args[0].bool() if value else args[0].logical_not()
                torch._assert_async(passes, f"this batch fails the model's own check in {place_of(frame)}")
                return value
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def naming_branches() -> Iterator[None]:
    try:
        yield
    except GuardOnDataDependentSymNode as error:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [
            frame for frame in stack if not frame.filename.startswith((TORCH, OURS, contextlib.__file__))
        ]
        place = f" in {frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else ""
        raise ExportError(
            f"the model branches or loops on its data{place}, which an export can't follow. Write it with "
            "torch.where; a skip of an empty selection can simply go"
        ) from error
