"""Has the errors that users see, and turns any exception into the engine's report of it."""

import os
import traceback
from types import TracebackType

FAILED, BAD_INPUT, STOPPED = 1, 2, 75
HOME = os.path.dirname(__file__) + os.sep


class TrainingError(RuntimeError):
    """The message is the trainer's first line about a failure, with the traceback if it was in Python."""

    def __init__(self, message: str, exit_code: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class AgreedError(TrainingError):
    """All ranks raise this error together, so one reports it, and they can go on or leave in order."""


class DataError(TrainingError, ValueError):
    """The data can't be trained on. The message says all, so there is no traceback."""


class UnusableDataError(DataError):
    """The data would train something else than the user means, or nothing, as a graph and as Python alike."""


class ExportError(ValueError):
    """The trainer would not train the model as PyTorch does."""


def cause_of(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].partition("\n")[0]


def from_users_code(whole: TracebackType | None) -> TracebackType | None:
    """Leaves out the frames of Lockstep's that lead up to the user's code, unless there are no others."""
    trace = whole
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith((HOME, "<frozen runpy>")):
        trace = trace.tb_next
    return trace or whole


def describe(error: BaseException) -> tuple[int, str]:
    """Returns the exit code, and a text whose first line is the cause."""
    if isinstance(error, TrainingError):
        return error.exit_code, str(error)
    lines = traceback.format_exception(type(error), error, from_users_code(error.__traceback__))
    text = f"{cause_of(error)}\n{''.join(lines).rstrip()}"
    return FAILED, text.encode(errors="backslashreplace").decode()


def raised_in(place: str, error: BaseException) -> TrainingError:
    """Returns an error that says where the user's data or metrics have raised. A restart would not help."""
    if isinstance(error, DataError):
        return type(error)(f"{place}: {error}")
    return TrainingError(f"{place} raised {describe(error)[1]}")
