"""Saying why there is no verdict, and telling the errors of the code under test from our own."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_FOLDER = os.path.dirname(__file__) + os.sep


class Inconclusive(Exception):
    """There can be no verdict. The message is the reason, for the user."""


class NoFloat64(Inconclusive):
    """A float64 run can't speak for the function, which has to be judged at its own precision."""


class Failed(Exception):
    """The function under test raised, or can't be run as asked. The message says why."""


def call_theirs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the code under test, or call on its behalf. What that raises is no bug of ours."""
    return function(*args, **kwargs)


@contextmanager
def their_errors_as_failed() -> Iterator[None]:
    """Our modes run in the midst of their code, so the traceback has to tell whose error it is."""
    try:
        yield
    except (Failed, Inconclusive):
        raise
    except (Exception, SystemExit) as error:
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [code for code in codes if code.co_filename.startswith(_FOLDER)]
        # PyTorch lacks many operations for unusual tensors, whoever asks for them.
        if ours[-1] is call_theirs.__code__ or isinstance(error, NotImplementedError):
            raise Failed(_quote(error)) from error
        raise


@contextmanager
def their_errors_as_raised() -> Iterator[None]:
    """A function that fails as it is written raises its own error, as it would without us."""
    try:
        yield
    except Failed as failure:
        if (original := failure.__cause__) is None:
            raise Inconclusive(str(failure)) from None
        raise original from original.__cause__


def _quote(error: BaseException) -> str:
    first_line = (str(error).strip().splitlines() or [""])[0]
    return f"{type(error).__name__}: {first_line[:300]}".removesuffix(": ")
