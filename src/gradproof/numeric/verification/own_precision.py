"""Checking a gradient with no float64, against the noise that rounding really makes.

A step has to be large to rise above rounding, so the slope at its middle would not do. Instead,
the change of the output over a step is set against the integral of the gradient along it, by
two-point Gauss quadrature. Each trial does that twice, over a step and over a third of it.
A wrong gradient leaves the same gap in both. Rounding, curvature and kinks don't.
"""

from __future__ import annotations

import copy
import math
import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from gradproof.numeric import floats
from gradproof.numeric.errors import Failed

Tensors = Mapping[int, Tensor]  # inputs or their gradients, by any key
Outputs = Mapping[str, Tensor]
Outcome = Literal["agrees", "differs", "faint", "unclear"]

_NODE = 3**-0.5  # where Gauss quadrature looks, on a step from -1 to 1
_RATIO = 3  # between the two steps of a trial, and from one rung of steps to the next
# After this many trials, a gap is real if it is this many times the noise. Jumps make it twice.
_STAGES = {3: 100.0, 8: 12.0, 24: 4.0, 48: 3.0, 96: 2.5}
# So few trials may make a gap look this many times smaller than it is.
_MARGINS = {3: 3.0, 8: 3.0, 24: 2.0, 48: 1.6, 96: 1.4}
_LEAST_FACTOR = 0.005  # rounding a constant to bfloat16 makes a factor of up to 0.4%
_MOST_RUNGS = 12
_TF32_DIGIT = 2.0**-11


class Function(Protocol):
    """What is checked. `at` replaces some of its inputs. Both methods may raise `Failed`."""

    def outputs(self, at: Tensors) -> Outputs: ...

    def gradients(self, at: Tensors, weights: Outputs) -> Tensors: ...


@dataclass(frozen=True)
class Reading:
    """What differences say about the gradient of some inputs. Sizes are relative to it."""

    outcome: Outcome
    gap: float = 0.0
    noise: float = math.inf
    resolution: float = math.inf  # if it agrees: an error this large would have shown
    factor: float | None = None  # if it is the derivative times one constant
    measured: float = 0.0  # the slopes in the trial where they are furthest apart
    claimed: float = 0.0


class Effort(NamedTuple):
    """How hard to look."""

    least_gap: float  # a smaller one is let pass
    most_trials: int  # at one step
    worst_resolution: float  # that still counts as agreement


THOROUGH, QUICK = Effort(2e-4, 96, 0.05), Effort(0.01, 24, 0.1)
GLANCE = Effort(2e-4, 8, 0.1)  # at one step only


class _Slope(NamedTuple):
    measured: float
    claimed: float
    scale: float  # what `claimed` would be if its terms didn't cancel


class _Trial(NamedTuple):
    outer: _Slope
    inner: _Slope
    rounding: float  # what rounding the outputs alone leaves in the outer slope

    @property
    def gaps(self) -> tuple[float, float]:
        return self.outer.claimed - self.outer.measured, self.inner.claimed - self.inner.measured


