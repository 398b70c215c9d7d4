"""Finding the tensors in nested arguments and results."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_DEEPEST = 12  # objects can refer to themselves


def tensors(value: Any) -> Iterator[Tensor]:
    """The tensors among the arguments or results of one torch call."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def replace(change: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """The arguments or results of one torch call, with every `kind` changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: replace(change, item, kind) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = [replace(change, item, kind) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def named(value: Any, name: str, *, objects: bool, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `output['logits'][0]`.

    Lists and tuples read alike, and so do dicts and dataclasses. With `objects`, the tensors
    among the attributes of anything else are leaves too.
    """
    children: list[tuple[Any, Any]]
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, list | tuple):
        children = list(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    elif isinstance(value, Tensor) and value.is_nested:
        children = list(enumerate(value.unbind()))
    elif _has_parts(value):
        for key, item in vars(value).items() if objects and depth < _DEEPEST else ():
            inside = named(item, f"{name}.{key}", objects=True, depth=depth + 3)
            yield from ((path, leaf) for path, leaf in inside if isinstance(leaf, Tensor))
        return
    else:
        yield name, value
        return
    for key, item in children:
        yield from named(item, f"{name}[{key!r}]", objects=objects, depth=depth + 1)


def _has_parts(value: Any) -> bool:
    opaque = callable(value) or isinstance(value, Tensor | numbers.Number | str)
    return hasattr(value, "__dict__") and not opaque and not hasattr(value, "_value_")


def as_tensor(leaf: Any) -> Tensor | None:
    """A tensor for a leaf that holds numbers: a tensor, a Python number or a NumPy array."""
    if isinstance(leaf, Tensor):
        return leaf if leaf.layout == torch.strided else leaf.to_dense()
    if hasattr(leaf, "__array__") and getattr(leaf.dtype, "kind", "O") in "biufc":
        return torch.tensor(leaf.copy())
    if isinstance(leaf, float | complex):
        return torch.tensor(leaf, dtype=torch.double if isinstance(leaf, float) else torch.cdouble)
    if isinstance(leaf, int) and abs(leaf) < 2**63:
        return torch.tensor(int(leaf))
    return None


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def real(tensor: Tensor) -> Tensor:
    """Complex numbers become a last axis of two."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
