"""Which groups of input elements reach which groups of output elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, Inconclusive
from gradproof.numeric.rerun.copies import Adjust
from gradproof.numeric.rerun.dispatch_mode import Draw
from gradproof.numeric.rerun.fidelity import require_repeatable
from gradproof.numeric.rerun.function_mode import Observer
from gradproof.numeric.rerun.rerunner import Rerunner, Values
from gradproof.trace import optable

Inputs = dict[int, Tensor]  # values for the input tensors, by id

_FEWEST_POINTS = 8
_MOST_POINTS = 160
_NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Groups:
    """A number from 0 to `count - 1` for each element of some tensors; -1 leaves it out."""

    labels: Mapping[Any, Tensor]
    count: int

    def largest(self, values: Mapping[Any, Tensor | None]) -> Tensor:
        """The largest finite size in each group."""
        found = torch.zeros(self.count + 1, dtype=torch.float64, device="cpu")
        for key, labels in self.labels.items():
            if (value := values.get(key)) is not None:
                sizes = value.cpu().double().abs().nan_to_num_(0, 0)
                sizes = sizes.amax(-1) if sizes.ndim > labels.ndim else sizes  # complex numbers
                found.scatter_reduce_(0, labels.reshape(-1) + 1, sizes.reshape(-1), "amax")
        return found[1:]


class Reach:
    """Probes `fn(x)` at several points, in float64 if it can run there."""

    def __init__(self, fn: Callable[..., Any], x: Any) -> None:
        self.subject = subject = Rerunner("fn", fn, [x])
        self.inputs = _inputs(subject, x)
        self.has_gradient = all(map(trees.is_float, self.inputs.values()))
        subject.forced = set(self.inputs) if self.has_gradient else set()
        with subject.run(None) as run:
            self.outputs = {path: v for path, v in run.values.items() if path not in run.numbers}
        if not self.outputs:
            raise ValueError("fn: it returns no tensor")
        self.dtype: torch.dtype | None = None
        with suppress(Failed):
            if floats.same_shapes(subject.values(), run.values):
                self.dtype = torch.float64
        self.fixed: Inputs = {}  # elements that keep their value at every point
        self.points = 0
        self.is_settled = True
        self._draws: set[tuple[Draw, ...]] = set()

    def by_gradient(self, outputs: Groups, inputs: Groups, *, exhaustive: bool) -> Tensor:
        """A boolean matrix. If not `exhaustive`, keep near x and ignore negligible gradients."""
        found = torch.zeros(outputs.count, inputs.count, dtype=torch.bool, device="cpu")
        last_news, self.points, varies = 0, 0, False
        most = _MOST_POINTS if exhaustive else 2 * _FEWEST_POINTS
        for number, point in enumerate(itertools.islice(self._points(wide=exhaustive), most)):
            if varies and exhaustive and number % 3 == 0:
                point = _favouring(point, inputs, ~found.any(0))
            news = self._new_links(found, point, number, outputs, inputs, exhaustive=exhaustive)
            if news.any():
                found |= news
                last_news, varies = number, number > 0
            enough = max(_FEWEST_POINTS, 3 * last_news + 16 if varies else 0)
            self.is_settled = number + 1 >= enough or bool(found.all())
            if self.is_settled:
                break
        return found

    def _new_links(
        self,
        found: Tensor,
        point: Inputs,
        seed: int,
        outputs: Groups,
        inputs: Groups,
        *,
        exhaustive: bool,
    ) -> Tensor:
        try:
            sizes = self._gradient_sizes(point, seed, outputs, inputs)
        except Failed:
            if point is self.inputs:
                raise
            return torch.zeros_like(found)  # The point is outside the function's domain.
        self.points += 1
        news = (sizes > (0 if exhaustive else _NEGLIGIBLE * sizes.amax(1, True))) & ~found
        if news.any():
            news &= self._is_reproducible(sizes, point, seed, outputs, inputs)
        return news

    def by_value(self, outputs: Groups, inputs: Groups, holder: Any = None) -> Tensor:
        """A boolean matrix: does replacing an input group change an output group?

        `holder` makes an observer for each run: `holder()` records, and calling that replays.
        """
        found = torch.zeros(outputs.count, inputs.count, dtype=torch.bool, device="cpu")
        tested = torch.zeros(inputs.count, dtype=torch.bool, device="cpu")
        self.points = 0
        for number, point in enumerate(itertools.islice(self._points(wide=False), 3)):
            held = holder() if holder else None
            base = self._evaluate(point, number, held)
            if base is None:
                continue
            self.points += 1
            for group in range(inputs.count):
                if values := self._with_group_replaced(point, number, held, base, inputs, group):
                    found[:, group] |= outputs.largest(self._changes(values, base)) > 0
                    tested[group] = True
        return self._vouched_for(found, tested)

    def _vouched_for(self, found: Tensor, tested: Tensor) -> Tensor:
        if self._draws_depend_on_values():
            if self.has_gradient:  # Changing one value would shift everyone's noise.
                return torch.zeros_like(found)
            raise Inconclusive("the random numbers that fn draws depend on x; try eval()")
        if not tested.all():
            raise Inconclusive("fn fails, changes shape or stops being finite when x changes")
        if found.any() and self.dtype:
            require_repeatable(self.subject, self.subject.values(), self.subject.values())
        return found

    def _with_group_replaced(
        self, point: Inputs, seed: int, held: Any, base: Values, inputs: Groups, group: int
    ) -> Values | None:
        for other in self._replacements(point, seed):
            changed = {
                key: value.where(inputs.labels[key].to(value.device) != group, other[key])
                for key, value in point.items()
            }
            values = self._evaluate(changed, seed, held and held.again())
            if values and all(_as_finite(values[path], base[path]) for path in base):
                return values
        return None

    def _draws_depend_on_values(self) -> bool:
        names = {name for draws in self._draws for name, _ in draws}
        return len(self._draws) > 1 or not names.isdisjoint(optable.UNEVEN_DRAWS)

    def _evaluate(self, point: Inputs, seed: int, observer: Observer | None) -> Values | None:
        observers: Sequence[Observer] = [observer] if observer else []
        with suppress(Failed):
            with self.subject.run(
                self.dtype, adjust=_at(point), seed=seed, observers=observers
            ) as run:
                values = {path: run.values[path] for path in self.outputs}
            self._draws.add(tuple(run.kernels.draws))
            return values if floats.same_shapes(values, self.outputs) else None
        return None

    def _changes(self, values: Values, base: Values) -> Values:
        bits = min(24, floats.bits(self.subject.native_run.coarsest))
        least = _NEGLIGIBLE if self.dtype else 2.0 ** (4 - bits)
        return {
            path: floats.difference(values[path], old).abs_()
            > least * old.abs().clamp_(min=floats.typical(old) or 1e-3)
            for path, old in base.items()
        }

    def _gradient_sizes(
        self, point: Inputs, seed: int, outputs: Groups, inputs: Groups, bits: int | None = None
    ) -> Tensor:
        with self.subject.run(self.dtype, bits=bits, adjust=_at(point), seed=seed) as run:
            copies = [run.copies.copies[key] for key in point]
            scale = 1.2345 if bits else 1.0  # Noise of exactly one last digit doesn't scale.
            noise = {path: floats.noise(run.values[path], seed, scale) for path in outputs.labels}
            labels = {
                path: tensor.to(noise[path].device) for path, tensor in outputs.labels.items()
            }
            rows = []
            for group in range(outputs.count):
                chosen = {path: labels[path] == group for path in labels}
                weights = {path: noise[path] * mask for path, mask in chosen.items() if mask.any()}
                rows.append(
                    inputs.largest(dict(zip(point, run.backward(weights, copies), strict=True)))
                )
        return torch.stack(rows) / scale if rows else torch.zeros(0, inputs.count, device="cpu")

    def _is_reproducible(
        self, sizes: Tensor, point: Inputs, seed: int, outputs: Groups, inputs: Groups
    ) -> Tensor:
        """A true gradient, however faint, survives rounding differently. Rounding noise doesn't."""
        if self.dtype:
            with suppress(Failed):
                rough = self._gradient_sizes(point, seed, outputs, inputs, bits=40)
                return (rough - sizes).abs() < 1e-4 * sizes
        return sizes > 2.0 ** (4 - floats.bits(self.subject.native_run.coarsest)) * sizes.amax(
            1, True
        )

    def _points(self, *, wide: bool) -> Iterator[Inputs]:
        """x itself, and then random points of the same scale; `wide` adds other scales."""
        yield self.inputs
        for number in itertools.count():
            point = {}
            for place, (key, x) in enumerate(self.inputs.items()):
                value = _random_like(x, number, place, wide=wide)
                point[key] = x.where(self.fixed[key], value) if key in self.fixed else value
            yield point

    def _replacements(self, point: Inputs, number: int) -> Iterator[Inputs]:
        """Other values for every element: bold ones, then ones likelier to stay in the domain."""
        for is_bold in (True, False):
            yield {key: _other(self.inputs[key], x, number, is_bold) for key, x in point.items()}


