"""Checks each optimizer step between recorded steps, for the price of its gradients' norms."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from functools import partial
from types import FrameType

import torch

from gradproof._torch import private, readings, stats
from gradproof.capture.forward.recorder import Recorder
from gradproof.capture.guard.nan_log import NanLog, not_finite
from gradproof.capture.guard.requests import RecordingRequests
from gradproof.capture.guard.shapes import Shape
from gradproof.capture.state.steps import RunningStep, parameters_of, rates_of
from gradproof.source.sites import Site
from gradproof.trace.ledger import Norms
from gradproof.trace.training import Leaf, Optimizer, Step, bits

# Steps without a gradient, and with one of zero, after which the rules have something to say.
_MISSING_FOR, _ZERO_FOR = 3, 16


@dataclass
class _LastStep:
    """One optimizer, as it was at its last step."""

    record: Optimizer
    layout: list[tuple[int, bool]]  # each parameter's id, and whether it requires a gradient
    leaves: list[Leaf]  # those that do
    trainable: int
    ended: dict[str, int] = field(default_factory=dict)  # leaves that recording was requested for
    # Some leaves, each with the id and the version of the gradient that the last step applied.
    applied: list[tuple[Leaf, int, int]] = field(default_factory=list)
    uncleared: int = 0  # the leaves that were last found so


class StepMonitor:
    """Has the methods of `StepLog`."""

    def __init__(self, recorder: Recorder, requests: RecordingRequests, nans: NanLog) -> None:
        self._recorder, self._trace = recorder, recorder.trace
        self._requests, self._nans = requests, nans
        self._posts: MutableMapping[torch.optim.Optimizer, _LastStep] = weakref.WeakKeyDictionary()

    def begin(self, optimizer: torch.optim.Optimizer, site: Site, frame: FrameType) -> RunningStep:
        post = self._posts.get(optimizer)
        layout = [(id(tensor), tensor.requires_grad) for tensor in parameters_of(optimizer)]
        if post is not None and post.layout == layout and post.record.calls:
            step = Step(site, self._trace.count_step(post.record))
            post.record.note_rates(rates_of(optimizer), step.number)
        else:
            full = self._recorder.steps.begin(optimizer, site, frame)
            step, leaves = full.step, [leaf for leaf in full.leaves if leaf.trainable]
            if post is None or post.layout != layout:
                if post is not None or not full.record.earlier_calls:
                    self._requests.add("parameters", step.number)
                post = self._posts[optimizer] = _LastStep(full.record, layout, leaves, bits(leaves))
        step.trainable = post.trainable
        return RunningStep(optimizer, post.record, post.leaves, step, [])

    def read_gradients(self, running: RunningStep) -> None:
        running.has_read = True
        skips = "found_inf" in vars(running.optimizer)  # a fused one is left to skip an overflow
        norms = stats.norms(self._recorder.gradients.grads(running.leaves))
        read = partial(self._read, self._posts[running.optimizer], running.step, skips)
        self._recorder.readings.later(read, norms)

    def _read(self, post: _LastStep, step: Step, skips: bool, norms: Norms) -> None:
        step.non_finite = not_finite(post.leaves, norms)
        step.skipped |= skips and bool(step.non_finite)
        flowing = [leaf for leaf, norm in zip(post.leaves, norms, strict=True) if norm]
        for leaf in flowing:
            leaf.gradients.note(step.number)
            leaf.nonzero_gradients.note(step.number)
        if len(flowing) == len(norms):
            step.present = step.fresh = post.trainable
            post.ended.clear()
        else:
            step.present = step.fresh = bits(flowing)
            self._look_for_ends(post, step, norms)
        self._nans.before_update(post.record, step)

    def _look_for_ends(self, post: _LastStep, step: Step, norms: Norms) -> None:
        pairs = list(zip(post.leaves, norms, strict=True))
        for kind, patience, leaves in (
            ("no gradient", _MISSING_FOR, [leaf for leaf, norm in pairs if not norm]),
            ("zero gradient", _ZERO_FOR, [leaf for leaf, norm in pairs if norm == 0]),
        ):
            ended = [f for f in leaves if f.nonzero_gradients.has_ended(step.number, patience)]
            if new := [leaf for leaf in ended if not leaf.bit & post.ended.get(kind, 0)]:
                self._requests.add(kind, max(leaf.nonzero_gradients.last for leaf in new) + 1)
            post.ended[kind] = bits(ended)
        # Each set of places is a kind of its own, so many like models don't use up its turns.
        never = [n for n, (f, _) in enumerate(pairs) if not f.nonzero_gradients.last]
        if never and post.record.calls == _MISSING_FOR and not post.record.earlier_calls:
            self._requests.add(f"no gradient for {never}", step.number - _MISSING_FOR)

    def end(self, running: RunningStep) -> None:
        if not running.has_read:
            self.read_gradients(running)
        record, gradients = running.record, self._recorder.gradients
        self._trace.running_step = 0
        record.calls += 1
        gradients.tell(gradients.ledger.stepped, record, running.step, [], [])
        post = self._posts[running.optimizer]
        turn = record.calls % max(len(post.leaves), 1)  # all are looked at in turn
        some = self._gradients_of([*post.leaves[:1], *post.leaves[-1:], *post.leaves[turn:][:1]])
        post.applied = [(leaf, id(g), private.version(g)) for leaf, g in some]
        if some and not readings.is_prompt(some[0][1]):  # once a NaN is known, it has spread
            self._nans.weigh(post.leaves)

    def before_backward(self, shape: Shape) -> None:
        """Is a gradient that a step has applied still there, about to be added to?"""
        for post in self._posts.values():
            if reached := [leaf for leaf, _, _ in post.applied if shape.reached & leaf.bit]:
                now = [(f, id(g), private.version(g)) for f, g in self._gradients_of(reached)]
                uncleared, post.applied = bits(each[0] for each in now if each in post.applied), []
                if uncleared & ~post.uncleared:
                    self._requests.add("uncleared", self._trace.step_of(shape.reached))
                post.uncleared = post.uncleared & ~bits(reached) | uncleared

    def _gradients_of(self, leaves: list[Leaf]) -> list[tuple[Leaf, torch.Tensor]]:
        pairs = zip(leaves, self._recorder.gradients.grads(leaves), strict=True)
        return [(leaf, gradient) for leaf, gradient in pairs if gradient is not None]
