"""What a function leaves behind: the `.grad`s that it fills, and the tensors that it changes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric.rerun.rerunner import GRADIENT, Rerunner, Run


class Effect(NamedTuple):
    """A change to a tensor from outside the function, or to its `.grad`."""

    key: int
    is_grad: bool

    def name(self, side: Rerunner) -> str:
        name = side.name_of(self.key)
        return f"{GRADIENT}{name} left in .grad" if self.is_grad else f"value left in {name}"

    def read(self, side: Rerunner, run: Run) -> Tensor:
        """As it is after the run, whether or not that changed it. No `.grad` reads as zeros."""
        copy = run.copies.of(side.tensors[self.key])
        if not self.is_grad:
            return trees.real(run.given.get(self.key, copy).detach().to_dense())
        return trees.real(torch.zeros_like(copy) if copy.grad is None else copy.grad.to_dense())


def left_by(side: Rerunner, run: Run) -> list[Effect]:
    """For a run as written, before any backward of ours."""
    found = []
    for key, copy in run.copies.copies.items():
        original = run.copies.originals[key]
        if _differ(run.given.get(key, copy), original):
            found.append(Effect(key, False))
        # A gradient that only we asked for is no part of what the function leaves.
        if original.is_leaf and key not in side.forced and _differ(copy.grad, original.grad):
            found.append(Effect(key, True))
    return found


def _differ(new: Tensor | None, old: Tensor | None) -> bool:
    if new is None or old is None:
        return new is not old
    if new.is_nested:
        return False
    new, old = new.detach().to_dense(), old.detach().to_dense()
    return new.shape != old.shape or bool(((new != old) & ~(new.isnan() & old.isnan())).any())
