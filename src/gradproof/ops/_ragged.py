"""Sequences of different lengths: from flat rows to a padded batch and back, and filtering."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from gradproof.ops._checks import (
    Integers,
    as_count,
    as_integers,
    assert_in_graph,
    can_read,
    check_mask,
    check_tensor,
)
from gradproof.ops._device import prefers_few_launches, send
from gradproof.ops._rows import place_rows, take_rows, true_positions


def split_pad(
    values: Tensor,
    lengths: Integers | None = None,
    *,
    ends: Integers | None = None,
    padding_value: float | Tensor = 0.0,
    padding_side: Literal["left", "right"] = "right",
    max_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Cut the rows of `values` into sequences and pad them. Return `(padded, mask)`.

    Give either the sequences' `lengths` or their exclusive `ends`. From `values` of shape
    `(N, ...)` and `lengths` of shape `(B,)` come `padded`, `(B, L, ...)`, and `mask`, `(B, L)`;
    `lengths` may have more dimensions. `L` is `max_length`, or else the longest length. A
    sequence longer than `max_length` is an error: nothing is truncated.

    >>> padded, mask = split_pad(torch.tensor([1, 2, 3, 4]), ends=[1, 1, 4])
    >>> padded
    tensor([[1, 0, 0],
            [0, 0, 0],
            [2, 3, 4]])
    """
    check_tensor("values", values)
    if values.ndim == 0:
        raise ValueError("values must have shape (N, ...), but has shape ()")
    if padding_side not in ("left", "right"):
        raise ValueError(f'padding_side must be "left" or "right", but is {padding_side!r}')
    if max_length is not None:
        max_length = as_count("max_length", max_length, minimum=0)

    name, sizes = _sizes(lengths, ends)
    width = _padded_length(values, sizes, max_length, name)
    shape = (*sizes.shape, width)
    sizes = send(sizes.reshape(-1), values.device)
    if padding_side == "right":
        mask = torch.arange(width, device=values.device) < sizes[:, None]
    else:
        mask = torch.arange(width - 1, -1, -1, device=values.device) < sizes[:, None]
    positions = _padded_positions(mask, sizes, values.shape[0], padding_side)
    return place_rows(values, positions, shape, padding_value, "padding_value"), mask.view(shape)


