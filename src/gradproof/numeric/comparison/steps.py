"""A record of one run, call by call, for finding where two runs stop agreeing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradproof._torch import private, trees
from gradproof.numeric import floats
from gradproof.numeric.rerun.function_mode import Call, Proceed, user_and_library_lines
from gradproof.numeric.rerun.rerunner import Rerunner
from gradproof.report import Related
from gradproof.source.sites import Instruction
from gradproof.trace import optable

_MOST_STEPS = 10_000  # matching them takes quadratic time
_FINGERPRINT_LENGTH = 16


@dataclass(eq=False)
class Step:
    """One tensor that a call returned or changed."""

    lines: tuple[Instruction, ...]
    module: str | None  # the innermost that was running, as "3.1 (GELU)"
    inputs: list[Step]
    size: int
    fingerprint: Tensor  # random projections, which keep relative distances
    is_informative: bool  # floats that are not all equal, so a match is no coincidence


def related(lines: Iterable[Instruction], label: str) -> list[Related]:
    """The first line with `label`, and the library's line behind it, if there is one."""
    labels = (label, "inside the library")
    return [Related(text, line.location) for text, line in zip(labels, lines, strict=False)]


def produced(call: Call, result: Any) -> list[Tensor]:
    """The plain tensors that the call returned or changed."""
    if call.op in optable.METADATA_ONLY:
        return []
    return [
        tensor
        for tensor in list(trees.tensors(result)) or call.written
        if tensor.layout == torch.strided and not tensor.is_nested
        if private.storage(tensor) is not None and tensor.numel()
    ]


class Steps:
    """Runs the function once, in `dtype` or as written. Raises `Failed` if the function does."""

    def __init__(self, side: Rerunner, dtype: torch.dtype | None) -> None:
        self._side = side
        self._steps: list[Step] = []
        self._made_by = WeakIdKeyDictionary()
        self._results: list[Step] = []
        with side.run(dtype, observers=[self._observe]) as run:
            self._results += self._steps_of(run.returned)

    def first_unmatched(self, other: Steps, tolerance: float) -> Step | None:
        """The first step that `other` has no equal of, and after which the two never agree again.

        A fused call and its hand-written form differ in every step but the last, so a step with no
        equal counts only if no step that depends on it has one.
        """
        if _MOST_STEPS in (len(self._steps), len(other._steps)):
            return None
        by_size = defaultdict(list)
        for step in other._steps:
            by_size[step.size].append(step.fingerprint)
        theirs = {size: torch.stack(prints) for size, prints in by_size.items()}
        matched = {
            step
            for step in self._steps
            if step.size in theirs
            and (theirs[step.size] - step.fingerprint).norm(dim=1).min()
            <= tolerance * step.fingerprint.norm()
        }
        harmless = self._with_ancestors(step for step in matched if step.is_informative) | matched
        suspects = self._with_ancestors(self._results) - harmless
        return next((step for step in self._steps if step in suspects), None)

    def _with_ancestors(self, steps: Iterable[Step]) -> set[Step]:
        found = set(steps)
        for step in reversed(self._steps):
            if step in found:
                found.update(step.inputs)
        return found

    def _steps_of(self, tensors: Iterable[Tensor]) -> list[Step]:
        return [self._made_by[tensor] for tensor in tensors if tensor in self._made_by]

    def _observe(self, call: Call, proceed: Proceed) -> Any:
        inputs = [] if call.op in optable.TEMPLATES else self._steps_of(call.tensors)
        result = proceed(call)
        if call.escapes:
            self._results += inputs
        with private.unobserved():
            for tensor in produced(call, result)[: _MOST_STEPS - len(self._steps)]:
                self._add(tensor, inputs, is_write=bool(call.written))
        return result

    def _add(self, tensor: Tensor, inputs: list[Step], *, is_write: bool) -> None:
        values = trees.real(tensor).flatten().cpu().double()
        values = values.where(values.abs() < 1e30, 0)  # Masks would hide everything else.
        parts = (values * floats.noise(values, 0)).tensor_split(_FINGERPRINT_LENGTH)
        step = Step(
            user_and_library_lines(),
            self._side.running_module,
            inputs,
            len(values),
            torch.stack([part.sum() for part in parts]),
            trees.is_float(tensor) and bool((values != values[0]).any()),
        )
        self._steps.append(step)
        self._made_by[tensor] = step
        if is_write:
            self._made_by[private.base_or_self(tensor)] = step
