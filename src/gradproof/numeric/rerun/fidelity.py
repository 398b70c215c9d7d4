"""Is the float64 run a fair witness for the function as it was written?"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, Inconclusive, NoFloat64
from gradproof.numeric.rerun.rerunner import Rerunner, Values, nudging

Rerun = Callable[..., Values]  # called like `Rerunner.values`


def is_repeatable(first: Mapping[str, Tensor], again: Mapping[str, Tensor], bits: int) -> bool:
    """Do two runs agree, but for the last digits, which parallel sums may change?"""
    tolerance = 1e-13 if bits == 53 else 2.0 ** (2 - min(bits, 20))
    return floats.same_shapes(first, again) and all(
        floats.largest(floats.difference(value, again[path])) <= tolerance * floats.largest(value)
        for path, value in first.items()
    )


def require_repeatable(subject: Rerunner, first: Values, again: Values, bits: int = 53) -> None:
    if not is_repeatable(first, again, bits):
        raise Inconclusive(
            f"{subject.name} gives a different result each time, even from the same inputs, "
            "module state and random seeds"
        )


def require_faithful(subject: Rerunner, native: Values, precise: Values, rerun: Rerun) -> None:
    """Raise unless rounding explains how the float64 run differs from the run as written."""
    if subject.branches_on_dtype:
        raise NoFloat64(f"{subject.name} takes another branch in float64")
    if not floats.same_shapes(native, precise):
        raise Inconclusive(f"in float64, the results of {subject.name} take another shape")
    path = _unexplained(subject, native, precise, rerun)
    if path is None:
        return
    require_repeatable(subject, precise, rerun(torch.float64))
    run = subject.native_run
    with suppress(Failed):  # Rounding inside one kernel, as in `cdist`, shows only as written.
        nudged = rerun(None, adjust=nudging(min(run.bits, 24) - 2, 1))
        drift = _distance(native[path], precise[path])
        if floats.same_shapes(nudged, native) and drift < 4 * _distance(nudged[path], native[path]):
            return
    worst = floats.largest(floats.difference(native[path], precise[path]))
    problem = (
        f"{subject.name} computes something else in float64: its {path} moves by {worst:.1e}, "
        f"more than {floats.name(run.coarsest)} rounding explains"
    )
    is_on_gpu = any(not tensor.is_cpu for tensor in subject.tensors.values())
    if run.reads_dtype or run.has_custom_functions or run.exports or is_on_gpu:
        raise NoFloat64(problem)
    raise Inconclusive(f"{problem}. It may share memory with NumPy, or sit exactly on a threshold")


def _unexplained(subject: Rerunner, native: Values, precise: Values, rerun: Rerun) -> str | None:
    """A result that is further from its float64 value than rounding can be made to move it."""
    bits = min(subject.native_run.bits, 24)
    drifts = {path: _distance(native[path], value) for path, value in precise.items()}
    given = [subject.tensors[key] for key in subject.forced]
    least = min((floats.typical(trees.real(tensor)) for tensor in given), default=0.0)
    allowed = {path: 2.0 ** (5 - bits) * (least + floats.norm(v)) for path, v in precise.items()}

    def excess() -> str | None:
        return next((path for path in precise if drifts[path] > allowed[path]), None)

    # A seed also nudges the inputs and weights, which is slow for a large model.
    for seed, lost in ((0, 3), (0, 0), (1, 0), (2, 1), (3, 2), (4, 3)):
        if excess() is None:
            break
        with suppress(Failed):
            adjust = nudging(bits - lost - 1, seed) if seed else None
            rough = rerun(torch.float64, bits=bits - lost, adjust=adjust)
            for path in precise if floats.same_shapes(rough, precise) else ():
                allowed[path] = max(allowed[path], 16 * _distance(rough[path], precise[path]))
    return excess()


def _distance(a: Tensor, b: Tensor) -> float:
    """Masks made of huge numbers are left out: they would hide everything else."""
    return float(floats.difference(a, b).masked_fill_(~(b.abs() < 1e30), 0).norm())