class Check:
    """Checks the gradient of `inputs`, which move together.

    `centre` is the output where they are. `bits` is the least precision that the function is
    known to use.
    """

    def __init__(
        self, function: Function, inputs: Tensors, centre: Outputs, bits: int, effort: Effort
    ) -> None:
        self._function, self._inputs, self._centre = function, inputs, centre
        self._bits = bits = min(bits, 24)
        self._effort, self._floor = effort, max(effort.least_gap, 4 * 2.0**-bits)
        self._goal = max(2 * self._floor, 12.8 * 2.0**-bits)  # for the resolution: 5% in bfloat16
        self._first_step = max(2.0 ** (-bits / 4 + 1), 2.0**-5) if bits < 24 else 2.0**-6
        self._sizes = {key: floats.typical(tensor) or 1.0 for key, tensor in inputs.items()}
        self._is_relative = False  # each element moves in proportion to itself
        self._uphill: Tensors = {}  # if given, every element moves the way that this points
        self._trials: dict[float, list[_Trial]] = {}

    def read(self) -> Reading:
        self._is_relative = not self._sample(self._first_step, 1)
        if self._is_relative:  # as for logarithms, which an ordinary step takes out of range
            self._trials.clear()
        first = self._judge(self._first_step)
        # This test is cheap, so it goes first if nothing else seems amiss.
        is_early = first.gap < 2 * first.noise and self._may_hide_a_factor(first, self._first_step)
        if is_early and (factor := self._wrong_factor()):
            return factor
        if self._effort is GLANCE:
            return first
        reading, step = self._search(first)
        if not is_early and self._may_hide_a_factor(reading, step):
            return self._wrong_factor() or reading
        return reading

    def _may_hide_a_factor(self, reading: Reading, step: float) -> bool:
        if reading.outcome in ("differs", "faint") or reading.resolution <= 2 * _LEAST_FACTOR:
            return False
        # Jumps would add up to a false factor.
        return self._is_smooth(step) or self._is_smooth(self._first_step)

    def _is_smooth(self, step: float) -> bool:
        if not (trials := self._trials.get(step)):
            return False
        rounding = _share(_rms(trial.rounding for trial in trials), self._scale(step))
        return self._reading(step, len(trials)).noise <= max(0.05, 8 * rounding)

    def _search(self, first: Reading) -> tuple[Reading, float]:
        """Try larger steps, and then smaller ones, for as long as the noise goes down."""
        readings = {self._first_step: first}
        for ratio in (_RATIO, 1 / _RATIO):
            step, setbacks = self._first_step, 0
            while setbacks < 2 and self._is_allowed(step := step * ratio):
                if any(r.outcome != "unclear" for r in readings.values()):
                    break
                best = min(reading.noise for reading in readings.values())
                readings[step] = self._judge(step)
                setbacks += readings[step].noise >= best and math.isfinite(best)
        steps = sorted(
            readings, key=lambda s: (readings[s].outcome == "unclear", readings[s].noise)
        )
        if readings[steps[0]].outcome != "unclear":
            return readings[steps[0]], steps[0]
        return self._settle(steps[:2])

    def _is_allowed(self, step: float) -> bool:
        """From a few units of the last digit to a few times the inputs' size, or a few times 1."""
        most = 0.5 if self._is_relative else 5 / min(1.0, *self._sizes.values())
        return 8 * 2.0**-self._bits <= step <= min(most, self._first_step * _RATIO**_MOST_RUNGS)

    def _judge(self, step: float) -> Reading:
        """Make more trials only while they may bring a verdict."""
        reading = Reading("unclear")
        for count in self._counts():
            if not self._sample(step, count):
                return Reading("unclear")
            reading = self._reading(step, count)
            if self._differs(reading, count):
                return replace(reading, outcome="differs")
            if self._meets_the_goal(reading, count):
                return self._agreement(reading)
            is_promising = count < 24 and reading.resolution <= max(4 * self._floor, self._goal)
            if not is_promising and reading.gap < 2.5 * reading.noise:
                break
        return reading

    def _counts(self) -> list[int]:
        return [count for count in _STAGES if count <= self._effort.most_trials]

    def _meets_the_goal(self, reading: Reading, count: int) -> bool:
        if count == min(_STAGES):
            return reading.resolution <= self._floor / 10
        is_quiet = reading.gap <= 2 * reading.noise
        return reading.resolution <= (self._goal if is_quiet else 2 * self._floor)

    def _settle(self, steps: list[float]) -> tuple[Reading, float]:
        """No step was sharp enough. Say what the best of these shows after more trials."""
        readings = {step: self._reading(step, 24) for step in steps if self._sample(step, 24)}
        if not readings:
            return Reading("unclear"), steps[0]
        step = min(readings, key=lambda step: readings[step].noise)
        return self._last_word(step, readings[step]), step

    def _last_word(self, step: float, reading: Reading) -> Reading:
        for count in self._counts()[2:]:
            if reading.noise > 0.25 or not self._sample(step, count):
                break
            reading = self._reading(step, count)
            if self._differs(reading, count):
                return replace(reading, outcome="differs")
            is_sharp = reading.resolution <= self._effort.worst_resolution
            if is_sharp and reading.gap <= 2 * reading.noise:
                return self._agreement(reading)
        is_faint = self._scale(step) <= 4 * _rms(t.rounding for t in self._trials[step])
        return replace(reading, outcome="faint" if is_faint else "unclear")

    def _differs(self, reading: Reading, count: int) -> bool:
        return reading.gap > max(self._floor, _STAGES[count] * reading.noise)

    def _agreement(self, reading: Reading) -> Reading:
        resolution = max(reading.resolution, 1.5 * self._floor)  # A gap of just the floor may pass.
        return replace(reading, outcome="agrees", resolution=resolution)

    def _reading(self, step: float, count: int) -> Reading:
        trials, scale = self._trials[step][:count], self._scale(step)
        is_flat = not any(trial.outer.measured for trial in trials)
        if is_flat and not self._is_relative and self._is_tiny(step):
            return Reading("unclear")  # Rounding may have absorbed the whole step.
        gap, noise, bound = (_share(size, scale) for size in _sizes(trials))
        # TF32 truncates, which leaves a gap that no step shrinks. Its noise gives that away.
        noise = max(noise, min(4 * step * noise, _TF32_DIGIT))
        worst = max(trials, key=lambda trial: abs(trial.gaps[1])).inner
        factor = _constant_factor([trial.outer for trial in trials])
        return Reading("unclear", gap, noise, bound, factor, worst.measured, worst.claimed)

    def _is_tiny(self, step: float) -> bool:
        return step * min(self._sizes.values()) < self._first_step / _RATIO

    def _scale(self, step: float) -> float:
        slopes = [trial.outer for trial in self._trials.get(step, ())]
        return max(_rms(s.scale for s in slopes), _rms(s.measured for s in slopes))

    def _wrong_factor(self) -> Reading | None:
        """With moves and weights lined up with the gradient, rounding averages out."""
        lined_up = copy.copy(self)
        try:
            lined_up._uphill, lined_up._trials = self._function.gradients({}, self._weights(0)), {}
        except Failed:
            return None
        for step in (self._first_step, self._first_step / _RATIO, self._first_step * _RATIO):
            reading = lined_up._factor_at(step)
            if reading.outcome != "unclear":
                return reading if reading.outcome == "differs" else None
        return None

    def _factor_at(self, step: float) -> Reading:
        for count in (4, 12, 36):
            if not (trials := self._sample(step, count)):
                break
            gap, noise = _excess([trial.outer for trial in trials])
            inner, inner_noise = _excess([trial.inner for trial in trials])
            # Curvature may cancel a factor over the outer step, and hardly touches the inner one.
            if max(abs(gap) + 4 * noise, abs(inner) - 2 * inner_noise) < _LEAST_FACTOR * 1.5:
                return Reading("agrees")
            drift = abs(gap - inner)
            least = max(_LEAST_FACTOR, self._effort.least_gap, 5 * noise, 3 * drift)
            if count > 4 and abs(gap) > least and self._recurs(gap, step):
                return Reading("differs", abs(gap), noise, math.inf, 1 + gap, *trials[0].outer[:2])
            if drift > abs(gap) / 2 + 4 * math.hypot(noise, inner_noise):
                break
        return Reading("unclear")

    def _recurs(self, gap: float, step: float) -> bool:
        """Among many kinks, two long steps may err alike. A true factor is in a shorter one too."""
        if step < self._first_step:  # Rounding would absorb a shorter one.
            return True
        slopes = [trial.inner for trial in self._sample(step / _RATIO, 12)]
        found, noise = _excess(slopes) if slopes else (gap, 0.0)
        return abs(found - gap) <= abs(gap) / 3 + 3 * noise

    def _sample(self, step: float, count: int) -> list[_Trial]:
        """At least `count` trials; none if the step leaves the function's domain."""
        trials = self._trials.setdefault(step, [])
        try:
            while len(trials) < count:
                seed = len(trials) + 1
                # Moves that all go uphill differ little, and would be rounded alike.
                variety = math.sin(seed) / (4 if self._uphill else 8)
                trials.append(self._trial(step * (1 + variety), seed))
        except Failed:
            return []
        return trials

    def _trial(self, step: float, seed: int) -> _Trial:
        move = {key: self._move(key, 1000 * seed + n) for n, key in enumerate(self._inputs)}
        ahead, behind = (self._outputs(move, side) for side in (step, -step))
        rise = {path: floats.difference(ahead[path], behind[path]) for path in ahead}
        weights = self._weights(seed, rise if self._uphill else None)
        for path, weight in weights.items():
            bend = floats.difference(ahead[path] + behind[path], 2 * self._centre[path])
            weight.masked_fill_(_crosses_a_kink(rise[path], bend, step), 0)
        del ahead, behind
        outer = self._slope(move, step, rise, weights)
        ahead, behind = (self._outputs(move, side / _RATIO) for side in (step, -step))
        rise = {path: floats.difference(ahead[path], behind[path]) for path in ahead}
        inner = self._slope(move, step / _RATIO, rise, weights)
        rounding = math.hypot(
            *(
                2.0 ** -floats.bits(value.dtype)
                * floats.project([(weights[path], value.nan_to_num(0, 0, 0))])[1]
                for path, value in self._centre.items()
            )
        )
        return _Trial(outer, inner, rounding / (4 * step))

    def _slope(self, move: Tensors, step: float, rise: Outputs, weights: Outputs) -> _Slope:
        ahead, behind = self._at(move, step), self._at(move, -step)
        # The inputs are rounded, so this is the step that was really taken.
        run = {k: floats.difference(floats.wide(ahead[k]), floats.wide(behind[k])) for k in move}
        del ahead, behind
        claimed = scale = 0.0
        for side in (step, -step):
            gradients = self._function.gradients(self._at(move, side * _NODE), weights)
            total, size = floats.project((gradients.get(key), run[key]) for key in run)
            claimed, scale = claimed + total / 2, scale + size / 2
        if not math.isfinite(claimed):
            raise Failed("the gradient is not finite")
        measured = floats.project((weights[path], rise[path]) for path in rise)[0]
        return _Slope(*(number / (2 * step) for number in (measured, claimed, scale)))

    def _move(self, key: int, seed: int) -> Tensor:
        tensor = self._inputs[key]
        move = floats.noise(tensor, seed, dtype=torch.float32)
        if key in self._uphill:
            move = move.abs_() * self._uphill[key].sign()
        if _is_symmetric(tensor):  # The function may be defined on such matrices only.
            move = move.triu() + move.triu(1).mT
        return move * (tensor.abs().nan_to_num(0, 0) if self._is_relative else self._sizes[key])

    def _at(self, move: Tensors, step: float) -> Tensors:
        return {key: x.add(move[key], alpha=step).to(x.dtype) for key, x in self._inputs.items()}

    def _outputs(self, move: Tensors, step: float) -> Outputs:
        found = self._function.outputs(self._at(move, step))
        if not floats.resemble(found, self._centre):
            raise Failed("the output changes its shape, or stops being finite")
        return {path: floats.wide(value) for path, value in found.items()}

    def _weights(self, seed: int, along: Outputs | None = None) -> dict[str, Tensor]:
        """Exact in every precision, and such that each output counts about the same."""
        norms = {path: floats.norm(value) or 1.0 for path, value in self._centre.items()}
        weights = {}
        for place, (path, value) in enumerate(self._centre.items()):
            if along is None:
                weight = floats.noise(value, -1000 * seed - place - 1, dtype=torch.float32)
                weight *= min(norms.values()) / norms[path]
            else:
                weight = along[path] * (0.75 / (max(map(floats.largest, along.values())) or 1))
            weights[path] = weight.bfloat16().float().where(value.isfinite(), 0)
        return weights


