"""Choosing which way to move the inputs and parameters, and how to weigh the outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed
from gradproof.numeric.rerun.rerunner import SCALAR_WEIGHT, Rerunner, Values
from gradproof.numeric.verification.finite_differences import Direction, Point, moving

# Each element moves in proportion to its tensor's usual size, to its own size, or to 1.
Style = Literal["tensor", "element", "unit"]


class Directions:
    """Random directions through the tensors under test. The same calls give the same ones."""

    def __init__(self, subject: Rerunner, keys: Iterable[int]) -> None:
        tensors = {key: trees.real(subject.tensors[key].detach()) for key in keys}
        self.tensors = {key: tensor for key, tensor in tensors.items() if tensor.numel()}
        self.sizes = {key: floats.typical(tensor) or 1.0 for key, tensor in self.tensors.items()}
        self.pinned: dict[int, Tensor] = {}  # elements that must not move
        self._enlarged: set[int] = set()
        self._seeds = itertools.count(1)

    def draw(
        self,
        style: Style = "tensor",
        keys: Iterable[int] | None = None,
        over: Direction | None = None,
    ) -> Direction:
        """It is written `over` a used one, if given: fresh pages are slow, and it needs many."""
        direction = {}
        for key in self.tensors if keys is None else keys:
            tensor = self.tensors[key]
            seed, size = next(self._seeds), self.sizes[key] if style == "tensor" else 1
            if over and key in over:
                move = floats.fill_with_noise(over[key], seed, size)
            else:
                move = floats.noise(tensor, seed, size)
            if style == "element" and key not in self._enlarged:
                _multiply(move, tensor)
            direction[key] = self._unpinned(key, move)
        return direction

    def offset(self, *, inward: bool) -> Direction:
        """A way off every kink and tie. `inward` keeps probabilities and the like in range."""
        offset = {}
        for key, tensor in self.tensors.items():
            values, size = tensor.double().nan_to_num(0, 0, 0), self.sizes[key]
            move = floats.noise(tensor, next(self._seeds), 1e-3) * values.abs().clamp(min=size)
            away = torch.where(values < 0, -move.abs(), move.abs())
            is_small = (values.abs() < size / 100) & ((values != 0) | inward)
            offset[key] = self._unpinned(key, away.where(is_small, -away if inward else move))
        return offset

    def pin_jumps(self, point: Point) -> list[int]:
        """Stop moving round numbers, such as labels and padding, if that makes the output jump."""
        pins = {}
        for key, tensor in self.tensors.items():
            is_round = floats.is_round(tensor)
            if is_round.any() and _jumps(point, {key: self.draw(keys=[key])[key] * is_round}):
                pins[key] = is_round
        if pins.keys() != self.tensors.keys() or not all(pin.all() for pin in pins.values()):
            self.pinned = pins
        return list(self.pinned)

    def enlarge(self, point: Point) -> bool:
        """Tiny values that are added to larger ones need steps of an ordinary size."""
        for key, size in self.sizes.items():
            if size < 1e-4 and point.measure(self.draw("unit", [key])).agrees:
                self.sizes[key] = 1.0
                self._enlarged.add(key)
        return bool(self._enlarged)

    def has_zeros(self) -> bool:
        return any(
            self._unpinned(key, (tensor == 0).double()).any()
            for key, tensor in self.tensors.items()
        )

    def parts(self, point: Point) -> dict[int, float]:
        """About how much each tensor adds to a slope."""
        gradients = {key: point.gradients.get(key) for key in self.sizes}
        return {
            key: 0.0 if gradient is None else self.sizes[key] * float(gradient.norm())
            for key, gradient in gradients.items()
        }

    def faint_groups(self, point: Point) -> list[list[int]]:
        """Tensors whose part in a slope is so small that the others would hide their errors."""
        parts = self.parts(point)
        groups = []
        top = max(parts.values())
        for high, low in ((1e-2, 1e-5), (1e-5, -1.0)):
            groups.append([key for key, part in parts.items() if low * top <= part < high * top])
        return [group for group in groups if group]

    def weights(self, subject: Rerunner, native: Values, paths: list[str]) -> Values:
        """Random weights that let every output, and every element, count about the same."""
        if len(paths) == 1 and native[paths[0]].numel() == 1:
            return {paths[0]: torch.full_like(native[paths[0]], SCALAR_WEIGHT)}
        changes = self._changes(subject, paths) if len(paths) > 1 else {}
        least = max(changes.values(), default=0.0) * 1e-6 or 1.0
        weights = {}
        for path in paths:
            value = native[path]
            outlier = (value.abs() / (10 * floats.typical(value) or 1.0)).clamp_(min=1)
            size = 1 / max(changes.get(path, 0.0), least)
            weights[path] = floats.noise(value, next(self._seeds), size) / outlier
        return weights

    def _changes(self, subject: Rerunner, paths: list[str]) -> dict[str, float]:
        with suppress(Failed):  # The step may leave the function's domain.
            here, there = subject.values(), subject.values(adjust=moving((self.draw(), 1e-6)))
            if floats.same_shapes(here, there):
                return {
                    p: floats.typical(floats.difference(there[p], here[p])) * 1e6 for p in paths
                }
        return {}

    def _unpinned(self, key: int, move: Tensor) -> Tensor:
        return move.masked_fill_(self.pinned[key], 0) if key in self.pinned else move


def _multiply(move: Tensor, tensor: Tensor) -> None:
    pieces = (whole.reshape(-1).split(floats.PIECE) for whole in (move, tensor))
    for moves, values in zip(*pieces, strict=True):
        moves.mul_(values).nan_to_num_(0, 0, 0)


def _jumps(point: Point, direction: Direction) -> bool:
    """A smooth function changes a thousand times less over a step a thousand times smaller."""
    for sign in (1, -1):
        far, near = (point.evaluate(direction, sign * step) for step in (1e-7, 1e-10))
        if far is None or near is None:
            return True
        rises = [abs(point.rise(values, point.centre)) for values in (far, near)]
        if rises[1] > max(rises[0] / 10, 1e-9 * point.size):
            return True
    return False
