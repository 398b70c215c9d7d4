"""The observer of a run for `--prove`, and what it hands back."""

from __future__ import annotations

from dataclasses import dataclass

from gradproof.runner.exchange import Listener, Observation, Place, Plan, Record


@dataclass(frozen=True)
class Probe:
    """Logs this many backward passes, with the value at `place` changed."""

    backwards: int
    place: Place | None = None

    def prepare(self) -> None:
        """The program's own seeds, or their absence, are what is probed."""

    def observe(self, plan: Plan, record: Record, listener: Listener) -> Observation:
        from gradproof.runner.inside.perturb import Perturbation

        return Perturbation(self, record, listener)


@dataclass(frozen=True)
class Reading:
    """What one backward pass computed."""

    losses: str
    gradients: list[str]
    nudged: bool
