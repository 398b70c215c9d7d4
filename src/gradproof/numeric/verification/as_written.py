"""A function under `verify`, in the dtypes that it was written for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, Inconclusive
from gradproof.numeric.rerun.fidelity import require_repeatable
from gradproof.numeric.rerun.rerunner import Run
from gradproof.numeric.verification.baseline import Baseline
from gradproof.numeric.verification.own_precision import (
    GLANCE,
    THOROUGH,
    Check,
    Outputs,
    Reading,
    Tensors,
)
from gradproof.numeric.verification.stop_gradients import Stops
from gradproof.report import wording

Readings = list[tuple[list[int], Reading]]  # each for a group of tensors

_MOST_GROUPS = 8  # each takes some hundred evaluations


class AsWritten:
    """Runs it with some tensors replaced, and with its stop-gradients held."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._subject = baseline, baseline.subject
        self.stops = Stops(baseline.holds)
        with self._subject.run(None, observers=[self.stops]) as run:
            live = [path for path in baseline.paths if run.outputs[path].requires_grad]
        self._paths = live or baseline.paths
        if rest := [path for path in baseline.paths if path not in self._paths]:
            baseline.notes.append(f"not checked: {wording.some(rest, 4)}, which has no gradient")
        # Holding a stop-gradient takes a mode, and compiled code can't run under one.
        self.is_bare = not any(map(baseline.holds.at, self.stops.found))
        if self.is_bare and not self._subject.native_run.is_compiled:
            self.is_bare = self._subject.is_predictable and self._works_bare(run.values)

    def readings(self) -> Readings:
        """For each tensor, or for a few groups of them if there are many."""
        subject, bits = self._subject, min(self._subject.native_run.bits, 24)
        self._baseline.require_exact_gradient()
        if keys := self._baseline.non_finite:
            raise Inconclusive(f"the gradient of {subject.name_of(keys[0])} is non-finite")
        centre = dict(self.outputs({}))
        require_repeatable(subject, centre, dict(self.outputs({})), bits)
        tensors = self._movable()
        size = -(-len(tensors) // _MOST_GROUPS)
        groups = [list(tensors)[first : first + size] for first in range(0, len(tensors), size)]
        found, effort = [], THOROUGH
        for group in groups:
            moved = {key: tensors[key] for key in group}
            reading = Check(self, moved, centre, bits, effort).read()
            found.append((group, reading))
            if reading.outcome == "differs":  # The verdict is in.
                effort = GLANCE
        return found

    def outputs(self, at: Tensors) -> Outputs:
        with self._run(at) as run:
            return {p: out.detach().clone() for p, out in run.outputs.items() if p in self._paths}

    def gradients(self, at: Tensors, weights: Outputs) -> Tensors:
        with self._run(at) as run:
            fits = {p: w for p, w in weights.items() if run.outputs[p].shape == w.shape}
            return {key: found for key, found in run.gradients(fits).items() if found is not None}

    def _works_bare(self, expected: Outputs) -> bool:
        """The modes also smooth over some things, such as a reentrant checkpoint."""
        try:
            found = self.outputs({})
            self.gradients({}, {path: torch.ones_like(value) for path, value in found.items()})
        except Failed:
            return False
        return all(
            torch.equal(floats.precise(value), expected[path]) for path, value in found.items()
        )

    def _movable(self) -> dict[int, Tensor]:
        tensors = self._baseline.directions.tensors
        labels = [
            key for key in self._subject.forced & tensors.keys() if floats.is_mask(tensors[key])
        ]
        if not labels or len(labels) == len(tensors):
            return tensors
        names = self._subject.names_of(labels)
        self._baseline.notes.append(f"not checked: {names}, taken for a mask or a label")
        return {key: tensor for key, tensor in tensors.items() if key not in labels}

    @contextmanager
    def _run(self, at: Tensors) -> Iterator[Run]:
        def adjust(original: Tensor, copy: Tensor) -> None:
            if id(original) in at:
                trees.real(copy).copy_(at[id(original)])

        self.stops.rewind(self._subject, None, adjust, ())
        with self._subject.run(
            None, adjust=adjust, observers=[self.stops], bare=self.is_bare
        ) as run:
            yield run