def _crosses_a_kink(rise: Tensor, bend: Tensor, step: float) -> Tensor:
    """The few elements that bend far more than the rest, and more than a smooth curve would."""
    sizes = floats.sample(bend)
    usual = float(sizes.kthvalue(math.ceil(0.9 * len(sizes))).values) if len(sizes) else 0.0
    return bend.abs() > (rise.abs() * min(step, 0.25)).clamp_(min=8 * usual)


def _is_symmetric(tensor: Tensor) -> bool:
    is_square = tensor.ndim >= 2 and tensor.shape[-1] == tensor.shape[-2]
    return is_square and torch.allclose(tensor, tensor.mT, rtol=1e-4, atol=1e-7)


def _constant_factor(slopes: Sequence[_Slope]) -> float | None:
    squares = sum(slope.measured**2 for slope in slopes)
    if not squares:
        return None
    factor = sum(slope.claimed * slope.measured for slope in slopes) / squares
    left = _rms(slope.claimed - factor * slope.measured for slope in slopes)
    gap = _rms(slope.claimed - slope.measured for slope in slopes)
    return factor if factor and left < min(gap, _rms(s.claimed for s in slopes)) / 30 else None


def _sizes(trials: Sequence[_Trial]) -> tuple[float, float, float]:
    """The gap that both steps share, the noise between them, and a bound on the true gap."""
    outer, inner = zip(*(trial.gaps for trial in trials), strict=True)
    gap = _rms(map(operator.add, outer, inner)) / 2
    noise = max(_rms(map(operator.sub, outer, inner)) / 2, _rms(t.rounding for t in trials))
    margin = min((m for least, m in _MARGINS.items() if least <= len(trials)), default=math.inf)
    return gap, noise, margin * min(_rms(outer), _rms(inner))


def _excess(slopes: Sequence[_Slope]) -> tuple[float, float]:
    """By what share the claimed slopes exceed the measured ones, and the standard error of that."""
    measured = statistics.fmean(slope.measured for slope in slopes)
    if not measured:
        return 0.0, math.inf
    gaps = [(slope.claimed - slope.measured) / measured for slope in slopes]
    return statistics.fmean(gaps), statistics.stdev(gaps) / math.sqrt(len(gaps))


def _rms(numbers: Iterable[float]) -> float:
    values = list(numbers)
    return math.hypot(*values) / math.sqrt(len(values) or 1)


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
