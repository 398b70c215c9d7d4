"""Moving rows between a padded tensor and a packed one.

A row's *position* is its number once the leading dimensions are flattened. One flat position per
row lets both directions, and their gradients, copy whole rows; indexing by a mask or by several
index tensors works out an address for every element. Only built-in ops are used, so every order
and mode of differentiation comes with them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradproof.ops._checks import check_fits
from gradproof.ops._device import send


def true_positions(mask: Tensor) -> Tensor:
    return mask.reshape(-1).nonzero().squeeze(1)


def flatten_rows(x: Tensor, leading_dims: int) -> Tensor:
    # -1 would be ambiguous for an empty tensor.
    return x.reshape(math.prod(x.shape[:leading_dims]), *x.shape[leading_dims:])


def take_rows(x: Tensor, positions: Tensor, leading_dims: int) -> Tensor:
    return flatten_rows(x, leading_dims).index_select(0, send(positions, x.device))


def place_rows(
    rows: Tensor,
    positions: Tensor,
    leading_shape: Sequence[int],
    fill: float | Tensor = 0,
    fill_name: str = "fill",
) -> Tensor:
    """Undo `take_rows`, with `fill` in the rows that were not taken."""
    row_shape = rows.shape[1:]
    shape = (math.prod(leading_shape), *row_shape)
    check_fits(fill_name, fill, rows)
    if isinstance(fill, Tensor):  # new_full would take its value and leave its gradient.
        if fill.ndim and fill.shape != row_shape:
            raise ValueError(
                f"{fill_name} has shape {tuple(fill.shape)}; it must be a scalar or have the "
                f"shape of one row, {tuple(row_shape)}"
            )
        flat = (
            send(fill, rows.device)
            .to(rows.dtype)
            .expand(shape)
            .clone(memory_format=torch.contiguous_format)
        )
    else:
        flat = rows.new_full(shape, fill)
    flat.index_copy_(0, send(positions, rows.device), rows)
    return flat.view((*leading_shape, *row_shape))
