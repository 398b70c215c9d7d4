"""Putting into words how two tensors differ."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from gradproof.numeric import floats


def describe(f: Tensor, g: Tensor, where: Tensor) -> str | None:
    """The pattern in the values and in the positions marked by `where`, if there is one."""
    found = [next(_relations(f, g, where), None), next(_places(where), None)]
    return "; ".join(filter(None, found)) or None


def _relations(f: Tensor, g: Tensor, where: Tensor) -> Iterator[str]:
    tolerance = 1e-6 * floats.largest(
        floats.difference(f, g)
    ) + 8 * floats.EPSILON * floats.largest(f)

    def matches(a: Tensor, b: Tensor | float) -> bool:
        return bool(((a - b).abs() <= tolerance).all())

    a, b = f[where], g[where]
    for name, values in (("f", a), ("g", b)):
        if not values.any():
            yield f"it is zero in {name}"
    factor = float((a * b).sum() / (a * a).sum())
    if where.numel() == 1:
        yield f"g is {_factor(factor)} times f"
    if a.numel() < 2:
        return
    if matches(factor * a, b):
        yield f"a constant factor: g is {_factor(factor)} times f"
    if matches(b - a, offset := float((b - a).mean())):
        yield f"a constant offset: g is f {'+' if offset > 0 else '-'} {abs(offset):.6g}"
    for axis, size in enumerate(f.shape):
        for other in range(axis):
            if f.shape[other] == size and matches(f.transpose(other, axis), g):
                yield "g is the transpose of f" + f" in axes {other} and {axis}" * (f.ndim > 2)
        if matches(f.flip(axis), g):
            yield f"g is f reversed along axis {axis}"
        if size > 2:
            early_f, late_f, early_g, late_g = (
                t.narrow(axis, i, size - 1) for t in (f, g) for i in (0, 1)
            )
            if matches(early_f, late_g) or matches(late_f, early_g):
                yield f"g is f shifted by one along axis {axis}"
    if matches(f.flatten().sort().values, g.flatten().sort().values):
        yield "the same values in another order"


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
        hit = where.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        if len(hit) < size and (len(hit) <= 3 or hit[-1] - hit[0] == len(hit) - 1):
            spans.append(_span(hit, axis, where.shape))
    if spans:
        yield "only " + ", and ".join(spans)


def _span(hit: list[int], axis: int, shape: torch.Size) -> str:
    nouns = {1: ["element"], 2: ["row", "column"]}.get(len(shape))
    noun, suffix = (nouns[axis], "") if nouns else ("position", f" of axis {axis}")
    if hit in ([0], [shape[axis] - 1]):
        return f"the {'last' if hit[0] else 'first'} {noun}{suffix}"
    listed = ", ".join(map(str, hit)) if len(hit) <= 3 else f"{hit[0]} to {hit[-1]}"
    return f"{noun}{'s' * (len(hit) > 1)} {listed}{suffix}"


def _squares(where: Tensor) -> Iterator[str]:
    size = len(where)
    row = torch.arange(size, device=where.device)[:, None]
    column = row.T
    regions = {"on the diagonal": row == column}
    blocks = [width for width in range(2, size // 2 + 1) if size % width == 0]
    for width in blocks:
        regions[f"in the {width}x{width} diagonal blocks"] = row // width == column // width
    regions |= {"above the diagonal": row < column, "below the diagonal": row > column}
    regions |= {
        "on and above the diagonal": row <= column,
        "on and below the diagonal": row >= column,
    }
    for width in reversed(blocks):
        regions[f"outside the {width}x{width} diagonal blocks"] = row // width != column // width
    regions["off the diagonal"] = row != column
    is_spread = min(where.any(0).sum(), where.any(1).sum()) >= max(2, size / 2)
    for name, region in regions.items():
        if is_spread and not (where & ~region).any() and 2 * where.sum() >= region.sum():
            yield f"only {name}"
