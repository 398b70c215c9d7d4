"""Which of this program's tensors is which of A's. Values decide, never names or order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from gradproof.comparing.inside import sketches
from gradproof.comparing.records import Reading, Sketch

_CLOSE = 0.05  # relative; wide enough for other dtypes, and for weights that have drifted
_MOST_PARTS = 32


@dataclass(eq=False)
class Own:
    """A tensor of this program."""

    tensor: Tensor
    values: Tensor
    gradient: Tensor | None = None
    scale: float = 1.0  # a GradScaler's factor, if `tensor.grad` still has it

    @cached_property
    def value_sketch(self) -> Sketch:
        return sketches.sketch(self.values)

    @cached_property
    def gradient_sketch(self) -> Sketch | None:
        return None if self.gradient is None else sketches.sketch(self.gradient)


@dataclass(frozen=True)
class Window:
    """A matrix within a flattened tensor."""

    offset: int
    shape: tuple[int, int]
    strides: tuple[int, int]

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.offset)

    def cell(self, position: int) -> tuple[int, int] | None:
        """The row and column of an element of the flattened tensor, in a window not transposed."""
        row, column = divmod(position - self.offset, self.strides[0])
        return (row, column) if 0 <= row < self.shape[0] and column < self.shape[1] else None

    def position(self, row: int, column: int) -> int:
        return self.offset + row * self.strides[0] + column * self.strides[1]


@dataclass(frozen=True)
class Link:
    """`own` is A's tensor number `index`, or the windows of the two hold the same elements."""

    own: Own
    index: int
    windows: tuple[Window, Window] | None = None  # in ours, and in A's
    is_close: bool = True  # if not, they were only left over, with the same shape

    def sketch(self, values: Tensor, count: int) -> Sketch:
        """Of a tensor shaped like ours, laid out like A's, which has `count` elements."""
        if self.windows is None:
            return sketches.sketch(values)
        laid_out = values.new_zeros(count)
        self.windows[1].of(laid_out).copy_(self.windows[0].of(values.contiguous()))
        return sketches.sketch(laid_out)

    def copy(self, theirs: Tensor, ours: Tensor) -> None:
        """Both are flat."""
        if self.windows is None:
            ours.copy_(theirs)
        else:
            self.windows[0].of(ours).copy_(self.windows[1].of(theirs))


def match(ours: list[Own], theirs: dict[int, Reading]) -> list[Link]:
    """Whole tensors first, then transposed ones and blocks, and last what only has the shape."""
    links: list[Link] = []
    for find in (_whole, _blocks, _left_over):
        links += find(ours, theirs)
        linked, taken = {link.own for link in links}, {link.index for link in links}
        ours = [own for own in ours if own not in linked]
        theirs = {index: reading for index, reading in theirs.items() if index not in taken}
    return links


def _whole(ours: list[Own], theirs: dict[int, Reading]) -> Iterator[Link]:
    return _nearest([found for found in _same_size(ours, theirs) if found[0] < _CLOSE])


def _left_over(ours: list[Own], theirs: dict[int, Reading]) -> Iterator[Link]:
    return _nearest(
        [
            (cost, Link(link.own, link.index, is_close=False))
            for cost, link in _same_size(ours, theirs)
            if list(link.own.values.shape) == theirs[link.index].shape
        ]
    )


def _same_size(ours: list[Own], theirs: dict[int, Reading]) -> Iterator[tuple[float, Link]]:
    by_size = defaultdict(list)
    for index, reading in theirs.items():
        by_size[math.prod(reading.shape)].append(index)
    for own in ours:
        for index in by_size[own.values.numel()]:
            gradients = (own.gradient_sketch, theirs[index].gradient)
            directions = [each.sums if each else [] for each in gradients]
            cost = _cost(own.value_sketch.sums, theirs[index].value.sums, *directions)
            yield cost, Link(own, index)


def _nearest(candidates: list[tuple[float, Link]]) -> Iterator[Link]:
    used: set[Own | int] = set()
    for _, link in sorted(candidates, key=lambda candidate: candidate[0]):
        if used.isdisjoint((link.own, link.index)):
            used.update((link.own, link.index))
            yield link


