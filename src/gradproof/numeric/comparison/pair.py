"""Two functions side by side: their outputs, effects and gradients, under the same names."""

from __future__ import annotations

import ctypes
import platform
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from gradproof._torch import graph, trees
from gradproof.numeric import floats
from gradproof.numeric.comparison.effects import Effect, left_by
from gradproof.numeric.errors import Failed, Inconclusive
from gradproof.numeric.rerun.dispatch_mode import Draw
from gradproof.numeric.rerun.rerunner import GRADIENT, SCALAR_WEIGHT, Rerunner, Run, Values
from gradproof.numeric.results import Comparison

Verdict = tuple[Literal["identical", "round-off", "unstable", "different"], str]

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@dataclass
class Sample:
    """What f and g give at one precision."""

    f: Values
    g: Values

    def of(self, side: Rerunner) -> Values:
        return self.f if side.name == "f" else self.g

    def gap(self, name: str) -> Tensor:
        return floats.difference(self.f[name], self.g[name])

    def odd(self, name: str) -> Tensor:
        """Where one is finite and the other isn't, or they aren't in different ways."""
        return floats.oddities(self.f[name]) != floats.oddities(self.g[name])

    def largest_gap(self, names: list[str]) -> float:
        return max((floats.largest(self.gap(name)) for name in names), default=0.0)


@dataclass
class Form:
    """What one function's run as written showed, apart from its numbers."""

    dtypes: dict[str, torch.dtype | None]  # of the outputs; None for a Python or NumPy number
    others: dict[str, Any]  # outputs that hold no numbers
    draws: list[Draw]
    effects: list[Effect]
    ran_backward: bool
    has_gradient: dict[int, bool] = field(default_factory=dict)  # each tensor that asks for one


