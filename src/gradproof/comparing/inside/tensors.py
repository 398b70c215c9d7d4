"""Finding and naming the weights, buffers and averaged copies that a program holds."""

from __future__ import annotations

import gc
import math
import sys
from collections import Counter
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from gradproof._torch import private, stats
from gradproof.comparing.inside import sketches
from gradproof.source import files
from gradproof.source.frames import frames, variables

_LIKE_A_WEIGHT = 0.5  # a plain tensor this near to a weight, relative to its size, is a copy


class Holdings:
    """The program's tensors, as the garbage collector knows them."""

    def __init__(self) -> None:
        self._variables: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._kept: list[nn.Module] = []

    def named(self, trained: list[Tensor], has_ended: bool = False) -> dict[str, Tensor]:
        """Each tensor once, in the same order on every rank."""
        if not has_ended:  # by the end, only we may still hold the models that `main()` made
            self._kept = []
        kinds = (nn.Module, Tensor)
        objects = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        modules = [each for each in objects if isinstance(each, nn.Module) and vars(each)]
        tensors = [each for each in objects if isinstance(each, Tensor)]
        self._kept = modules
        variable_of = _variable_names()
        found = list(self._in_modules(modules, variable_of))
        loose = [*trained, *(each for each in tensors if type(each) is nn.Parameter)]
        found += [(variable_of.get(id(t), f"tensor{list(t.shape)}"), t) for t in loose]
        named = _unique(found)
        return _unique([*named.items(), *_copies(tensors, named, trained)])

    def _in_modules(
        self, modules: list[nn.Module], variable_of: dict[int, str]
    ) -> Iterator[tuple[str, Tensor]]:
        children = {id(child) for module in modules for child in module.children()}
        roots = [m for m in modules if id(m) not in children and next(_tensors(m, ""), None)]
        # A slice of a Sequential, or a list made for an optimizer, only borrows its layers.
        held = {id(root): {id(tensor) for _, tensor in _tensors(root, "")} for root in roots}
        roots = [
            root for root in roots if not any(held[id(root)] < other for other in held.values())
        ]
        for root in roots:
            inner = private.unwrap_module(root)
            name = variable_of.get(id(root)) or variable_of.get(id(inner), type(inner).__name__)
            self._variables.setdefault(root, name)
        for root in sorted(roots, key=self._variables.__getitem__):
            is_named = len(roots) > 1 or not any(root.children())
            yield from _tensors(root, f"{self._variables[root]}." * is_named)


def _tensors(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    module = private.unwrap_module(module)
    yield from ((prefix + name, tensor) for name, tensor in private.own_parameters(module))
    yield from ((prefix + name, tensor) for name, tensor in module.named_buffers(recurse=False))
    for name, child in module.named_children():
        yield from _tensors(child, f"{prefix}{name}.")


def _variable_names() -> dict[int, str]:
    """What the user's code calls each object. Outer frames win."""
    names = {}
    for frame in frames(sys._getframe()):
        if not files.is_library(frame.f_code.co_filename):
            names.update({id(v): name for name, v in variables(frame).items() if name != "self"})
    return names


def _unique(found: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
    named, seen, counts = {}, set(), Counter[str]()
    for name, tensor in found:
        if id(tensor) not in seen and (tensor.is_floating_point() or tensor.is_complex()):
            seen.add(id(tensor))
            counts[name] += 1
            named[name if counts[name] == 1 else f"{name} ({counts[name]})"] = tensor
    return named


def _copies(
    tensors: list[Tensor], named: dict[str, Tensor], trained: list[Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Averages that are kept outside any module, as in a dict of tensors."""
    taken = {private.storage_id(tensor) for tensor in named.values()}
    is_trained = set(map(id, trained))
    weights: dict[object, list[tuple[str, list[float]]]] = {}
    for name, weight in named.items():
        if id(weight) in is_trained and weight.dim() > 1 and (samples := _samples(weight)):
            weights.setdefault(weight.shape, []).append((name, samples))
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_nested or tensor.requires_grad:
            continue
        if tensor.shape in weights and private.storage_id(tensor) not in taken:
            if samples := _samples(tensor):
                name, nearest = min(weights[tensor.shape], key=lambda w: math.dist(w[1], samples))
                if math.dist(nearest, samples) < _LIKE_A_WEIGHT * math.hypot(*nearest):
                    taken.add(private.storage_id(tensor))
                    yield f"a copy of {name}", tensor


def _samples(tensor: Tensor) -> list[float]:
    values = stats.plain(tensor) if private.local_shard(tensor) is tensor else None
    return [] if values is None else values.reshape(-1)[sketches.positions(values.numel())].tolist()
