"""From gaps to the verdict's words and figures."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import replace

from gradproof.comparing import gaps
from gradproof.comparing.gaps import Gap, Gaps
from gradproof.comparing.programs import Inconclusive
from gradproof.comparing.records import Run, Step, conflicts
from gradproof.report import wording
from gradproof.report.comparison import Comparison, Line, ModuleGaps, Stage

_ROWS = 40
_STAGES: dict[Stage, str] = {
    "weights": "the weights differ at the start of step {}",
    "data": "the data differ in step {}",
    "forward": "the forward passes differ in step {}",
    "loss": "the losses differ in step {}",
    "gradient": "the gradients differ in step {}",
    "update": "the updates differ in step {}",
}


def require_numbers(found: Gaps) -> None:
    """NaN on both sides neither agrees nor differs."""
    for key, gap in gaps.first_over(found).items():
        if not any(math.isfinite(math.hypot(*sums)) for sums in (gap.a, gap.b)):
            message = f"in step {key.step}, {key.name} has NaN or infinity in both programs"
            raise Inconclusive(message, "find its line with `gradproof run`")


def of_agreement(a: Run, b: Run, found: Gaps) -> Comparison:
    """No gap is larger than round-off."""
    common = _common(a, b, found)
    if len(a.steps) != len(b.steps):
        longer = "A" if len(a.steps) > len(b.steps) else "B"
        message = f"only {longer} makes a step {common.steps + 1}"
        details = [f"they agree until the other ends, after {wording.count(common.steps, 'step')}"]
        different = replace(common, verdict="different", message=message, details=details)
        return replace(different, step=common.steps + 1, stage="update")
    steps = wording.count(common.steps, "step")
    if all(gap.is_same_bits for key, gap in found.items() if key.quantity != "weights"):
        message = f"the gradients and weights are the same, bit for bit, for {steps}"
        return replace(common, verdict="identical", message=message, resolution=0.0)
    by_step = gaps.by_step(found)
    what = "gradient" if any(quantity == "gradient" for _, quantity in by_step) else "update"
    measured = [each.values() for (_, quantity), each in by_step.items() if quantity == what]
    resolution = statistics.median(gaps.share(each, of_allowed=True) for each in measured)
    if resolution >= 1:
        message = "rounding alone changes the gradient as much as a bug would"
        raise Inconclusive(message, "compare in float32, or for fewer steps")
    largest = max(map(gaps.share, measured))
    details = [f"the {what}s are at most {largest:.0e} of their size apart"]
    message = f"they train alike for {steps}"
    return replace(common, message=message, details=details, resolution=resolution)


def of_difference(a: Run, b: Run, found: Gaps) -> Comparison:
    over = gaps.first_over(found)
    step, quantity, rank, _ = next(iter(over))
    size, pattern = gaps.share(over.values()), _pattern(list(over.values()))
    noun = {"weights": "weights are", "gradient": "gradient is", "update": "update is"}[quantity]
    details = [f"B's {noun} " + (pattern or f"{percent(size)} away from A's")]
    if (allowed := gaps.share(over.values(), of_allowed=True)) and math.isfinite(size):
        details[0] += f"; round-off explains {percent(allowed)} at most"
    settings = other_settings(a.steps_for(rank)[step - 1], b.ranks[rank][step - 1], over)
    details += [f"{name} is {x} in A, and {y} in B" for name, (x, y) in settings.items()]
    if ranks := sorted({key.rank for key in over} if all(key.rank for key in over) else ()):
        details.append(f"only on rank {wording.some([str(each) for each in ranks], 8)} of B")
    by_size = sorted(over, key=lambda key: -float(f"{gaps.share([over[key]]):.0e}"))
    modules = list(dict.fromkeys(_module(key.name) for key in by_size))
    common = replace(_common(a, b, found), verdict="different", step=step, details=details)
    return at_stage(replace(common, modules=modules, size=size, pattern=pattern), quantity)


def at_stage(comparison: Comparison, stage: Stage) -> Comparison:
    return replace(comparison, stage=stage, message=_STAGES[stage].format(comparison.step))


def of_other_draws(a: Step, b: Step, step: int, line: Line) -> Comparison:
    advice = "call torch.manual_seed() with one number in both, just before that draw"
    if a.seed != b.seed:
        advice = f"give both one seed: A's is {a.seed}, and B's {b.seed}"
    message = f"they draw other random numbers, by step {step}"
    return Comparison("inconclusive", message, steps=step - 1, lines=[line], advice=advice)


def other_settings(a: Step, b: Step, over: Gaps) -> dict[str, tuple[str, str]]:
    """The optimizers' settings that differ, for the tensors whose update does."""
    names = {key.name for key in over if key.quantity == "update"}
    ours = {reading.name: reading.settings for reading in b.readings}
    pairs = [(r.settings, ours.get(r.name, [])) for r in a.readings if r.name in names]
    return {name: values for pair in pairs for name, values in conflicts(*pair).items()}


def drift(a: Step, b: Step) -> float:
    """How far apart the weights are as the step begins."""
    ours = {reading.name: reading.before.sums for reading in b.readings if reading.is_trained}
    both = [reading for reading in a.readings if reading.is_trained and reading.name in ours]
    share = gaps.share(Gap(reading.before.sums, ours[reading.name], 0) for reading in both)
    return share if share < 1e-3 else 0.0


def percent(share: float) -> str:
    return (
        f"{share:.0%}"
        if share >= 0.1
        else f"{100 * share:.2g}%"
        if share > 1e-4
        else f"{share:.0e}"
    )


def _pattern(over: list[Gap]) -> str | None:
    if not all(math.isfinite(gap.size) for gap in over):
        is_in_b = not all(math.isfinite(math.hypot(*gap.b)) for gap in over)
        return "NaN or infinite" if is_in_b else "finite, unlike A's"
    if not any(any(gap.b) for gap in over):
        return "zero or missing, unlike A's"
    if not any(any(gap.a) for gap in over):
        return "there, where A's is zero or missing"
    if (factor := gaps.factor(over)) is None:
        return None
    digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)
    return f"{factor:.{digits}g} times A's"


def _common(a: Run, b: Run, found: Gaps) -> Comparison:
    steps = min(len(a.steps), len(b.steps))
    compared = {key.name for key in found}
    alone = sorted(gaps.changing(a.steps[:steps]) - compared)
    notes = [f"B has nothing like A's {wording.some(alone, 3)}"] if alone else []
    return Comparison("round-off", "", steps=steps, notes=notes, gaps=_rows(found, steps))


def _module(name: str, depth: int | None = None) -> str:
    return ".".join((name.split(".")[:-1] or [name])[:depth])


def _rows(found: Gaps, steps: int) -> list[ModuleGaps]:
    """Large models are folded to their outer modules."""
    names = {key.name for key in found}
    depth = next((d for d in range(8, 1, -1) if len({_module(n, d) for n in names}) <= _ROWS), 1)
    cells: dict[str, dict[int, list[Gap]]] = defaultdict(lambda: defaultdict(list))
    for key, gap in found.items():
        if key.quantity != "weights" or gap.is_over:
            cells[_module(key.name, depth)][key.step].append(gap)
    rows = []
    for module, by_step in cells.items():
        worst = [
            sorted(by_step[step], key=lambda gap: gap.size / (gap.allowed or 1e-300))[-1:]
            for step in range(1, steps + 1)
        ]
        shares = [[gaps.share(gap, of_allowed) for gap in worst] for of_allowed in (False, True)]
        rows.append(ModuleGaps(module, *([s if s < math.inf else None for s in r] for r in shares)))
    return rows