class Pair:
    """Runs both functions as written, and works out which results they have in common."""

    def __init__(self, f: Rerunner, g: Rerunner) -> None:
        self.f, self.g = f, g
        g.spare = f.spare  # They never run at the same time.
        self.notes: list[str] = []
        self.broken: dict[str, str] = {}  # why a function's backward fails
        self.shared: dict[str, tuple[int, int]] = {}  # gradients: the tensor's id in f, and in g
        self.effects: dict[str, tuple[Effect, Effect]] = {}
        self.copies: dict[int, int] = {}  # f's tensors, of which g uses a copy
        self.unequal: dict[int, int] = {}  # f's parameters, whose namesakes in g differ
        self.forms: dict[str, Form] = {}
        self.exact: set[str] = set()  # the results that are integers or booleans

        wanted = f.differentiable_inputs()
        for side in (f, g):
            side.force(_without_masks(f, wanted), partial(self._try, side))
        # A backward of its own has freed the graph, and has left the gradients that matter.
        ran_backward = any(form.ran_backward for form in self.forms.values())
        if self.forms["f"].dtypes and not (self.broken or ran_backward):
            self._share([key for key in wanted if key not in f.forced & g.forced])
        self._share_effects()
        self.native = self.sample(None)

    @property
    def outputs(self) -> list[str]:
        """The names of all results but gradients."""
        return [name for name in self.native.f if not name.startswith(GRADIENT)]

    @property
    def gradients(self) -> list[str]:
        return [name for name in self.native.f if name.startswith(GRADIENT)]

    @property
    def coarsest(self) -> torch.dtype:
        return min((side.native_run.coarsest for side in (self.f, self.g)), key=floats.bits)

    @property
    def compared(self) -> str:
        """Such as "outputs and gradients"."""
        changes = [name for name in self.effects if name in self.outputs]
        parts = {"outputs": self.forms["f"].dtypes, "changed tensors": changes}
        kinds = [kind for kind, names in (parts | {"gradients": self.gradients}).items() if names]
        return " and ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))

    def introduce(self, name: str) -> str:
        """The start of a sentence about the first result that differs."""
        returned = self.forms["f"].dtypes
        return (
            f"the outputs agree, but the {name}"
            if returned and name not in returned
            else f"the {name}"
        )

    def record(self, precision: str, sample: Sample, result: Comparison) -> None:
        result.gaps[precision] = sample.largest_gap(self.outputs)
        if self.gradients:
            result.gradient_gaps[precision] = sample.largest_gap(self.gradients)

    def require_backwards(self) -> None:
        for name, why in self.broken.items():
            raise Inconclusive(f"the outputs agree, but the backward of {name} raised {why}")

    def require_same_noise(self) -> None:
        """Compiled code has a random generator of its own."""
        f, g = self.forms["f"].draws, self.forms["g"].draws
        is_compiled = self.f.native_run.is_compiled or self.g.native_run.is_compiled
        if f and g and (f != g or is_compiled):
            raise Inconclusive(
                "f and g draw their random numbers differently, so one seed gives them different "
                "noise. Pass the noise in as an input, or switch it off with eval()"
            )

    def sample(self, dtype: torch.dtype | None, **options: Any) -> Sample:
        return Sample(*(self.measure(side, dtype, **options) for side in (self.f, self.g)))

    def measure(
        self,
        side: Rerunner,
        dtype: torch.dtype | None,
        *,
        backward: bool = True,
        dither: int = 0,
        **options: Any,
    ) -> Values:
        """All of its results, or without `backward` those that need no backward of ours.

        As written, compiled code runs as it is. `dither` is a seed for other last digits in the
        weights of the outputs.
        """
        is_bare = dtype is None and side.native_run.is_compiled
        with side.run(dtype, bare=is_bare, **options) as run:
            run.values.clear()  # Those are widened, whatever the run's precision.
            values = self._results(side, run)
            self.exact |= {name for name, value in values.items() if not trees.is_float(value)}
            values = {name: _copy(value) for name, value in values.items()}
            run.given.clear()
            _release_freed_memory(values)
            if backward and self.shared:
                values |= self._gradients(side, run, dither)
        del run
        _release_freed_memory(values)
        return values

    def integers(self, side: Rerunner, dtype: torch.dtype | None) -> Values:
        """Its 64-bit integer results, of which float64 keeps only the first 53 bits."""
        with side.run(dtype, bare=dtype is None and side.native_run.is_compiled) as run:
            results = self._results(side, run).items()
            return {n: v.clone() for n, v in results if v.dtype in (torch.int64, torch.uint64)}

    def _results(self, side: Rerunner, run: Run) -> Values:
        left = {name: both[side is self.g].read(side, run) for name, both in self.effects.items()}
        return run.outputs | left

    def _gradients(self, side: Rerunner, run: Run, dither: int) -> Values:
        found = run.gradients(weights(run.outputs, dither))
        unit = SCALAR_WEIGHT if _is_scalar(run.outputs) else 1
        values = {}
        for name, keys in self.shared.items():
            key = keys[side is self.g]
            gradient = found.get(key)
            if gradient is None:
                gradient = torch.zeros_like(trees.real(side.tensors[key].detach()))
            values[name] = floats.wide(gradient) / unit
        return values

    def _try(self, side: Rerunner) -> None:
        with side.run(None) as run:
            dtypes = {p: None if p in run.numbers else out.dtype for p, out in run.outputs.items()}
            self.forms[side.name] = form = Form(
                dtypes, run.others, run.kernels.draws, left_by(side, run), run.calls.ran_backward
            )
            self.broken.pop(side.name, None)
            try:
                found = run.gradients({} if form.ran_backward else weights(run.outputs))
                form.has_gradient = {key: gradient is not None for key, gradient in found.items()}
            except Failed as error:
                if side.forced and isinstance(error.__cause__, NotImplementedError):
                    raise
                self.broken[side.name] = str(error)

    def _share_effects(self) -> None:
        """Compare a change if the other function uses the same tensor, or a copy of it."""
        in_g = self._counterparts()
        in_f = {theirs: ours for ours, theirs in in_g.items()}
        left = [effect for effect in self.forms["f"].effects if effect.key in in_g]
        left += [
            Effect(in_f[key], is_grad) for key, is_grad in self.forms["g"].effects if key in in_f
        ]
        for effect in dict.fromkeys(left):
            name = _unused(effect.name(self.f), self.effects)
            self.effects[name] = effect, effect._replace(key=in_g[effect.key])
        for side, paired in ((self.f, in_g), (self.g, in_f)):
            alone = dict.fromkeys(
                e.key for e in self.forms[side.name].effects if e.key not in paired
            )
            self._leave_out_own("what is left in", side, alone)

    def _counterparts(self) -> dict[int, int]:
        """For each of f's tensors that g uses too, or has a copy of, the id of g's."""
        common = self.f.tensors.keys() & self.g.tensors.keys()
        own = _own((self.f.tensors, self.g.tensors), common)
        changed = {effect.key for form in self.forms.values() for effect in form.effects}
        only_changed = ([key for key in keys if key in changed] for keys in own)
        self.copies |= self._copies(*own) or self._copies(*only_changed)
        return {key: key for key in common} | self.copies

    def _leave_out(self, what: str, side: Rerunner, keys: Collection[int], why: str) -> None:
        if keys:
            self.notes.append(f"not compared: {what} {side.names_of(keys)}, {why}")

    def _leave_out_own(self, what: str, side: Rerunner, keys: Collection[int]) -> None:
        if not self.unequal:
            self._leave_out(what, side, keys, f"which only {side.name} uses")
        elif side is self.f:
            self._leave_out(what, side, keys, "since f and g start from different weights")

    def _share(self, refused: list[int]) -> None:
        """Find the gradients to compare: of the inputs, and of tensors in common or copied."""
        f, g = self.forms["f"].has_gradient, self.forms["g"].has_gradient
        refused += self._blank_masks()
        left_out = {*refused, *self._behind_captured_results()}
        inputs = [key for key in self.f.input_names if key in f or key in g]
        common = {key: key for key in [*inputs, *filter(g.__contains__, f)]}
        own = _own((f, g), common)
        self.copies = self._copies(*own)
        for ours, theirs in (common | self.copies).items():
            if ours not in left_out:
                self.shared[_unused(GRADIENT + self.f.name_of(ours), self.shared)] = ours, theirs
        self._leave_out("the gradient of", self.f, refused, "taken for a mask or a label")
        for side, keys in zip((self.f, self.g), () if self.copies else own, strict=False):
            self._leave_out_own("the gradient of", side, keys)

    def _blank_masks(self) -> list[int]:
        """An input of all ones that only one side differentiates is a mask that hides nothing."""
        f, g = self.forms["f"].has_gradient, self.forms["g"].has_gradient
        forced = self.f.forced & self.g.forced if len(self.f.forced) > 1 else set()
        lopsided = (key for key in forced if f.get(key, False) != g.get(key, False))
        return [key for key in lopsided if _is_blank(self.f.tensors[key])]

    def _copies(self, own_f: list[int], own_g: list[int]) -> dict[int, int]:
        """Pairs of tensors, if g's are f's copied: the same names, with the same values."""
        for skip in (0, 1):  # The first part of a name may be the variable that holds the module.
            a, b = (
                {side.name_of(key).split(".", skip)[-1]: key for key in own}
                for side, own in ((self.f, own_f), (self.g, own_g))
            )
            if a.keys() == b.keys() and len(a) == len(own_f) == len(own_g):
                pairs = {a[name]: b[name] for name in a}
                both = {i: (self.f.tensors[i], self.g.tensors[j]) for i, j in pairs.items()}
                if all(_equal(*tensors) for tensors in both.values()):
                    return pairs
                self.unequal |= {i: pairs[i] for i in pairs if _are_other_weights(*both[i])}
        return {}

    def _behind_captured_results(self) -> set[int]:
        """If only one side uses a result computed earlier, it lacks that part of a gradient."""
        f, g = self.forms["f"].has_gradient, self.forms["g"].has_gradient
        tensors = self.f.tensors | self.g.tensors
        alone = (tensors[key] for key in f.keys() ^ g.keys() if key not in self.f.input_names)
        return set(map(id, graph.leaves_behind(t for t in alone if not t.is_leaf)))