def unpad(padded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Undo `split_pad`. Return the kept rows, `(N, ...)`, and each sequence's length.

    >>> unpad(torch.tensor([[1, 0], [2, 3]]), torch.tensor([[True, False], [True, True]]))
    (tensor([1, 2, 3]), tensor([1, 2]))
    """
    _check_sequence_mask("mask", mask, "padded", padded)
    return take_rows(padded, true_positions(mask), mask.ndim), mask.sum(-1)


def compact(x: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Close up each sequence over the rows it doesn't keep. Return `(padded, mask)`.

    The last dimension of `keep` is the sequence. Unlike `x[keep]`, the dimensions before it stay.
    The result is as long as the longest sequence left, with zeros on the right of the others.

    >>> x = torch.tensor([[1, 2, 3], [4, 5, 6]])
    >>> compact(x, x % 2 == 0)[0]
    tensor([[2, 0],
            [4, 6]])
    """
    _check_sequence_mask("keep", keep, "x", x)
    lengths = keep.sum(-1, keepdim=True)
    width = _longest(lengths)

    # A stable sort brings the kept rows to the front, in order, with no need to count them all.
    order = (~keep).to(torch.uint8).argsort(dim=-1, stable=True).narrow(-1, 0, width)
    starts = torch.arange(lengths.numel(), device=keep.device) * keep.shape[-1]
    rows = take_rows(x, (starts.view(lengths.shape) + order).reshape(-1), keep.ndim)

    mask = send(torch.arange(width, device=keep.device) < lengths, x.device)
    row_shape = x.shape[keep.ndim :]
    padding = ~mask.view(*mask.shape, *[1] * len(row_shape))
    return rows.view(*mask.shape, *row_shape).masked_fill(padding, 0), mask


def drop_rows(
    x: Tensor,
    rows: Tensor | Sequence[float] | Sequence[Sequence[float]] | Sequence[Tensor],
    *,
    atol: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Remove the rows of `x`, `(..., L, W)`, that equal any of `rows`. Return `(padded, mask)`.

    `rows` is one row, `(W,)`, or several, `(R, W)`. A row matches when every element is within
    `atol`. The rest is as in `compact`; a dropped row gets a zero gradient.

    >>> one_hots = torch.eye(3)[[0, 1, 2, 1]]
    >>> drop_rows(one_hots, (0, 1, 0))[0]
    tensor([[1., 0., 0.],
            [0., 0., 1.]])
    """
    check_tensor("x", x)
    if not atol >= 0:
        raise ValueError(f"atol must be zero or more, but is {atol}")
    rows = _rows_like(x, rows)
    if x.ndim < 2 or rows.ndim not in (1, 2) or rows.shape[-1] != x.shape[-1]:
        raise ValueError(
            f"rows must have shape (W,) or (R, W) for x of shape (..., L, W), but rows has shape "
            f"{tuple(rows.shape)} and x {tuple(x.shape)}"
        )

    keep = torch.ones(x.shape[:-1], dtype=torch.bool, device=x.device)
    for row in torch.atleast_2d(rows):  # One at a time, to need no more memory than x does.
        same = x == row
        if atol:
            dtype = torch.promote_types(torch.result_type(x, row), torch.float32)
            same = same | ((x.to(dtype) - row.to(dtype)).abs() <= atol)
        keep = keep & ~same.all(-1)
    return compact(x, keep)


def _rows_like(x: Tensor, rows: Any) -> Tensor:
    """The rows as one tensor, rounded as `x` was, so that 0.1 finds 0.1 in every precision."""
    if isinstance(rows, (list, tuple)) and rows and isinstance(rows[0], Tensor):
        rows = torch.stack(list(rows))
    dtype = x.dtype if x.is_floating_point() else None
    device = rows.device if isinstance(rows, Tensor) else "cpu"
    return send(torch.as_tensor(rows, dtype=dtype, device=device), x.device)


def _check_sequence_mask(mask_name: str, mask: Tensor, name: str, x: Tensor) -> None:
    check_mask(mask_name, mask, name, x)
    if mask.ndim == 0:
        raise ValueError(
            f"{mask_name} needs a sequence dimension, but has shape (); {name} has shape "
            f"{tuple(x.shape)}"
        )


def _longest(lengths: Tensor) -> int:
    longest: int = lengths.max().item() if lengths.numel() else 0  # type: ignore[assignment]
    return longest


def _sizes(lengths: Integers | None, ends: Integers | None) -> tuple[str, Tensor]:
    """The name of the argument that was given, and the sequences' lengths in its shape."""
    if lengths is not None and ends is None:
        return "lengths", as_integers("lengths", lengths)
    if ends is not None and lengths is None:
        given = as_integers("ends", ends)
        return "ends", given.reshape(-1).diff(prepend=given.new_zeros(1)).view(given.shape)
    raise TypeError("give exactly one of lengths and ends")


def _padded_length(values: Tensor, sizes: Tensor, max_length: int | None, name: str) -> int:
    """Check that `sizes` account for the rows of `values`, with one read at most."""
    flat, count = sizes.reshape(-1), values.shape[0]
    if flat.shape[0] == 0:
        shortest = longest = total = 0
    elif can_read(flat):
        flat = flat.cpu()
        shortest, longest, total = torch.stack([*flat.aminmax(), flat.sum()]).tolist()
    else:
        width = _longest(flat) if max_length is None else max_length
        valid = ((flat >= 0) & (flat <= width)).all() & (flat.sum() == count)
        assert_in_graph(valid, f"{name} must cover the rows of values and fit in max_length")
        return width

    if shortest < 0:
        problem = "ends must not decrease" if name == "ends" else "lengths must not be negative"
        problem += f", but sequence {int(flat.argmin())} would have {shortest} rows"
    elif total != count:
        problem = _wrong_total(name, flat, total, count)
    elif max_length is not None and longest > max_length:
        problem = f"sequence {int(flat.argmax())} has {longest} rows, but {max_length=}"
    else:
        return longest if max_length is None else max_length
    raise ValueError(
        f"{problem}; {name} has shape {tuple(sizes.shape)} and values {tuple(values.shape)}"
    )


def _wrong_total(name: str, sizes: Tensor, total: int, count: int) -> str:
    problem = "ends stop at" if name == "ends" else "lengths add up to"
    problem += f" {total}, but values has {count} rows"
    if name == "ends" and total == count - 1:
        problem += (
            " (each end is the position after a sequence's last row; if these are the positions "
            "of the last rows, add 1)"
        )
    elif name == "lengths" and sizes.shape[0] and sizes[-1] == count:
        problem += " (if these are end positions, pass them as ends=)"
    return problem


def _padded_positions(mask: Tensor, sizes: Tensor, count: int, padding_side: str) -> Tensor:
    """Where each of the `count` rows goes. Their number is known, so nothing is waited for."""
    if sizes.shape[0] == 0:
        return sizes.new_empty(0)
    if prefers_few_launches(mask.device) and count:
        return mask.view(-1).nonzero_static(size=count).squeeze(1)
    # The rows of a sequence move together: from where it ends in `values` to where it ends padded.
    width = mask.shape[1]
    starts = torch.arange(sizes.shape[0], device=sizes.device) * width
    shifts = starts + (sizes if padding_side == "right" else width) - sizes.cumsum(0)
    rows = torch.arange(count, device=sizes.device)
    return rows + shifts.repeat_interleave(sizes, output_size=count)
