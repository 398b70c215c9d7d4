"""Assertions for test suites. Each failure is an `AssertionError` that explains itself.

An inconclusive check fails too: a test that could not look has not passed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradproof.numeric import compare, verify
from gradproof.numeric.dependence import leaks
from gradproof.numeric.display import Grid
from gradproof.numeric.errors import Inconclusive, their_errors_as_raised
from gradproof.report import GradientError

__all__ = [
    "assert_batch_independent",
    "assert_causal",
    "assert_equivalent",
    "assert_gradients_correct",
    "assert_gradients_flow",
    "assert_padding_ignored",
]

__tracebackhide__ = True  # pytest shows the user's line, not ours


def assert_gradients_flow(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Fail unless `gradproof.check(fn, *args, **kwargs)` is clean."""
    from gradproof.checker import check

    report = check(fn, *args, **kwargs)
    if report.status != "clean":
        raise GradientError(report)


def assert_equivalent(f: Callable[..., Any], g: Callable[..., Any], *inputs: Any) -> None:
    """Fail unless the outputs and gradients of `f` and `g` differ by round-off at most."""
    if not (result := compare(f, g, *inputs)):
        raise AssertionError(str(result))


def assert_gradients_correct(fn: Callable[..., Any], *inputs: Any, strict: bool = False) -> None:
    """Fail unless autograd's gradient equals the derivative."""
    if not (result := verify(fn, *inputs, strict=strict)):
        raise AssertionError(str(result))


def assert_causal(
    fn: Callable[[Tensor], Any],
    x: Tensor,
    axis: int | None = None,
    *,
    output_axis: int | None = None,
) -> None:
    """Fail if an output position depends on a later position of `x`, which may be token ids.

    Time runs along `axis`: by default 1, as in `(batch, time, ...)`, or 0 for a vector.
    """
    if axis is None:
        axis = 0 if isinstance(x, Tensor) and x.ndim == 1 else 1
    with _conclusive():
        found = leaks.positions(fn, x, axis, output_axis)
    _forbid(found, found.triu(1), f"not causal along axis {axis}")


def assert_batch_independent(
    fn: Callable[[Tensor], Any], x: Tensor, axis: int = 0, *, output_axis: int | None = None
) -> None:
    """Fail if the output for one sample depends on another sample."""
    with _conclusive():
        found = leaks.positions(fn, x, axis, output_axis)
    _forbid(found, found.clone().fill_diagonal_(False), f"samples mix along axis {axis}")


def assert_padding_ignored(fn: Callable[[Tensor], Any], x: Tensor, mask: Tensor) -> None:
    """Fail if the output depends on the padding in `x`.

    `mask` covers the leading axes of `x`, and is true (or 1) for real positions. Where an output
    has those axes too, its padded positions may hold anything.
    """
    keep = _real_positions(mask, x)
    with _conclusive():
        leak = leaks.padding(fn, x, keep)
    if leak:
        path, target, source = leak
        raise AssertionError(
            f"padding is not ignored: {path}{_index(target)} depends on input{_index(source)}, "
            "which is padding (mask is False there)"
        )


def _real_positions(mask: Tensor, x: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask: expected a tensor, not {type(mask).__name__}")
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError(
            "mask: expected True (or 1) for real positions and False (or 0) for padding"
        )
    if isinstance(x, Tensor) and (not mask.ndim or x.shape[: mask.ndim] != mask.shape):
        raise ValueError(
            f"mask: its shape, {tuple(mask.shape)}, is not how the shape of x, "
            f"{tuple(x.shape)}, starts"
        )
    if mask.all() or not mask.any():
        raise ValueError("mask: it must mark both real positions and padding, or nothing is tested")
    return mask.to(torch.bool)


def _forbid(found: Tensor, forbidden: Tensor, problem: str) -> None:
    if not forbidden.any():
        return
    output, source = forbidden.nonzero()[0].tolist()
    others = int(forbidden.sum()) - 1
    more = (
        f", and there are {others:,} more such pairs" if others > 1 else ", and one more" * others
    )
    grid = Grid.of_map("rows: output; columns: input", found).text()
    lines = [f"{problem}: output {output} depends on input {source}{more}", *grid]
    raise AssertionError("\n  ".join(lines))


def _index(index: list[int]) -> str:
    return f" {index[0] if len(index) == 1 else index}" if index else ""


@contextmanager
def _conclusive() -> Iterator[None]:
    try:
        with their_errors_as_raised():
            yield
    except Inconclusive as reason:
        raise AssertionError(f"inconclusive: {reason}") from None
