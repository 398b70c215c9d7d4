"""What the records say of each optimizer's run: its level against chance, and its layers."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from functools import cached_property

from gradproof.analysis.facts import Analysis
from gradproof.checks.learning.records import (
    FIRST_STEPS,
    Histories,
    History,
    Layer,
    Layers,
    LossLine,
    LossLines,
)
from gradproof.source.sites import Site

FLAT = 0.9  # of the chance level
_LARGE_UPDATE = 0.4  # over the weights; units of correct autoencoders get stuck at 0.05 to 0.25
LARGE_INPUT = 30  # RMS
REGRESSION = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})


@dataclass
class Run:
    """The steps of one optimizer, or of updates by hand."""

    history: History
    leaves: int
    lines: list[LossLine]  # the loss functions that train its leaves
    layers: list[Layer]

    @property
    def site(self) -> Site | None:
        """The line that sets the rate."""
        optimizer = self.history.optimizer
        return (optimizer.made or optimizer.stepped_at) if optimizer else None

    @cached_property
    def line(self) -> LossLine | None:
        """The one loss function, if the run has just one, and its chance level is known."""
        is_known = len(self.lines) == 1 and 0 < self.lines[0].numbers.get("chance", 0) < math.inf
        return self.lines[0] if is_known else None

    @cached_property
    def levels(self) -> list[float]:
        """In each of the first steps, the loss over chance."""
        if self.line is None:
            return []
        means = map(statistics.fmean, self.line.values.values())
        return [mean / self.line.numbers["chance"] if mean == mean else math.inf for mean in means]

    @property
    def is_flat(self) -> bool:
        """By itself this means nothing: half of all correct runs are flat after ten steps."""
        return len(self.levels) >= FIRST_STEPS - 2 and statistics.fmean(self.levels[-3:]) >= FLAT

    @cached_property
    def chance(self) -> float | None:
        """In the units of what is backpropagated, if that is a fixed multiple of the one loss."""
        if self.line is None:
            return None
        means = {step: statistics.fmean(values) for step, values in self.line.values.items()}
        ratios = [p.loss / means[p.step] for p in self.history.first if means.get(p.step)]
        ratios = [ratio for ratio in ratios if math.isfinite(ratio)]
        if not ratios or not 0 < max(ratios) <= 1.25 * min(ratios):
            return None
        return self.line.numbers["chance"] * statistics.median(ratios)

    @property
    def inputs(self) -> list[Layer]:
        """The layers that read the data."""
        return [layer for layer in self.layers if layer.input_rms is not None]

    @property
    def target_rms(self) -> float | None:
        is_regression = self.line is not None and self.line.function in REGRESSION
        return self.line.numbers.get("target_rms") if self.line and is_regression else None

    @property
    def growth(self) -> float:
        """How many times its first size the loss has reached, as long as it has stayed large."""
        highs, latest = self.history.highs, abs(self.history.latest.loss)
        if len(highs) < 2 or latest < 10 * abs(highs[0].loss):
            return 1.0
        return abs(highs[-1].loss / highs[0].loss)

    @property
    def has_exploded(self) -> bool:
        """Is the gradient finite, and so large that its square, which Adam takes, is not?"""
        return any(1e19 < norm < math.inf for norm in self.history.gradients[:1])

    @property
    def has_diverged(self) -> bool:
        """Losses with moving targets, as in Q-learning, grow a hundredfold and are fine."""
        history = self.history
        gradients = [norm for norm in history.gradients if norm]
        if self.growth < 100 or not gradients or max(gradients) < 100 * gradients[0]:
            return False
        is_early = history.highs[-1].step - history.first[0].step < FIRST_STEPS
        if is_early and self.levels and max(self.levels) >= 1:
            return True
        return self.growth >= 1e5 or bool(self.chance and self.target_rms is None)

    @property
    def early_damage(self) -> str:
        """How the first updates ruined a run that is still at chance; empty if they didn't."""
        rates = [point.rate or 0 for point in self.history.first[-2:]]
        if not self.is_flat or rates[0] < rates[-1]:  # a warm-up, or a range test
            return ""
        update = max(self.history.updates, default=0.0)
        if update >= 1 and max(self.levels) >= 50 * self.levels[0]:
            return f"a step moves the weights by {update:.3g} times their size"
        # After tiny initial weights, the biases soon outweigh the signal at any rate.
        if update < _LARGE_UPDATE or any(
            layer.initialised and 0 < layer.gain < 0.2 for layer in self.layers
        ):
            return ""
        return self.dying_units

    @property
    def dying_units(self) -> str:
        for layer in self.layers:
            if layer.stuck and layer.stuck[-1] - layer.stuck[0] >= 0.5:
                what = "never switch" if layer.activation == "relu" else "are saturated"
                shares = f"from {layer.stuck[0]:.0%} to {layer.stuck[-1]:.0%}"
                return f"the {layer.activation} units that {what} go {shares}"
        return ""


def runs(analysis: Analysis) -> list[Run]:
    records = analysis.trace.run_records
    histories = [each for each in records[Histories] if each.optimizer] or records[Histories]
    found = []
    for history in histories:
        leaves = history.optimizer.leaves if history.optimizer else analysis.has_gradient
        lines = [line for line in records[LossLines].values() if line.leaves & leaves]
        layers = [layer for leaf, layer in records[Layers].by_weight.items() if leaf.bit & leaves]
        found.append(Run(history, leaves, lines, layers))
    return found