def _inputs(subject: Rerunner, x: Any) -> Inputs:
    """The floating-point tensors in x; failing those, the integers."""
    given = {key: subject.tensors[key].detach() for key in subject.input_names}
    if not given:
        raise TypeError(f"x: expected a tensor or a container of them, not {type(x).__name__}")
    return {key: tensor for key, tensor in given.items() if trees.is_float(tensor)} or given


def _at(point: Inputs) -> Adjust:
    return lambda original, copy: copy.copy_(point[id(original)]) if id(original) in point else None


def _favouring(point: Inputs, inputs: Groups, chosen: Tensor) -> Inputs:
    """Shrink all but the chosen groups, so that those get their turn to win a `max`."""
    return {k: x.where(chosen[inputs.labels[k]].to(x.device), x / 100) for k, x in point.items()}


def _as_finite(new: Tensor, old: Tensor) -> bool:
    return floats.all_finite(new) or not (old.isfinite() & ~new.isfinite()).any()


def _draw(draw: Callable[..., Tensor], x: Tensor, seed: int, *args: Any) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return draw(*args, x.shape, generator=generator, device="cpu").to(x.device)


def _random_like(x: Tensor, number: int, place: int, *, wide: bool) -> Tensor:
    """Points come in opposite pairs, so that each ReLU on an input is open at one of them."""
    seed, sign = 1000 * place + number // 2, -1 if number % 2 else 1
    if not trees.is_float(x):
        low, high = _range(x)
        return _draw(torch.randint, x, number, low, high + 1).to(x.dtype)
    size, kind = floats.typical(trees.real(x)) or 1.0, number // 2 % 4
    if kind == 1:  # Inside the domain of logarithms, square roots and probabilities.
        uniform = _draw(torch.rand, x, seed)
        return (uniform if sign > 0 else x * (0.5 + uniform / 2)).to(x.dtype)
    normal = _draw(torch.randn, x, seed)
    if kind == 2 and wide:  # Beyond thresholds.
        return (sign * (normal + normal.sign()) * 10 * max(size, 1)).to(x.dtype)
    return (sign * normal * (size if kind == 0 else 1.0)).to(x.dtype)


def _other(original: Tensor, x: Tensor, number: int, is_bold: bool) -> Tensor:
    if not trees.is_float(x):
        low, high = _range(original)
        shift = _draw(torch.randint, x, 77 + number + is_bold, 1, high - low + 1)
        return (low + (x.long() - low + shift) % (high - low + 1)).to(x.dtype)
    size, uniform = floats.typical(trees.real(original)) or 1.0, _draw(torch.rand, x, 77 + number)
    x = x.nan_to_num(0, 0, 0)
    if not is_bold:
        return (x * (0.5 + 0.4 * uniform)).where(x != 0, min(size, 1) * uniform / 2).to(x.dtype)
    signs = (1, -1, _draw(torch.randn, x, 77).sign())[number % 3]  # to win a max, or a min
    return (signs * 4 * size * (1 + uniform)).to(x.dtype)


def _range(x: Tensor) -> tuple[int, int]:
    """The values that integers can safely take: those between x's own, and at least two."""
    low, high = (int(x.min()), int(x.max())) if x.numel() else (0, 1)
    return (low, high) if low < high else (low - 1, low) if low > 0 else (low, low + 1)
