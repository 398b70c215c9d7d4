"""What one run of a program is to do. It is loaded in each process before torch is."""

from __future__ import annotations

from dataclasses import dataclass

from gradproof.runner import seeds
from gradproof.runner.exchange import Listener, Observation, Plan, Record


@dataclass(frozen=True)
class Task:
    folder: str = ""  # for this run's files
    leader: str | None = None  # the folder of A's first run, which every other run follows
    keeps_gradients: bool = False  # whole, for the runs that follow
    nudge: float = 0.0  # move each weight by this share of itself, to measure the noise
    traces: bool = False  # record every operation of the last step
    without_dropout: bool = False

    def prepare(self) -> None:
        seeds.seed_all()

    def observe(self, plan: Plan, record: Record, listener: Listener) -> Observation:
        from gradproof.comparing.inside.recorder import Recorder

        return Recorder(self, plan.steps, record, listener)
