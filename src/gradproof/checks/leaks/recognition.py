"""Finds the inputs, the prediction and its target on a tape, and what their axes stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof.checks.leaks.tape import Node, Slot, Tape
from gradproof.trace import optable

_SCORES = optable.LOSSES - {"cosine_similarity", "dist", "cdist", "pairwise_distance", "ctc_loss"}
_CATEGORICAL = ("cross_entropy", "nll_loss")
_LOOKUPS = ("embedding", "embedding_bag")
_KEEPS_ELEMENTS = optable.RESHAPES - {"expand", "expand_as", "broadcast_to"}
_LEAST_MATCHES = 8


@dataclass(eq=False)
class Input:
    """Data that enters a layer, as it was before any reshape."""

    slot: Slot
    values: Tensor
    vocabulary: int = 0  # for ids

    def changed(self, where: Tensor) -> Tensor:
        """Other values at these places. `where` broadcasts over the leading axes."""
        values = self.values
        where = where.view(*where.shape, *[1] * (values.dim() - where.dim())).to(values.device)
        if self.vocabulary:
            return torch.where(where, (values + self.vocabulary // 2) % self.vocabulary, values)
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        size = float(values.float().nan_to_num().std()) or 1.0
        return torch.where(where, values + (size * noise).to(values), values)


@dataclass
class Prediction:
    slot: Slot
    node: Node  # the loss, or else the last layer
    target: Tensor | None = None
    class_axis: int | None = None
    ignored: int = -100

    def rows(self, changed: Tensor) -> Tensor:
        """With the classes merged, so that it has the target's shape."""
        return (changed if self.class_axis is None else changed.any(self.class_axis)).cpu()


class Timing(NamedTuple):
    """The targets are the input, `shift` positions on."""

    input: Input
    axis: int  # of the input
    shift: int
    sample: Tensor  # these two give each row of the prediction its place in the input
    position: Tensor
    is_scored: Tensor

    @property
    def batch_axis(self) -> int | None:
        values = self.input.values
        if self.axis:
            return 0
        return 1 if values.dim() > (1 if self.input.vocabulary else 2) else None


def predictions(tape: Tape) -> list[Prediction]:
    """The first arguments of the loss functions, largest first; or else the last layer's result."""
    found = []
    for node in tape.nodes:
        if node.name in _SCORES and len(node.inputs) > 1 and node.inputs[0].held is None:
            scores, target = node.inputs[:2]
            axis = 1 if node.name in _CATEGORICAL and len(scores.shape) > 1 else None
            found.append(
                Prediction(scores, node, target.held, axis, node.kwargs.get("ignore_index", -100))
            )
    layers = [node for node in tape.nodes if node.name in optable.LAYERS and node.uses_weights]
    last = [_scored_by_hand(tape, node) for node in layers[-1:]]
    return sorted(found, key=lambda each: -each.slot.shape.numel()) or last


def _scored_by_hand(tape: Tape, layer: Node) -> Prediction:
    """Its targets are the integers, one for each row, that pick from it afterwards."""
    scores = layer.outputs[0]
    for node in tape.nodes[tape.nodes.index(layer) :]:
        for slot in node.inputs[1:] if node.name in ("gather", "take_along_dim") else ():
            if slot.held is not None and slot.shape.numel() == scores.shape[:-1].numel() > 1:
                return Prediction(scores, node, slot.held.reshape(scores.shape[:-1]), -1)
    return Prediction(scores, layer)


