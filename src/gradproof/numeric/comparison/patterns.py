"""Putting into words how two tensors differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradproof.numeric import floats
from gradproof.numeric.results import Difference

_Matches = Callable[[Tensor, Tensor], bool]


def describe(f: Tensor, g: Tensor, where: Tensor) -> str | None:
    """The pattern in the values and in the positions marked by `where`, if there is one."""
    found = [next(_relations(f, g, where), None), place(where)]
    return "; ".join(filter(None, found)) or None


def place(where: Tensor) -> str | None:
    return next(_places(where), None)


def _relations(f: Tensor, g: Tensor, where: Tensor) -> Iterator[str]:
    tolerance = 1e-6 * floats.largest(
        floats.difference(f, g)
    ) + 8 * floats.EPSILON * floats.largest(f)

    def matches(a: Tensor, b: Tensor | float) -> bool:
        return bool(((a - b).abs_() <= tolerance).all())

    a, b = (f.flatten(), g.flatten()) if where.all() else (f[where], g[where])
    if not (a.any() and b.any()):
        yield f"it is zero in {'g' if a.any() else 'f'}"
    factor = float((a * b).sum() / (a * a).sum())
    if where.numel() == 1:
        yield f"g is {_factor(factor)} times f"
    if a.numel() < 2:
        return
    if matches(factor * a, b):
        yield f"a constant factor: g is {_factor(factor)} times f"
    if matches(b - a, offset := float((b - a).mean())):
        yield f"a constant offset: g is f {'+' if offset > 0 else '-'} {abs(offset):.6g}"
    yield from _rearrangements(f, g, matches)


def _rearrangements(f: Tensor, g: Tensor, matches: _Matches) -> Iterator[str]:
    yield from _along_axes(f, g, matches)
    if matches(f.max(), g.max()) and matches(f.flatten().sort().values, g.flatten().sort().values):
        yield "the same values in another order"


def _along_axes(f: Tensor, g: Tensor, matches: _Matches) -> Iterator[str]:
    for axis, size in enumerate(f.shape):
        for other in range(axis):
            if f.shape[other] == size and matches(f.transpose(other, axis), g):
                yield "g is the transpose of f" + f" in axes {other} and {axis}" * (f.ndim > 2)
        if matches(f.flip(axis), g):
            yield f"g is f reversed along axis {axis}"
        if size > 2 and (matches(*_offset(f, g, axis)) or matches(*_offset(g, f, axis))):
            yield f"g is f shifted by one along axis {axis}"


def _offset(early: Tensor, late: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    length = early.shape[axis] - 1
    return early.narrow(axis, 0, length), late.narrow(axis, 1, length)


def _factor(factor: float) -> str:
    if abs(factor - 1) < 1e-4:
        return f"(1 {'+' if factor > 1 else '-'} {abs(factor - 1):.2g})"
    return f"{factor:.6g}"


def _places(where: Tensor) -> Iterator[str]:
    if where.sum() < 2 and where.ndim > 1:
        return
    if where.ndim >= 2 and where.shape[-1] == where.shape[-2]:
        yield from _squares(where.reshape(-1, *where.shape[-2:]).any(0))
    spans = []
    for axis, size in enumerate(where.shape):
        hit = where.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten()
        if len(hit) < size and (len(hit) <= 3 or hit[-1] - hit[0] == len(hit) - 1):
            spans.append(_span(hit, axis, where.shape))
    if spans:
        yield "only " + ", and ".join(spans)


def _span(hit: Tensor, axis: int, shape: torch.Size) -> str:
    nouns = {1: ["element"], 2: ["row", "column"]}.get(len(shape))
    noun, suffix = (nouns[axis], "") if nouns else ("position", f" of axis {axis}")
    if len(hit) == 1 and int(hit) in (0, shape[axis] - 1):
        return f"the {'last' if hit[0] else 'first'} {noun}{suffix}"
    listed = ", ".join(map(str, hit.tolist())) if len(hit) <= 3 else f"{hit[0]} to {hit[-1]}"
    return f"{noun}{'s' * (len(hit) > 1)} {listed}{suffix}"


def _squares(where: Tensor) -> Iterator[str]:
    if min(where.any(0).sum(), where.any(1).sum()) >= max(2, len(where) / 2):
        for name, region in _regions(len(where), where.device):
            if not (where & ~region).any() and 2 * where.sum() >= region.sum():
                yield f"only {name}"


def _regions(size: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The parts of a square matrix that have a name, the smallest first."""
    row = torch.arange(size, device=device)[:, None]
    column = row.T
    blocks = [width for width in range(2, size // 2 + 1) if size % width == 0]
    yield "on the diagonal", row == column
    for width in blocks:
        yield f"in the {width}x{width} diagonal blocks", row // width == column // width
    yield "above the diagonal", row < column
    yield "below the diagonal", row > column
    yield "on and above the diagonal", row <= column
    yield "on and below the diagonal", row >= column
    for width in reversed(blocks):
        yield f"outside the {width}x{width} diagonal blocks", row // width != column // width
    yield "off the diagonal", row != column


def difference(name: str, f: Tensor, g: Tensor, where: Tensor, pattern: str | None) -> Difference:
    gap = (f - g).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(~where, 0)
    index = tuple(map(int, torch.unravel_index(gap.argmax(), gap.shape))) if gap.ndim else ()
    share = float(where.sum()) / where.numel()
    return Difference(name, index, float(f[index]), float(g[index]), share, pattern, gap.cpu())


def non_finite(f: Tensor, g: Tensor) -> str:
    """Such as "is non-finite (2 NaN; the first at [0]) in g"."""
    sides = (("f", f), ("g", g))
    return ", and ".join(
        f"{floats.non_finite(v)} in {s}" for s, v in sides if not floats.all_finite(v)
    )
