"""Is the float64 run a fair witness for the function as it was written?"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Inconclusive
from gradproof.numeric.rerun.rerunner import Rerunner, Values, nudging


def require_repeatable(subject: Rerunner, values: Values) -> None:
    """Raise unless another float64 run gives `values` again."""
    again = subject.values()
    if not floats.same_shapes(values, again) or any(
        floats.largest(floats.difference(value, again[path])) > 1e-13 * floats.largest(value)
        for path, value in values.items()
    ):
        raise Inconclusive(
            f"{subject.name} gives a different result each time, even from the same inputs, "
            "module state and random seeds"
        )


def require_faithful(
    subject: Rerunner, native: Values, precise: Values, rerun: Callable[..., Values] | None = None
) -> None:
    """Raise unless rounding explains how the float64 run differs from the run as written.

    `rerun` gives such values again, and is called like `Rerunner.values`, its default.
    """
    dtype = subject.native_run.coarsest
    if not floats.same_shapes(native, precise):
        raise Inconclusive(f"in float64, the results of {subject.name} take another shape")
    bits = min(floats.bits(dtype), 24)
    drifts = {path: _distance(native[path], value) for path, value in precise.items()}
    given = [subject.tensors[key] for key in subject.forced]
    least = min((floats.typical(trees.real(tensor)) for tensor in given), default=0.0)
    allowed = {p: 2.0 ** (5 - bits) * (least + _distance(v, 0 * v)) for p, v in precise.items()}
    for seed, keep in enumerate((bits, bits, bits - 1, bits - 2, bits - 3)):
        if all(drifts[path] <= allowed[path] for path in precise):
            return
        try:  # How far does rounding to about that many bits move this function?
            adjust = nudging(keep - 1, seed) if seed else None
            rough = (rerun or subject.values)(torch.float64, bits=keep, adjust=adjust)
        except Exception:
            continue
        for path in precise if floats.same_shapes(rough, precise) else ():
            allowed[path] = max(allowed[path], 16 * _distance(rough[path], precise[path]))
    for path in precise:
        if drifts[path] > allowed[path]:
            require_repeatable(subject, subject.values())
            worst = floats.largest(floats.difference(native[path], precise[path]))
            raise Inconclusive(
                f"{subject.name} computes something else in float64: its {path} moves by "
                f"{worst:.1e}, more than {floats.name(dtype)} rounding explains. It may branch on "
                "the dtype, share memory with NumPy, or sit exactly on a threshold"
            )


def _distance(a: Tensor, b: Tensor) -> float:
    """Masks made of huge numbers are left out: they would hide everything else."""
    return float(floats.difference(a, b).where(b.abs() < 1e30, 0).norm())