def _cost(
    ours: Sequence[float],
    theirs: Sequence[float],
    our_gradient: Sequence[float],
    their_gradient: Sequence[float],
) -> float:
    """Many tensors start as all zeros or all ones. The direction of the gradient breaks ties."""
    distance = math.dist(ours, theirs) / (max(math.hypot(*ours), math.hypot(*theirs)) or 1)
    norms = math.hypot(*our_gradient), math.hypot(*their_gradient)
    cosine = float(not any(norms))
    if all(0 < norm < math.inf for norm in norms):
        product = sum(x * y for x, y in zip(our_gradient, their_gradient, strict=True))
        cosine = product / norms[0] / norms[1]
    return distance + 1e-6 * (1 - cosine) if math.isfinite(distance) else math.inf


def _blocks(ours: list[Own], theirs: dict[int, Reading]) -> Iterator[Link]:
    candidates = [
        (-math.prod(windows[0].shape), cost, Link(own, index, windows))
        for own in ours
        for index, reading in theirs.items()
        for windows in _layouts(list(own.values.shape), reading.shape)
        if (cost := _block_cost(own, reading, *windows)) < _CLOSE
    ]
    used: dict[Own | int, list[Window]] = defaultdict(list)
    for _, _, link in sorted(candidates, key=lambda candidate: candidate[:2]):
        assert link.windows is not None
        sides: list[tuple[Own | int, Window]] = [
            (link.own, link.windows[0]),
            (link.index, link.windows[1]),
        ]
        if not any(_overlap(window, other) for key, window in sides for other in used[key]):
            for key, window in sides:
                used[key].append(window)
            yield link


def _block_cost(own: Own, reading: Reading, ours: Window, theirs: Window) -> float:
    """By those of A's samples that lie in the window."""
    cells = map(theirs.cell, sketches.positions(math.prod(reading.shape)))
    inside = {sample: ours.position(*cell) for sample, cell in enumerate(cells) if cell}
    if not inside:
        return math.inf

    def at(values: Tensor | None) -> list[float]:
        return [] if values is None else values.reshape(-1)[list(inside.values())].tolist()

    def among(sketch: Sketch | None) -> list[float]:
        return [] if sketch is None else [sketch.samples[sample] for sample in inside]

    values = at(own.values), among(reading.value)
    gradients = at(own.gradient), among(reading.gradient)
    return _cost(*values, *gradients)


def _layouts(ours: list[int], theirs: list[int]) -> Iterator[tuple[Window, Window]]:
    """The ways in which the smaller tensor, or its transpose, can be a block of the larger."""
    if math.prod(ours) <= math.prod(theirs):
        yield from _fittings(ours, theirs)
        return
    for small, large in _fittings(theirs, ours):
        if small.strides[1] != 1:  # A's window is never the transposed one
            small, large = _transposed(small), _transposed(large)
        yield large, small


def _fittings(small: list[int], large: list[int]) -> Iterator[tuple[Window, Window]]:
    """The smaller tensor's window and the larger one's."""
    if len(small) == len(large) - 1:  # one of a stack
        small = [1, *small]
    for axis, start in _places(small, large):
        rows, inner = math.prod(large[:axis]), math.prod(large[axis + 1 :])
        shape = (rows, small[axis] * inner)
        yield (
            Window(0, shape, (shape[1], 1)),
            Window(start * inner, shape, (large[axis] * inner, 1)),
        )
    if len(small) == 2 and min(small) > 1:
        shape = (small[1], small[0])
        for axis, start in _places(list(shape), large):
            offset = start if axis else start * large[1]
            yield Window(0, shape, (1, small[1])), Window(offset, shape, (large[1], 1))


def _places(small: list[int], large: list[int]) -> Iterator[tuple[int, int]]:
    """Each axis along which the larger may have been put together, with a start on that axis."""
    for axis in range(len(large) if len(small) == len(large) else 0):
        if small[:axis] + small[axis + 1 :] == large[:axis] + large[axis + 1 :]:
            yield from ((axis, start) for start in _starts(small[axis], large[axis]))


def _starts(part: int, whole: int) -> Sequence[int]:
    unit = math.gcd(part, whole)
    if whole // unit > _MOST_PARTS:
        return [0] if whole < 2 * part else []  # such as a vocabulary that was padded
    return range(0, whole - part + 1, unit)


def _transposed(window: Window) -> Window:
    return Window(window.offset, window.shape[::-1], window.strides[::-1])


def _overlap(first: Window, second: Window) -> bool:
    """Blocks of one tensor are cut along one axis, so one holds the other's first element."""
    first, second = (w if w.strides[1] == 1 else _transposed(w) for w in (first, second))
    return bool(first.cell(second.offset) or second.cell(first.offset))
