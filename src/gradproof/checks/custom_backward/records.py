"""The custom backwards that disagree with their forwards."""

from __future__ import annotations

from dataclasses import dataclass

from gradproof.source.sites import Instruction, Site
from gradproof.trace.mismatch import Mismatch


@dataclass(frozen=True)
class Derivative:
    """A custom backward that disagrees with its forward."""

    function: str
    backward: tuple[Instruction, ...]  # every instruction of the backward method
    site: Site
    argument: str
    mismatch: Mismatch


class Derivatives(list[Derivative]):
    """One for each argument."""
