"""An export keeps one side of each Python branch. These become assertions, so that the other is noticed."""

import ast
import contextlib
import inspect
import linecache
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

TORCH = str(Path(torch.__file__).parent) + "/"


def caller(skipped: tuple[str, ...]) -> FrameType:
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_code.co_filename.startswith((__file__, *skipped)):
        frame = frame.f_back
    return frame


def place_of(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"  # its folder may be private


def is_always(condition: torch.SymBool) -> bool:
    """Decided for all sizes from 2 on. A size of 1 is compared with the model instead."""
    expression = condition.node._expr  # before the exporter's guards have simplified it
    sizes = {size: ValueRanges(2, int_oo) for size in expression.free_symbols}
    return bool(bound_sympy(expression, sizes).is_singleton())


@contextlib.contextmanager
def asserting_sizes() -> Iterator[None]:
    """For the model's own branches on a size. Those within torch only choose among equal results."""
    decide = torch.SymBool.__bool__

    def decide_and_assert(condition: torch.SymBool) -> bool:
        outcome, frame = decide(condition), caller((torch.__file__,))
        if not frame.f_code.co_filename.startswith(TORCH) and not is_always(condition):
            torch.ops.aten._assert_scalar(
                condition if outcome else torch.sym_not(condition),
                f"the model branches on a size in {place_of(frame)}, and this batch takes another path than "
                "the exported one. Pad or cut the samples so that all take the same, or remove the branch",
            )
        return outcome

    torch.SymBool.__bool__ = decide_and_assert
    try:
        yield
    finally:
        torch.SymBool.__bool__ = decide


def passing_value(frame: FrameType) -> bool | None:
    """What the frame's condition has to be, if it is that of an `assert`, or of an `if` that only raises."""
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
    """For a model's checks of its input's values, which an export could not decide at all."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__bool__:
            frame = caller((TORCH, str(Path(__file__).parent) + "/"))
            if (value := passing_value(frame)) is not None:
                passes = args[0].bool() if value else args[0].logical_not()
                torch._assert_async(passes, f"this batch fails the model's own check in {place_of(frame)}")
                return value
        return function(*args, **kwargs or {})
