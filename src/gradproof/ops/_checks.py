"""Argument checks that the ops share. Each error names the argument and gives the shapes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Integers = Tensor | Sequence[int] | Sequence[Sequence[int]]


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a value of type {type(value).__name__}"


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is {describe(value)}")


def check_boolean(name: str, mask: object) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            f"{name} must be a boolean tensor, but is {describe(mask)}. "
            "Make one with a comparison, or with .bool() if it holds zeros and ones."
        )


def check_mask(mask_name: str, mask: Tensor, name: str, x: Tensor) -> None:
    """Require a boolean mask with one entry for each row of `x`."""
    check_tensor(name, x)
    check_boolean(mask_name, mask)
    if x.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"{mask_name} has shape {tuple(mask.shape)}, which is not how the shape of {name}, "
            f"{tuple(x.shape)}, starts. Masks are never broadcast; expand it if that is meant."
        )


def as_replacement(result: Tensor, original: Tensor, x: Tensor) -> Tensor:
    """Return what `fn` made of a part of `x`, ready to be put in that part's place."""
    check_tensor("the result of fn", result)
    if result.shape != original.shape:
        raise ValueError(
            f"fn must keep the shape of what it replaces, but it turned {tuple(original.shape)} "
            f"into {tuple(result.shape)} (x has shape {tuple(x.shape)})"
        )
    if result.dtype != x.dtype and _kind(result) > _kind(x):
        raise TypeError(f"fn returned {describe(result)}, which x, of {x.dtype}, can't hold")
    return result.to(x.dtype)


def _kind(tensor: Tensor) -> tuple[bool, ...]:
    """Orders boolean < integer < real < complex, as `torch.can_cast` would if it compiled."""
    return tensor.is_complex(), tensor.is_floating_point(), tensor.dtype != torch.bool


def check_fits(name: str, fill: float | Tensor, rows: Tensor) -> None:
    """Refuse a value that rows of integers or booleans would round or wrap."""
    if rows.is_floating_point() or rows.is_complex():
        return
    if isinstance(fill, Tensor):
        is_cast = fill.dtype != rows.dtype and can_read(fill)
        fits = not is_cast or bool((fill.to(rows.dtype) == fill).all())
    elif rows.dtype == torch.bool:
        fits = fill in (0, 1)
    else:
        limits = torch.iinfo(rows.dtype)
        fits = fill % 1 == 0 and limits.min <= fill <= limits.max
    if not fits:
        raise ValueError(f"{name}={fill} can't be stored in rows of {rows.dtype}")


def as_integer(name: str, value: Any) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, but is {describe(value)}") from None
    integer: int = value
    return integer


def as_count(name: str, value: Any, *, minimum: int) -> int:
    count = as_integer(name, value)
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {count}")
    return count


def as_integers(name: str, value: Integers) -> Tensor:
    """Return an int64 tensor. A list stays on the CPU, where reading it waits for no device."""
    if isinstance(value, Tensor):
        tensor = value
    else:
        try:
            tensor = torch.as_tensor(value, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of integers: {error}") from None
        if tensor.numel() == 0:  # An empty list comes out as float32.
            return tensor.long()
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, but is {describe(tensor)}")
    return tensor.long()


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values: not while compiling, nor on the meta device."""
    return not (torch.compiler.is_compiling() or tensor.is_meta)


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Check values that can't be read now. The compiled code raises when it meets them."""
    torch._assert_async(condition, message)
