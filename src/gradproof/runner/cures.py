"""`--trials`: runs the program for longer, then with one thing changed, to see if it learns."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gradproof.checks.learning.suspects import Suspects
from gradproof.report import Finding, Report
from gradproof.report.learning import Curve, Learning, number
from gradproof.runner import seeds
from gradproof.runner.exchange import Listener, Observation, Plan, Record
from gradproof.runner.outcome import Outcome

_STEPS, _LEAST_STEPS = 100, 30
_LEARNS, _CURED, _STUCK = 0.3, 0.5, 0.8  # the loss over chance


@dataclass(frozen=True)
class Change:
    """The observer of one trial."""

    name: str
    kind: str = ""
    factor: float = 1.0
    fix: str = ""

    def prepare(self) -> None:
        seeds.seed_all()

    def observe(self, plan: Plan, record: Record, listener: Listener) -> Observation:
        from gradproof.runner.inside import changes
        from gradproof.runner.inside.observers import Trying

        changes.apply(self.kind, self.factor)  # first, so that the watcher sees what is changed
        return Trying(plan, record, listener)


_LOWER = "lower the learning rate"
_CURES = (
    Change(
        "with the rate held at its peak",
        "schedule",
        fix="stretch the schedule, or step it less often",
    ),
    Change("with the data standardised", "data", fix="give inputs and targets mean 0 and spread 1"),
    Change("with the layers' own initial weights", "weights", fix="drop this initialisation"),
    Change("without the clipping", "clip", fix="raise the limit"),
    Change("at a tenth of this rate", "rate", 0.1, _LOWER),
    Change("at a hundredth of this rate", "rate", 0.01, _LOWER),
)
_HIGHER = tuple(
    Change(
        f"at {factor:,} times this rate", "rate", factor, "raise the rate, unless the run is long"
    )
    for factor in (10, 1000)
)

Run = Callable[[Plan, Callable[[str], None]], Outcome]


def with_trials(report: Report, plan: Plan, run: Run, progress: Callable[[str], None]) -> Report:
    """The report of the first steps, with what the trials show."""
    trials = _Trials(replace(plan, steps=max(plan.steps, _STEPS)), run, progress)
    remark, findings = _obstacle(report), report.findings
    if remark is None:
        remark, found = trials.search()
        for new in filter(None, [found, *trials.findings]):
            findings = _with(findings, new)
    learning = replace(report.learning or Learning([]), remark=remark)
    learning = replace(learning, trials=list(trials.curves.values()))
    return replace(report, findings=sorted(findings, key=lambda f: f.sort_key), learning=learning)


def _with(findings: list[Finding], new: Finding) -> list[Finding]:
    """A longer run's evidence replaces a note on its line, but no finding that is shown."""
    if any(each.is_shown and each.location == new.location for each in findings):
        return findings
    return [*(each for each in findings if each.location != new.location), new]


def _obstacle(report: Report) -> str | None:
    curves = report.learning.curves if report.learning else []
    if report.status != "clean":
        return "no trials: deal with the verdict below first"
    if len(curves) != 1 or None in curves[0].rates:
        return "no trials: they need one torch.optim optimizer, and a loss that is one number"
    return None


class _Trials:
    def __init__(self, plan: Plan, run: Run, progress: Callable[[str], None]) -> None:
        self._plan, self._run, self._progress = plan, run, progress
        self.curves: dict[Change, Curve] = {}
        self.findings: list[Finding] = []  # of the longer run, as written
        self._suspects = Suspects()
        self._seconds = 0.0  # that the first took
        self._left = 0

    def search(self) -> tuple[str, Finding | None]:
        """The remark for the report, and the cure if one is found."""
        as_written, began = Change("as written"), time.monotonic()
        plain = self._level(as_written)
        self._seconds = time.monotonic() - began
        curve = self.curves.get(as_written)
        if any(finding.fails for finding in self.findings):
            return "a longer run shows what is wrong, so nothing was changed", None
        if curve is None or curve.steps[-1] < _LEAST_STEPS:
            return f"no trials: they need a run of {_LEAST_STEPS} steps or more", None
        if any(loss is not None and loss < 0 for loss in curve.losses):
            return "no trials: they need a loss that is never negative", None
        steps = f"in {curve.steps[-1]} steps"
        fall = f"{steps}, the loss falls to about {number(curve.final_loss)}"
        if plain < _LEARNS:
            return f"it learns: {fall}", None
        for change in self._candidates(plain):
            if self._is_cure(change, plain):
                return f"it learns {change.name}", self._finding(change, curve)
        if plain < _STUCK:
            return f"it learns, slowly: {fall}", None
        best = min(self.curves, key=self._level)
        if self._level(best) < 0.8 * plain:
            return f"no trial halves chance {steps}, but it does better {best.name}", None
        return f"no trial learns {steps}: it may need longer, or the data may not say enough", None

    def _candidates(self, plain: float) -> Iterator[Change]:
        changes = [each for each in _CURES if each.kind in self._suspects.lines]
        changes += _HIGHER if plain >= _STUCK and "rate" in self._suspects.lines else ()
        for done, change in enumerate(changes):
            self._left = len(changes) - done
            yield change

    def _is_cure(self, change: Change, plain: float) -> bool:
        """Halving the loss is common luck: even a rate of 0.9 times can move it threefold."""
        is_signalled = change.kind == "data" and self._suspects.is_far_out
        if change.kind != "rate" and plain < 0.9 and not is_signalled:
            return False
        if (level := self._level(change)) > _CURED:
            return False
        if change.kind == "rate":
            return plain >= _STUCK or plain >= 10 * level
        if is_signalled and plain >= 5 * level:
            return True
        # A run that a higher rate cures too may only be slow.
        return plain >= 0.9 and (change.kind == "schedule" or self._level(_HIGHER[0]) > _STUCK)

    def _level(self, change: Change) -> float:
        """The final loss over chance, or over the first loss; infinite if the trial failed."""
        if change not in self.curves:
            self._try(change)
        curve = self.curves.get(change)
        plain = next(iter(self.curves.values()), None)
        if curve is None or plain is None or curve.steps[-1] < plain.steps[-1]:
            return math.inf
        reference = curve.chance or (curve if change.kind == "data" else plain).losses[0]
        return curve.final_loss / reference if reference else math.inf

    def _try(self, change: Change) -> None:
        def show(text: str) -> None:
            left = f"; at most {self._left * self._seconds:.0f} s left" if self._seconds else ""
            self._progress(f"trial {change.name}: {text}{left}")

        for record in self._run(replace(self._plan, observer=change), show).records:
            if record.report and record.report.learning and len(record.report.learning.curves) == 1:
                self.curves[change] = replace(record.report.learning.curves[0], name=change.name)
                if not change.kind:
                    self._suspects = record.result
                    kept = self._plan.settings.apply(record.report).findings
                    self.findings = [finding for finding in kept if finding.is_shown]
                return

    def _finding(self, change: Change, plain: Curve) -> Finding:
        cured = self.curves[change]
        ends = [number(curve.final_loss) for curve in (cured, plain)]
        chance = f"chance is {number(plain.chance)}; " if plain.chance else ""
        return Finding(
            "not-learning",
            "note" if change in _HIGHER else "warning",
            f"{change.name} the loss falls to {ends[0]}; as written it stays at {ends[1]}",
            change.fix,
            self._suspects.lines[change.kind],
            label="changing this cures the run, though the cause may be elsewhere",
            details=[f"{chance}each is the mean over the last fifth of {plain.steps[-1]} steps"],
            step=1,
        )