def inputs(nodes: list[Node]) -> list[Input]:
    """Ids and large inputs first. Positions are not data."""
    entering: dict[Slot, int] = {}
    for node in nodes:
        first = node.inputs[0] if node.inputs else None
        if first and first.held is not None and not first.is_weight and node.uses_weights:
            if (
                node.name in _LOOKUPS
                and not _counts(first)
                and not (first.node and first.node.uses_weights)
            ):
                entering[_before_reshapes(first)] = node.inputs[1].shape[0]
            elif (
                first.is_float and node.name in optable.LAYERS | optable.PRODUCTS - optable.SCALINGS
            ):
                is_matrix = node.name not in optable.LAYERS and not any(
                    s.is_weight for s in node.inputs
                )
                entering.update({} if is_matrix else {_before_reshapes(first): 0})
    # A loop over time takes one step after the other out of one tensor.
    wholes = Counter(_whole(slot) for slot in entering)
    entering = {(_whole(s) if wholes[_whole(s)] > 1 else s): size for s, size in entering.items()}
    found = [
        Input(s, s.held, size)
        for s, size in entering.items()
        if s.held is not None and s.shape and size != 1
    ]
    return sorted(found, key=lambda each: -each.values.numel() * (64 if each.vocabulary else 1))


def _before_reshapes(slot: Slot) -> Slot:
    while (node := slot.node) and node.inputs and node.inputs[0].held is not None:
        is_scaling = (
            slot.is_float and len(node.inputs) == 1 and node.name in optable.SCALINGS | {"pad"}
        )
        is_same_kind = node.inputs[0].is_float == slot.is_float
        if not ((node.name in _KEEPS_ELEMENTS and is_same_kind) or is_scaling):
            break
        slot = node.inputs[0]
    return slot


def _whole(slot: Slot) -> Slot:
    node = slot.node
    is_part = node and node.name in ("getitem", "unbind") and len(node.inputs) == 1
    return (
        _before_reshapes(node.inputs[0])
        if node and is_part and len(node.inputs[0].shape) > len(slot.shape)
        else slot
    )


def _counts(slot: Slot) -> bool:
    """Is it made from `arange` and constants alone?"""
    slots = [slot]
    for each in slots:
        if (
            each.node is None
            or each.node.name.startswith("rand")
            or each.node.name in optable.CONSTRUCTORS - {"arange", "full", "full_like"}
        ):
            return False
        slots += [
            parent
            for parent in each.node.inputs
            if each.node.name not in optable.TEMPLATES and parent not in slots
        ]
    return any(each.node and each.node.name == "arange" for each in slots)


def timings(candidates: list[Input], prediction: Prediction) -> Iterator[Timing]:
    target = prediction.target
    for each in candidates if target is not None else ():
        assert target is not None
        if each.vocabulary and each.values.dim() == 2 and not target.is_floating_point():
            yield from _token_timings(each, target.cpu(), prediction.ignored)
        elif not each.vocabulary and target.shape == each.values.shape == prediction.slot.shape:
            yield from _series_timings(each, target)


def _token_timings(ids: Input, target: Tensor, ignored: int) -> Iterator[Timing]:
    for axis in (1, 0):
        rows = ids.values.cpu().movedim(axis, 1)
        count, steps = rows.shape
        length = target.numel() // count
        if target.numel() % count or not steps - 2 <= length <= steps or length < 3:
            continue
        grid = torch.meshgrid(torch.arange(count), torch.arange(length), indexing="ij")
        for sample, position in (grid, [each.T for each in grid]):
            sample, position = sample.reshape(target.shape), position.reshape(target.shape)
            is_scored = target != ignored
            is_told = (
                is_scored & (target != target[is_scored].mode()[0])
                if is_scored.any()
                else is_scored
            )
            shifts = []
            for shift in range(3):
                known = is_told & (position + shift < steps)
                equal = rows[sample[known], position[known] + shift] == target[known]
                shifts += [shift] * bool(
                    len(equal) >= _LEAST_MATCHES and equal.float().mean() > 0.97
                )
            if len(shifts) == 1:
                yield Timing(ids, axis, shifts[0], sample, position, is_scored)
                return


