"""Decides which unrecorded pass, or step, a NaN in the gradients or the weights has come from."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

from gradproof._torch import readings, stats
from gradproof.capture.forward.recorder import Recorder
from gradproof.capture.guard.evidence import Evidence
from gradproof.capture.guard.labels import Labels
from gradproof.trace.ledger import Norms, not_finite
from gradproof.trace.records import NonFinite, NonFiniteWeights
from gradproof.trace.training import Leaf, Optimizer, Step, bits, union

_MOST_PASSES = 256  # between two steps
_MOST_LINES = 8
_IDLE_PASSES = 32  # with no step, before the gradients are looked at
_SKIPS = 2  # in a row, before a scaler's overflow is looked into
_RECHECK = 16  # steps; the program may go back to a checkpoint


class NanLog:
    """Fills `trace.non_finite` and `trace.non_finite_weights`, as in recorded steps."""

    def __init__(self, recorder: Recorder, labels: Labels) -> None:
        self._recorder, self._trace, self._labels = recorder, recorder.trace, labels
        self.spoiled = 0  # weights that are not finite. While there are any, all else follows.
        self._passes: deque[Evidence] = deque(maxlen=_MOST_PASSES)  # that no step has applied
        self._last_step: dict[Optimizer, Step] = {}
        self._since_step = self._longest_run = 0  # passes

    def start_afresh(self) -> None:
        """Take over from the recorded steps, before the trace forgets them."""
        self.spoiled |= self._trace.spoiled
        self._last_step = {each: each.latest for each in self._trace.optimizers if each.steps}
        self._passes.clear()

    def before_backward(self) -> None:
        """With no optimizer to watch, the weights show what the program did with the last pass."""
        if self.spoiled and not self._trace.step % _RECHECK:
            self.weigh(list(self._trace.each(self.spoiled)))
        elif not (self._last_step or self.spoiled) and self._passes:
            self.weigh(list(self._trace.each(self._passes[-1].shape.reached)))

    def after_backward(self, evidence: Evidence) -> None:
        def keep(losses: list[float | None]) -> None:
            evidence.losses = losses
            self._passes.append(evidence)

        if evidence.was_searched:  # before the program can repair the gradients, or clear them
            leaves = [leaf for _, leaf in evidence.shape.leaves]
            norms = readings.now(stats.norms(self._recorder.gradients.grads(leaves)))
            evidence.is_harmless = not not_finite(leaves, norms)
        self._recorder.readings.later(keep, evidence.losses)
        self._since_step += 1
        if self._since_step == max(_IDLE_PASSES, 4 * self._longest_run) and self._last_step:
            leaves = [leaf for _, leaf in evidence.shape.leaves if leaf.optimizers]
            norms = stats.norms(self._recorder.gradients.grads(leaves))
            self._recorder.readings.later(partial(self._stalled, leaves), norms)

    def _stalled(self, leaves: list[Leaf], norms: Norms) -> None:
        """The steps have stopped coming. Is the program skipping them all, for a NaN that stays?"""
        spoiled = not_finite(leaves, norms)
        if spoiled and not self.spoiled and (found := self._blame(list(self._passes), spoiled)):
            found.skipped_since = len(self._passes)

    def before_update(self, optimizer: Optimizer, step: Step) -> None:
        """The norms of the gradients that this step is given have arrived."""
        passes = [each for each in self._passes if each.shape.reached & optimizer.leaves]
        is_ahead = self._trace.running_step == step.number and self._recorder.readings.is_current
        if step.non_finite and is_ahead and self._is_news(optimizer, step):
            self.weigh_all()  # is this the cause, or the effect of an earlier step?
        if self._is_news(optimizer, step) and (step.non_finite or any(p.is_lost for p in passes)):
            found = self._blame(passes[::-1], step.non_finite)  # it may have cleared older NaNs
            if found is not None:
                found.step = step.number - (optimizer.skips_in_a_row if step.skipped else 0)
        self._since_step, self._longest_run = 0, max(self._longest_run, self._since_step)
        if not step.skipped:
            self.spoiled |= step.non_finite
            self._last_step[optimizer] = step
        others = union(each.leaves for each in self._last_step if each is not optimizer)
        waiting = [p for p in self._passes if p.shape.reached & others and p.step >= step.number]
        self._passes = deque(waiting, maxlen=_MOST_PASSES)

    def _is_news(self, optimizer: Optimizer, step: Step) -> bool:
        return not self.spoiled and (not step.skipped or optimizer.skips_in_a_row == _SKIPS - 1)

    def _blame(self, passes: list[Evidence], leaves: int) -> NonFinite | None:
        """Enter the first of these passes that shows where the NaN of the leaves was made."""
        found, known = None, self._trace.non_finite
        for evidence in (each for each in passes if leaves or each.is_lost):
            with readings.waits_allowed():
                attempt = evidence.locate(self._labels, leaves & evidence.shape.reached)
            if attempt.nan_source is not None or evidence.is_lost:
                found = attempt
                break
            found = found or attempt
        if leaves:  # what the program has got over is no part of this
            known.clear()
        if found is not None and len(known) < _MOST_LINES:
            known.setdefault((found.nan_source or found.backward).site, found)
        return found

    def weigh_all(self) -> None:
        """This waits for the device."""
        self._recorder.readings.deliver(wait=True)
        leaves = [leaf for leaf in self._trace.leaves if leaf.has_moved or leaf.optimizers]
        self._weighed(leaves, readings.now(self._norms(leaves)))

    def weigh(self, leaves: list[Leaf]) -> None:
        self._recorder.readings.later(partial(self._weighed, leaves), self._norms(leaves))

    def _norms(self, leaves: list[Leaf]) -> list[Any]:
        return stats.norms([self._recorder.registry.tensor_of(leaf) for leaf in leaves])

    def _weighed(self, leaves: list[Leaf], norms: Norms) -> None:
        spoiled = not_finite(leaves, norms)
        if spoiled and not self.spoiled:
            steps = [pair for pair in self._last_step.items() if pair[0].leaves & spoiled]
            if steps:
                optimizer, step = max(steps, key=lambda pair: pair[1].last or pair[1].number)
                found = NonFiniteWeights(optimizer, step.site, step.last or step.number, spoiled)
                self._trace.non_finite_weights[:] = [found]
            else:
                self._blame(list(self._passes)[::-1], spoiled)
        if spoiled or self.spoiled:
            self.spoiled = self.spoiled & ~bits(leaves) | spoiled
        if not self._last_step:
            lost = None if self.spoiled else self._blame(list(self._passes), 0)
            if lost is not None and lost.leaves:  # the weights are sound: it was skipped by hand
                self._trace.non_finite.clear()
            self._passes.clear()