def weights(outputs: Values, dither: int = 0) -> Values:
    """Random weights for the outputs, the same for both functions and in every precision."""
    outputs = {path: output for path, output in outputs.items() if trees.is_float(output)}
    if _is_scalar(outputs):
        return {p: torch.full_like(out, SCALAR_WEIGHT) for p, out in outputs.items()}
    found = {}
    for path, output in outputs.items():
        weight = floats.noise(output, zlib.crc32(ascii(path).encode()), dtype=torch.float32)
        if dither:
            weight *= 1 + floats.scramble(weight, (dither + 1) // 2) * (-1) ** dither / 32
        found[path] = weight.bfloat16()
    return found


def _without_masks(side: Rerunner, keys: list[int]) -> list[int]:
    """If every input looks like a mask, none is."""
    return [key for key in keys if not floats.is_mask(trees.real(side.tensors[key]))] or keys


def _own(keys: Iterable[Iterable[int]], shared: Collection[int]) -> list[list[int]]:
    """For f and for g, the tensors that are its own."""
    return [[key for key in used if key not in shared] for used in keys]


def _release_freed_memory(values: Values) -> None:
    """Glibc keeps the memory of freed tensors, and is too strict about alignment to reuse it."""
    if _LIBC and sum(value.nbytes for value in values.values() if value.is_cpu) > 1 << 21:
        _LIBC.malloc_trim(0)


def _is_scalar(outputs: Values) -> bool:
    return sum(output.numel() for output in outputs.values() if trees.is_float(output)) == 1


def _copy(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to(dtype if tensor.is_floating_point() else torch.float64, copy=True)


def _unused(name: str, taken: Collection[str]) -> str:
    return f"{name} ({len(taken)})" if name in taken else name


def _equal(a: Tensor, b: Tensor) -> bool:
    return (
        a.shape == b.shape and a.device == b.device and bool((a.to_dense() == b.to_dense()).all())
    )


def _are_other_weights(a: Tensor, b: Tensor) -> bool:
    """A copy on another device, or in fewer bits, is still the same weight."""
    if not isinstance(a, torch.nn.Parameter) or a.shape != b.shape:
        return False
    dtype = min(a.dtype, b.dtype, key=floats.bits)
    return not _equal(a.to("cpu", dtype), b.to("cpu", dtype))


def _is_blank(tensor: Tensor) -> bool:
    return bool((tensor == 0).all() or (tensor == 1).all())
