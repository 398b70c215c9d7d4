"""Where `verify` starts: the function as written, and the same thing in float64."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, Inconclusive, NoFloat64
from gradproof.numeric.rerun.fidelity import require_faithful
from gradproof.numeric.rerun.rerunner import GRADIENT, Rerunner, Run, Values
from gradproof.numeric.verification import custom_calls
from gradproof.numeric.verification.directions import Directions
from gradproof.numeric.verification.finite_differences import Point
from gradproof.numeric.verification.stop_gradients import Holds
from gradproof.trace import optable


class Baseline:
    """Finds what there is to check. Raises `Inconclusive` if there is nothing."""

    def __init__(self, subject: Rerunner, notes: list[str], *, strict: bool) -> None:
        self.subject, self.notes = subject, notes
        refused = subject.force(subject.differentiable_inputs(), self._run_as_written)
        if labels := self._labels_without_a_gradient():
            refused |= dict.fromkeys(labels, "it is not finite, as for one-hot targets")
            subject.force(list(subject.forced - labels), self._run_as_written)
        for key, why in refused.items():
            notes.append(f"not checked: the gradient of {subject.name_of(key)} ({why})")
        if self._backward_error:
            raise Inconclusive(f"there is no gradient to check: {self._backward_error}")
        if not self.paths:
            raise Inconclusive("fn returns no floating-point numbers, so it has no gradient")
        self.directions = Directions(subject, self.keys)
        if not self.directions.tensors:
            raise Inconclusive("fn reaches no floating-point input and no trainable parameter")
        self._require_finite(self._native, floats.name(subject.native_run.coarsest))
        self.holds = Holds(lambda _: not strict, custom_calls.estimators(subject))

    def in_float64(self) -> Point:
        """Raises `NoFloat64` if that can't speak for the function."""
        subject = self.subject
        weights = self.directions.weights(subject, self._native, self.paths)
        try:
            point = Point(subject, weights, self.holds)
        except Failed as error:
            raise NoFloat64(f"fn can't run in float64: {error}") from None
        self._require_finite(point.values, "float64")
        require_faithful(subject, self._native, point.values, subject.values)

        def gradients(dtype: torch.dtype | None, **options: Any) -> Values:
            with subject.run(dtype, **options) as run:
                found = run.gradients(weights).items()
            return {GRADIENT + subject.name_of(k): g.double() for k, g in found if g is not None}

        if subject.native_run.reads_dtype:  # It may have one backward for float32, and another.
            require_faithful(subject, gradients(None), gradients(torch.float64), gradients)
        return point

    def require_exact_gradient(self) -> None:
        if any(name in optable.REJECTION_SAMPLERS for name, _ in self.subject.native_run.draws):
            raise Inconclusive(
                "fn samples from a Gamma, Beta or Dirichlet distribution, whose gradient is right "
                "only on average, so differences can't check it"
            )

    def _run_as_written(self) -> None:
        self._backward_error = ""
        with self.subject.run(None) as run:
            self._native = values = run.values
            self._choose_outputs(run)
            weights = {p: floats.noise(values[p], 0) * values[p].isfinite() for p in self.paths}
            try:
                gradients = run.gradients(weights)
            except Failed as error:
                if self.subject.forced and isinstance(error.__cause__, NotImplementedError):
                    raise
                self._backward_error, gradients = f"backward raised {error}", {}
        self.keys = list(gradients)
        self.unreached = [key for key, gradient in gradients.items() if gradient is None]
        self.non_finite = non_finite(gradients)

    def _choose_outputs(self, run: Run) -> None:
        paths = [p for p, out in run.outputs.items() if trees.is_float(out) and out.numel()]
        self.paths = [path for path in paths if path not in run.numbers] or paths
        sizes = [(run.outputs[p].numel(), run.outputs[p].element_size()) for p in self.paths]
        self.is_scalar_in_16_bits = sizes == [(1, 2)]

    def _labels_without_a_gradient(self) -> set[int]:
        labels = {
            key
            for key in self.subject.forced.intersection(self.non_finite)
            if floats.is_mask(trees.real(self.subject.tensors[key]))
        }
        return labels if len(labels) < len(self.keys) else set()

    def _require_finite(self, values: Values, precision: str) -> None:
        """Minus infinity is let through: it is how log-probabilities are masked."""
        for path in self.paths:
            value = values[path]
            if floats.all_finite(value):
                continue
            if not value.isfinite().any() or (value.isnan() | value.isposinf()).any():
                raise Inconclusive(f"the {path} of fn {floats.non_finite(value)} in {precision}")
            if (note := f"not checked: the elements of {path} that are -inf") not in self.notes:
                self.notes.append(note)


def non_finite(gradients: dict[int, Tensor | None]) -> list[int]:
    given = {key: found for key, found in gradients.items() if found is not None}
    return [key for key, gradient in given.items() if not floats.all_finite(gradient)]
