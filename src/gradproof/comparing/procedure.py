"""Which runs a comparison needs. Each further run is made only while a gap is unexplained."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from gradproof.comparing import gaps, records, verdicts
from gradproof.comparing.agreement import Graph
from gradproof.comparing.blame import Blame, Side
from gradproof.comparing.draws import other_draw
from gradproof.comparing.gaps import Gaps
from gradproof.comparing.programs import Inconclusive, Program, Runner
from gradproof.comparing.recording import Recording
from gradproof.comparing.records import FLOAT32, Run, Trace
from gradproof.comparing.task import Task
from gradproof.report.comparison import Comparison, Line, Stage

_LOUD = 1e-2  # noise above this share of the gradient may be randomness
_WITHOUT_DROPOUT = "they draw other dropout masks, so they were compared without dropout"
_SEED_IT = "seed what it takes from the clock or the system, such as numpy.random.default_rng()"


def compare(a: Program | Recording, b: Program, steps: int, runner: Runner) -> Comparison:
    try:
        comparison = _Comparer(a, b, steps, runner).compare()
    except Inconclusive as reason:
        comparison = reason.comparison
    return replace(comparison, a=a.name, b=b.name)


def record(program: Program, steps: int, runner: Runner) -> Recording:
    """Whole gradients are not kept, so its noise is that of runs that are left to drift."""
    leader, side = runner.new_folder(), "the program"
    run = runner.run(program, side, "recording", steps, Task(leader))
    task, nudged = Task(leader=leader), []
    for sign in (1, -1):
        nudging = replace(task, nudge=sign * _nudge(run))
        nudged.append(runner.run(program, side, "measuring the noise", steps, nudging))
    if _loudest(gaps.between(run, nudged[0])) > _LOUD:
        _must_repeat(run, runner.run(program, side, "repeating", steps, task), side)
    traces = runner.run(program, side, "tracing", 1, replace(task, traces=True)).traces
    return Recording(program.name, steps, run, nudged, traces)


class _Comparer:
    def __init__(
        self,
        a: Program | Recording,
        b: Program,
        steps: int,
        runner: Runner,
        without_dropout: bool = False,
    ) -> None:
        self._a, self._b, self._steps, self._runner = a, b, steps, runner
        leader = runner.new_folder()
        self._task = Task(leader=leader, without_dropout=without_dropout)
        if isinstance(a, Recording):
            self._run_a = Run([rank[:steps] for rank in a.run.ranks])
            records.write_run(leader, self._run_a)
        else:
            task = Task(leader, keeps_gradients=True, without_dropout=without_dropout)
            self._run_a = runner.run(a, "A", "running A", steps, task)
        self._run_b = runner.run(b, "B", "running B", steps, self._task)

    def compare(self) -> Comparison:
        a, b = self._run_a, self._run_b
        found = gaps.between(a, b)
        verdicts.require_numbers(found)
        if isinstance(self._a, Program) and _has_other_masks(a, b, gaps.first_over(found)):
            return self._without_dropout(self._a)
        noises = self._noises(max((key.step for key in found if found[key].is_over), default=0))
        while gaps.first_over(found) and (noise := next(noises, None)) is not None:
            found = gaps.with_noise(found, noise)
        if not (over := gaps.first_over(found)):
            return verdicts.of_agreement(a, b, found)
        return self._explain(verdicts.of_difference(a, b, found), over)

    def _noises(self, steps: int) -> Iterator[Gaps]:
        """A ReLU at its kink flips for one of the two signs. B may round worse than A."""
        nudge = _nudge(self._run_a, self._run_b)
        runs = [(self._b, "B", self._run_b, 1)]
        if isinstance(self._a, Recording):
            yield from (gaps.between(self._run_a, nudged) for nudged in self._a.nudged)
        else:
            runs = [(self._a, "A", self._run_a, sign) for sign in (1, -1)] + runs
        repeats = set()
        for number, (program, side, run, sign) in enumerate(runs, 1):
            task = replace(self._task, nudge=sign * nudge)
            purpose = f"measuring the noise, run {number} of at most {len(runs)}"
            nudged = self._runner.run(program, side, purpose, steps, task)
            noise = gaps.between(run, nudged)
            if _loudest(noise) > max(_LOUD, 30 * nudge) and side not in repeats:
                repeats.add(side)
                again = self._runner.run(program, side, f"repeating {side}", steps, self._task)
                _must_repeat(run, again, side)
            yield noise

    def _explain(self, comparison: Comparison, over: Gaps) -> Comparison:
        """Trace the step that differs, for its stage and lines."""
        step, quantity, rank, _ = next(iter(over))
        ends = self._run_a.steps_for(rank)[step - 1], self._run_b.ranks[rank][step - 1]
        epsilon, drift = max(end.epsilon for end in ends), verdicts.drift(*ends)
        try:
            a, b = (Graph(traces, epsilon, drift) for traces in self._traces(step))
        except Inconclusive as reason:
            return replace(comparison, notes=[*comparison.notes, f"no line: {reason}"])
        if not a.values and quantity == "gradient":
            note = "no line: a recording holds the values of its first step only"
            return replace(comparison, notes=[*comparison.notes, note])
        names, settings = {key.name for key in over}, verdicts.other_settings(*ends, over)
        own = {name for r in ends[1].readings if r.name in names for name in r.own_names}
        own |= {reading.name for reading in ends[1].extra}
        in_a = Side(a, b, "B").blame(quantity, names, settings)
        in_b = Side(b, a, "A").blame(quantity, own or names, settings)
        lines = [Line("b", *line) for line in in_b.lines()] + [
            Line("a", *ln) for ln in in_a.lines()
        ]
        draw = other_draw(b, a, in_b)
        # A resumed run should go on with the numbers that it would have drawn.
        if draw is None or any(end.is_resumed for end in ends):
            return verdicts.at_stage(replace(comparison, lines=lines), _stage(in_a, in_b))
        if b.values[draw].dropout and isinstance(self._a, Program):
            return self._without_dropout(self._a)
        line = Line("b", b.origins[draw].stack[0], "these random numbers are not A's")
        return verdicts.of_other_draws(*ends, step, line)

    def _without_dropout(self, a: Program) -> Comparison:
        self._runner.discard(self._task.leader)
        comparison = _Comparer(a, self._b, self._steps, self._runner, True).compare()
        return replace(comparison, notes=[_WITHOUT_DROPOUT, *comparison.notes])

    def _traces(self, step: int) -> Iterator[list[Trace]]:
        task = replace(self._task, traces=True)
        if isinstance(self._a, Recording):
            yield self._a.first_step if step == 1 else []
        else:
            yield self._runner.run(self._a, "A", "tracing A", step, task).traces
        yield self._runner.run(self._b, "B", "tracing B", step, task).traces


def _has_other_masks(a: Run, b: Run, over: Gaps) -> bool:
    """Masks of other shapes, as for micro-batches, come from other random numbers."""
    for step, quantity, rank, _ in list(over)[:1]:
        x, y = a.steps_for(rank)[step - 1], b.ranks[rank][step - 1]
        is_alike = x.dropout_rates == y.dropout_rates
        return quantity == "gradient" and is_alike and x.dropout_shapes != y.dropout_shapes
    return False


def _stage(in_a: Blame, in_b: Blame) -> Stage:
    """A program that leaves an operation out computes nothing new, so the other one tells."""
    return in_a.stage if in_b.stage == "gradient" and in_a.stage != "data" else in_b.stage


def _nudge(*runs: Run) -> float:
    """Eight times float32's last bit, or half of a coarser type's."""
    return max(8 * FLOAT32, *(step.epsilon / 2 for run in runs for step in run.steps))


def _loudest(noise: Gaps) -> float:
    steps = gaps.by_step(noise)
    measured = (each for (step, what), each in steps.items() if what == "gradient" or step == 1)
    shares = (gaps.share(each.values()) for each in measured)
    return max((share for share in shares if math.isfinite(share)), default=0.0)


def _must_repeat(run: Run, again: Run, side: str) -> None:
    if (share := _loudest(gaps.between(run, again))) > max(_LOUD, 10 * _nudge(run)):
        message = f"{side} can't repeat itself: two runs of it differ by {verdicts.percent(share)}"
        raise Inconclusive(message, _SEED_IT)
