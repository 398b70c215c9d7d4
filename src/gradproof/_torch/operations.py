"""From the callable that a torch function mode is given to its row in the op table."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from gradproof.trace import optable

# `x.float()` casts a tensor, whereas `float(x)` leaves PyTorch.
_CONVERSIONS = {
    f"__{name}__": f"to_{name}" for name in ("float", "int", "bool", "index", "complex")
}
_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()
_IN_PLACE = {f"__i{name}__" for name in _OPERATORS}
SCALARS = frozenset({int, float, bool, str, type(None), torch.Size})
_REFINED = ("div", "pow", "to", "type", "type_as", "half")
_C10D = "torch.distributed.distributed_c10d"
_ATTRIBUTES = {
    ("__get__", "grad"): "get_grad",
    ("__set__", "grad"): "set_grad",
    ("__delete__", "grad"): "set_grad",
    ("__set__", "data"): "set_data",
    ("__set__", "requires_grad"): "set_requires_grad",
}


class Op:
    """The facts about one callable that the recorder needs on every call."""

    def __init__(self, name: str, in_place: bool = False, reflected: bool = False) -> None:
        self.name = name
        self.in_place = in_place
        self.reflected = reflected  # `2 / x`
        self.is_refined = name in _REFINED
        self.mutates = in_place or name in ("set_data", "set_requires_grad", "set_grad")
        self.mutates |= name in optable.COLLECTIVES
        self.metadata_only = name in optable.METADATA_ONLY
        self.is_layer = name in optable.LAYERS
        self.escape = optable.ESCAPES.get(name)
        self.constructs = name in optable.CONSTRUCTORS
        self.takes_integers = self.constructs or name in optable.SUMS | {
            "getitem",
            "setitem",
            "mul",
        }
        self.follows_shapes = name in optable.SHAPE_RELEVANT
        self.reads = slice(None)
        if name in optable.TEMPLATES:
            self.reads = slice(1, None)
        elif name in optable.FIRST_ONLY:
            self.reads = slice(1)
        self.compares = name == "sub" or name in optable.LOSSES
        self.writes_unasked = name in ("batch_norm", "embedding", "embedding_bag")
        self.is_usual = not (
            self.constructs
            or self.escape
            or name == "get_grad"
            or self.writes_unasked
            or name in optable.PAIRWISE
            or name in optable.CUT_KINDS
            or self.reads != slice(None)
        )


def describe(function: Any) -> Op:
    raw = getattr(function, "__name__", "").partition(".")[0]
    if raw in ("__get__", "__set__", "__delete__"):
        descriptor = function.__self__
        attribute = getattr(getattr(descriptor, "fget", descriptor), "__name__", "")
        if (raw, attribute) in _ATTRIBUTES:
            return Op(_ATTRIBUTES[raw, attribute])
        raw = attribute
    if getattr(function, "__module__", None) == _C10D:
        return Op(f"dist.{raw}")
    if raw == "requires_grad_":
        return Op("set_requires_grad")
    name = _CONVERSIONS.get(raw) or raw.strip("_").removeprefix("special_")
    in_place = raw in _IN_PLACE or raw == "__setitem__" or (raw[-1:] == "_" and raw[-2:] != "__")
    if name == "rpow":  # the tensor is the exponent
        name = "exp"
    return Op(optable.SPELLINGS.get(name, name), in_place, name in ("rdiv", "rtruediv"))


def refine(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: torch.Tensor) -> str:
    """The row of the table for an operation whose arguments decide what it does to a gradient."""
    number = args[1] if len(args) == 2 and type(args[1]) in (int, float) and not kwargs else None
    if op.name == "div":
        if kwargs.get("rounding_mode"):
            return "floor_divide"
        return "mul" if number and not op.reflected else op.name
    if op.name == "pow":
        return "power" if number in (1, 2, 3, 4) else op.name
    return "overflowing_cast" if result.dtype is torch.float16 else op.name


def tensors_in(items: Iterable[Any], depth: int = 3) -> list[torch.Tensor]:
    """The tensors among `items`, in nested lists and tuples too."""
    found = []
    for item in items:
        if type(item) in SCALARS:
            continue
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif depth and isinstance(item, (list, tuple)) and not _is_plain_data(item):
            found += tensors_in(item, depth - 1)
    return found


def written(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that an in-place call writes to."""
    if kwargs.get("out") is not None:
        return tensors_in([kwargs["out"]])
    return tensors_in(args[:1]) or tensors_in([*args, *kwargs.values()])[:1]


def is_stackable(elements: list[torch.Tensor], built: torch.Tensor) -> bool:
    """Would `torch.stack` have given what a constructor built from these elements?"""
    alike = all(element.dim() == 0 and element.dtype == built.dtype for element in elements)
    return alike and built.dim() > 0 and len(elements) == built.numel()


def _is_plain_data(items: list[Any] | tuple[Any, ...]) -> bool:
    """A long list of numbers is data; looking at each element would take longer than the call."""
    return len(items) > 256 and type(items[0]) in (int, float) and type(items[-1]) in (int, float)
