"""The readings of one step: the program's own, or those that answer A's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradproof._torch import private
from gradproof.comparing.inside import sketches
from gradproof.comparing.inside.matching import Link, Own, match
from gradproof.comparing.records import (
    FLOAT32,
    RankFolder,
    Reading,
    Setting,
    Sketch,
    Step,
    apply_alike,
    load,
)


class Leading:
    """Step `number` of A's first run. Whole gradients go into `folder`, if there is one."""

    def __init__(self, number: int, folder: RankFolder | None) -> None:
        self._number, self._folder = number, folder
        self._trained: list[tuple[Tensor, Reading]] = []

    def begin(self, weights: list[Own], settings: dict[int, list[Setting]]) -> None:
        """`settings` are those of each weight's optimizer, by the weight's id."""
        for own in weights:
            if self._folder is not None and own.gradient is not None:
                sketches.save(own.gradient, self._folder.gradient(self._number, len(self._trained)))
            self._trained.append((own.tensor, _reading(own, settings.get(id(own.tensor), []))))

    def end(self, named: dict[str, Tensor]) -> Step:
        """It is called again if another optimizer steps, as a GAN's second one does."""
        names = {id(tensor): name for name, tensor in named.items()}
        readings = [
            replace(reading, name=names[id(tensor)], after=_sketch_now(tensor))
            for tensor, reading in self._trained
        ]
        for own in others(named, [tensor for tensor, _ in self._trained]):
            readings.append(
                replace(_reading(own, []), name=names[id(own.tensor)], is_trained=False)
            )
        return Step([replace(reading, own_names=[reading.name]) for reading in readings])


class Following:
    """Step `number` of any other run.

    Each weight is given A's gradient in place of its own, so round-off does not grow from step to
    step, and the updates can be compared as closely as the gradients.
    """

    def __init__(self, number: int, leader: RankFolder, nudge: float) -> None:
        self._number, self._leader, self._nudge = number, leader, nudge
        step: Step = load(leader.step(number)) if leader.step(number).exists() else Step()
        self._theirs = dict(enumerate(step.readings))
        self._free = dict(self._theirs)
        self._trained: list[tuple[Link, Reading]] = []
        self._extra: list[tuple[Tensor, Reading]] = []

    @property
    def has_other_weights(self) -> bool:
        return not all(link.is_close for link, _ in self._trained)

    def begin(self, weights: list[Own], settings: dict[int, list[Setting]]) -> None:
        links = match(weights, self._free)
        for link in links:
            reading = self._answer(link, settings.get(id(link.own.tensor), []))
            self._trained.append((link, reading))
            if link.windows is None:  # other blocks of a tensor may be with another optimizer
                del self._free[link.index]
        for link, reading in self._trained[len(self._trained) - len(links) :]:
            if apply_alike(reading.settings, self._theirs[link.index].settings):
                self._give_gradient(link)
        linked = {link.own for link in links}
        self._extra += [(own.tensor, _reading(own, [])) for own in weights if own not in linked]
        for own in weights:  # a gathered or unscaled copy is not needed again
            own.gradient, own.values = None, own.tensor

    def _answer(self, link: Link, settings: list[Setting]) -> Reading:
        own, theirs = link.own, self._theirs[link.index]
        if link.windows is None:
            reading = _reading(own, settings)
        else:
            count = math.prod(theirs.shape)
            value = link.sketch(own.values, count)
            gradient = None if own.gradient is None else link.sketch(own.gradient, count)
            reading = Reading("", [], _epsilon(own), value, value, gradient, True, settings)
        return replace(reading, name=theirs.name, shape=theirs.shape)

    def _give_gradient(self, link: Link) -> None:
        file, gradient = self._leader.gradient(self._number, link.index), link.own.tensor.grad
        if gradient is None or gradient.is_sparse or private.is_sharded(gradient):
            return
        if file.exists():
            theirs = sketches.read(file)
            if self._nudge:  # some optimizers magnify round-off
                sketches.nudge(theirs, 8 * FLOAT32)
            with sketches.editing(gradient) as ours:
                link.copy(theirs * link.own.scale if link.own.scale != 1 else theirs, ours)

    def end(self, named: dict[str, Tensor]) -> Step:
        names = {id(tensor): name for name, tensor in named.items()}
        answers = []
        for link, reading in self._trained:
            values = sketches.numbers(link.own.tensor)
            assert values is not None
            answers.append(
                (link, replace(reading, after=link.sketch(values, math.prod(reading.shape))))
            )
        taken = {link.index for link, _ in answers}
        trained = [link.own.tensor for link, _ in answers] + [tensor for tensor, _ in self._extra]
        left = {index: reading for index, reading in self._theirs.items() if index not in taken}
        for link in match(list(others(named, trained)), left):
            answers.append((link, replace(self._answer(link, []), is_trained=False)))
        whole: dict[int, Reading] = {}
        for link, reading in answers:
            part = replace(reading, own_names=[names[id(link.own.tensor)]])
            whole[link.index] = _joined(whole[link.index], part) if link.index in whole else part
        extra = [replace(reading, name=names[id(tensor)]) for tensor, reading in self._extra]
        return Step(list(whole.values()), extra)


def others(named: dict[str, Tensor], trained: list[Tensor]) -> Iterator[Own]:
    """Buffers, frozen weights and averaged copies. Masks of infinities are left out."""
    ids = set(map(id, trained))
    for tensor in named.values():
        if id(tensor) not in ids and (values := sketches.numbers(tensor)) is not None:
            own = Own(tensor, values, sketches.numbers(tensor.grad) if tensor.is_leaf else None)
            if math.isfinite(own.value_sketch.norm):
                yield own


def _reading(own: Own, settings: list[Setting]) -> Reading:
    shape, value = list(own.values.shape), own.value_sketch
    return Reading("", shape, _epsilon(own), value, value, own.gradient_sketch, True, settings)


def _epsilon(own: Own) -> float:
    return torch.finfo(own.values.dtype).eps


def _sketch_now(tensor: Tensor) -> Sketch:
    values = sketches.numbers(tensor)
    assert values is not None
    return sketches.sketch(values)


def _joined(first: Reading, second: Reading) -> Reading:
    """Two blocks of one of A's tensors."""
    gradients = [each.gradient for each in (first, second) if each.gradient is not None]
    return replace(
        first,
        before=first.before + second.before,
        after=first.after + second.after,
        gradient=sum(gradients[1:], gradients[0]) if gradients else None,
        own_names=first.own_names + second.own_names,
    )