def _series_timings(series: Input, target: Tensor) -> Iterator[Timing]:
    values = series.values
    for axis, steps in enumerate(
        values.shape[:3] if not torch.equal(values, target.to(values)) else ()
    ):
        for shift in range(1, min(steps - 2, 9)):
            later, earlier = (
                values.narrow(axis, shift, steps - shift),
                target.narrow(axis, 0, steps - shift),
            )
            if torch.equal(later, earlier.to(later)):
                other = int(not axis and values.dim() > 2)
                index = [
                    _along(torch.arange(values.shape[n]), n, values.dim()).expand(values.shape)
                    for n in (other, axis)
                ]
                sample = index[0] if other != axis else torch.zeros_like(index[0])
                yield Timing(
                    series, axis, shift, sample, index[1], torch.ones_like(sample, dtype=torch.bool)
                )
                return


def _along(vector: Tensor, axis: int, dims: int) -> Tensor:
    return vector.view([-1 if n == axis else 1 for n in range(dims)])


class Padding(NamedTuple):
    axis: int  # of the positions, 0 or 1
    where: Tensor  # over the first two axes
    value: int | None


def padding(data: Input) -> Padding | None:
    """One value that fills only the ends of rows, to different lengths."""
    values = data.values.cpu()
    if data.vocabulary and values.dim() == 2:
        corners = torch.cat([values[0], values[-1], values[:, 0], values[:, -1]])
        fills = [(values == value, value) for value, _ in Counter(corners.tolist()).most_common(3)]
    else:
        fills = [((values == 0).all(2), None)] if values.dim() == 3 else []
    for where, value in fills:
        for axis in (1, 0):
            rows = where.movedim(axis, 1).int()
            lengths = rows.sum(1)
            is_at_end = (rows.diff(dim=1) >= 0).all() or (rows.diff(dim=1) <= 0).all()
            is_ragged = len(lengths.unique()) > 1 and 2 <= lengths.max() < rows.shape[1]
            # A few tokens can stand at the ends by chance.
            is_common = lengths.count_nonzero() > len(lengths) / 2
            if is_at_end and is_ragged and lengths.sum() >= (4 if is_common else 12):
                return Padding(axis, where, value)
    return None


def documents(nodes: list[Node], timing: Timing) -> Tensor | None:
    """For rows with position ids that restart, the number of each position's document."""
    for slot in (slot for node in nodes for slot in node.inputs):
        is_alike = slot.shape == timing.input.values.shape and slot is not timing.input.slot
        if (
            is_alike
            and not slot.is_float
            and slot.held is not None
            and slot.held.dtype == torch.long
        ):
            ids = slot.held.cpu().movedim(timing.axis, 1)
            starts = (ids[:, 1:] == ids[:, :1]) & (ids[:, :-1] > ids[:, :1] + 1)
            counts_up = ids.diff(dim=1) == 1
            if (counts_up | (ids[:, 1:] == ids[:, :1])).all() and (
                starts[:, :-1] & counts_up[:, 1:]
            ).any():
                return torch.nn.functional.pad(starts.cumsum(1), (1, 0))
    return None


class Batching(NamedTuple):
    axis: int
    is_shuffled: bool = False


def batching(slot: Slot) -> Batching | None:
    """How the program put the batch together, if that was seen."""
    while node := slot.node:
        index = node.args[1] if node.name == "getitem" else None
        first = index[0] if isinstance(index, tuple) and index else index
        if node.name == "stack" and node.site.within("data/_utils/collate.py"):
            return Batching(0)
        if isinstance(first, Slot) and first.held is not None and first.held.dim() == 1:
            is_order = first.held.dtype == torch.long and bool((first.held.diff() < 0).any())
            return Batching(0, True) if is_order else None
        if isinstance(first, slice) and first != slice(None):
            return Batching(0)
        keeps_rows = node.inputs and node.inputs[0].shape[:1] == slot.shape[:1]
        if not (keeps_rows and node.name in optable.CASTS | optable.ELEMENTWISE | {"getitem"}):
            return None
        slot = node.inputs[0]
    return Batching(0) if slot.is_rows_of_more else None
