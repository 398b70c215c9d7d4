"""Measuring a custom backward against its forward, on copies of the arguments of one real call.

This calls the user's code many times. It is for a sealed fork, or for a program that has ended.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, private_numeric, trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, Inconclusive, call_theirs, their_errors_as_failed
from gradproof.numeric.rerun.fidelity import is_repeatable
from gradproof.numeric.verification.own_precision import QUICK, Check, Outputs, Reading, Tensors
from gradproof.trace.mismatch import Mismatch

_SMALL = 1 << 18  # elements: a larger call is tried on its first rows
_LARGEST = 1 << 25  # elements: checking takes about ten times the memory of the arguments


@dataclass
class Measurement:
    """What was found. A place counts the arguments, or the outputs, from 0."""

    mismatches: list[Mismatch] = field(default_factory=list)
    ignored_outputs: dict[int, Mismatch] = field(default_factory=dict)  # by place
    unclear: list[int] = field(default_factory=list)  # the arguments that got no reading


@dataclass
class FunctionCall:
    """One call of a custom `autograd.Function`, which can be made again with other values."""

    apply: Callable[..., Any]
    args: tuple[Any, ...]
    live: list[int]  # the places of the arguments that need a gradient
    autocast: torch.dtype | None
    deadline: float = math.inf
    paths: list[str] | None = None  # the outputs that count; their places, as text

    @property
    def is_too_large(self) -> bool:
        return sum(tensor.numel() for tensor in trees.tensors(self.args)) > _LARGEST

    def on_cpu(self) -> FunctionCall:
        """With copies in main memory, which a fork can read and the program can't change."""
        return replace(
            self, args=trees.replace(lambda t: t.detach().to("cpu", copy=True), self.args)
        )

    def on_devices(self, devices: list[torch.device]) -> FunctionCall:
        each = iter(devices)
        return replace(self, args=trees.replace(lambda t: t.to(next(each)), self.args))

    def first_rows(self) -> FunctionCall | None:
        """A large call, cut short along the leading axes that its largest argument has."""
        args = self.args
        for axis in (0, 1):
            largest = max(trees.tensors(args), key=Tensor.numel)
            if largest.numel() > 2 * _SMALL and largest.ndim > axis:
                rows = max(2, largest.shape[axis] * _SMALL // largest.numel())
                args = _narrowed(args, largest.shape[: axis + 1], min(rows, largest.shape[axis]))
        return None if args is self.args else replace(self, args=args)

    def outputs(self, at: Tensors) -> Outputs:
        return {path: value.detach() for path, value in self._counted(self._forward(at)).items()}

    def gradients(self, at: Tensors, weights: Outputs) -> Tensors:
        results = self._forward(at)
        node = next((output.grad_fn for output in self._counted(results).values()), None)
        if private.custom_function(node) is None:
            raise Failed("its outputs have no gradient")
        seeds = [torch.zeros_like(r) if isinstance(r, Tensor) else None for r in results]
        for path, weight in weights.items():
            seeds[int(path)] = weight.to(results[int(path)].dtype, copy=True)
        with self._user_code(None), torch.no_grad():
            found = call_theirs(private_numeric.run_node, node, seeds)
            return {
                place: call_theirs(
                    found[place].detach().to_dense().sum_to_size, self.args[place].shape
                )
                for place in self.live
                if found[place] is not None
            }

    def _forward(self, at: Tensors) -> tuple[Any, ...]:
        if time.monotonic() > self.deadline:
            raise Inconclusive("checking it takes too long")
        args = [at.get(place, argument) for place, argument in enumerate(self.args)]
        args = [
            # A leaf could not be changed in place.
            a.detach().requires_grad_().clone() if place in self.live else trees.replace(_copy, a)
            for place, a in enumerate(args)
        ]
        with self._user_code(self.autocast):
            result = call_theirs(self.apply, *args)
        return result if isinstance(result, tuple) else (result,)

    def _counted(self, results: tuple[Any, ...]) -> dict[str, Tensor]:
        return {
            str(place): trees.real(result)
            for place, result in enumerate(results)
            if isinstance(result, Tensor) and result.requires_grad and result.numel()
            if self.paths is None or str(place) in self.paths
        }

    @contextlib.contextmanager
    def _user_code(self, autocast: torch.dtype | None) -> Iterator[None]:
        device = self.args[self.live[0]].device.type
        with their_errors_as_failed(), torch.autocast(device, autocast, autocast is not None):
            yield


def measure(call: FunctionCall, seconds: float) -> Measurement:
    """Raises `Inconclusive` if nothing can be measured."""
    call = replace(call, deadline=time.monotonic() + seconds)
    # The program's own hooks, as in a checkpoint, expect the program's own calls.
    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.enable_grad(), plain_saving, _no_collectives():
        places = call.live
        if small := call.first_rows():
            with contextlib.suppress(Failed):
                found = _measure(small, places)
                # A mismatch may come from the cut, as with a batch size that is written out.
                suspects = [*found.mismatches, *found.ignored_outputs.values()]
                places = sorted({mismatch.place for mismatch in suspects})
                if not places:
                    return found
        if call.is_too_large:
            raise Inconclusive("its arguments are too large to copy")
        try:
            return _measure(call, places)
        except Failed as reason:
            again = "calling it again raised " if reason.__cause__ else ""
            raise Inconclusive(f"{again}{reason}") from None


def _measure(call: FunctionCall, places: list[int]) -> Measurement:
    centre = _repeatable_outputs(call)
    found = Measurement()
    if len(centre) > 1:
        unused = [path for path, value in centre.items() if _is_ignored(call, path, value)]
        for path in unused if len(unused) < len(centre) else ():
            alone = _mismatches(replace(call, paths=[path]), {path: centre.pop(path)}, places, [])
            found.ignored_outputs |= {int(path): mismatch for mismatch in alone[:1]}
    found.mismatches = _mismatches(replace(call, paths=list(centre)), centre, places, found.unclear)
    return found


def _repeatable_outputs(call: FunctionCall) -> dict[str, Tensor]:
    first, second = call.outputs({}), call.outputs({})
    if not first or any(value.isnan().any() for value in first.values()):
        raise Failed("its output is empty, or not finite")
    bits = min(24, *(floats.bits(value.dtype) for value in first.values()))
    if not is_repeatable(first, second, bits):
        raise Failed("its forward is random, or keeps state")
    return dict(first)


def _is_ignored(call: FunctionCall, path: str, value: Tensor) -> bool:
    gradients = call.gradients({}, {path: floats.noise(value, 0)})
    return not any(gradient.any() for gradient in gradients.values())


def _mismatches(
    call: FunctionCall, centre: Outputs, places: list[int], unclear: list[int]
) -> list[Mismatch]:
    kinds = [t.dtype for t in (*trees.tensors(call.args), *centre.values())]
    bits = min(map(floats.bits, [*kinds, call.autocast or torch.float32]))
    found = []
    for place in places:
        traits = _Traits(call, centre, place, bits)
        if traits.is_flat() and traits.gradient.any():
            reading = Reading("differs", gap=1.0, claimed=floats.norm(traits.gradient))
        else:
            reading = Check(call, {place: traits.given}, centre, bits, QUICK).read()
        if reading.outcome == "differs":
            found.append(traits.mismatch(reading))
        elif reading.outcome != "agrees":
            unclear.append(place)
    return found


class _Traits:
    """The facts about one argument that tell a deliberate backward from a mistaken one."""

    def __init__(self, call: FunctionCall, centre: Outputs, place: int, bits: int) -> None:
        self._call, self._centre, self._place, self._bits = call, centre, place, min(bits, 24)
        self.given = call.args[place].detach()
        self._weights = {
            path: floats.noise(value, int(path), dtype=torch.float32).bfloat16().float()
            for path, value in centre.items()
        }
        self.gradient = self._gradient(1)

    def mismatch(self, reading: Reading) -> Mismatch:
        gradient, doubled = self.gradient, self._gradient(-2)
        return Mismatch(
            self._place,
            reading.measured,
            reading.claimed,
            reading.gap,
            reading.factor,
            is_flat=self.is_flat(),
            is_smooth=self._is_smooth(),
            is_identity=any(_equal(value, self.given) for value in self._centre.values()),
            is_absent=not gradient.any(),
            passes_through=any(_equal(weight, gradient) for weight in self._weights.values()),
            ignores_upstream=bool(gradient.any()) and torch.equal(doubled, gradient),
            is_linear=floats.norm(doubled + 2 * gradient) <= 1e-3 * floats.norm(doubled),
        )

    def is_flat(self) -> bool:
        """Over small steps, an element of the output stays put, or jumps once."""
        step = 2.0 ** -max(5, self._bits // 2)
        near, far = (self._rise(size, uphill=True) for size in (step, 2 * step))
        if near is None or far is None:
            return False
        grows = int(((near != 0) & (near != far)).sum())
        # A few jumps among many elements that stay put are still no slope.
        return 4 * grows <= int((far != 0).sum()) and (grows > 0 or self._would_show(step))

    def _would_show(self, step: float) -> bool:
        """Would the claimed change rise above the rounding of the output?"""
        claimed = step * (floats.typical(self.given) or 1.0) * float(self.gradient.abs().sum())
        rounding = sum(
            2.0 ** -floats.bits(value.dtype) * float(value.nan_to_num(0, 0, 0).abs().sum())
            for value in self._centre.values()
        )
        return claimed > rounding

    def _is_smooth(self) -> bool:
        step, limit = (2.0**-7, 0.03) if self._bits == 24 else (2.0**-3, 0.25)
        near, far = (self._rise(size, uphill=False) for size in (step, 2 * step))
        if near is None or far is None:
            return False
        return floats.norm(far - 2 * near) <= limit * floats.norm(far)

    def _rise(self, step: float, *, uphill: bool) -> Tensor | None:
        """The change of all outputs over a step; None if that leaves the function's domain."""
        move = floats.noise(self.given, 0, step * (floats.typical(self.given) or 1), torch.float32)
        if uphill:
            move = move.abs_() * self.gradient.sign()
        try:
            there = self._call.outputs({self._place: (self.given + move).to(self.given.dtype)})
        except Failed:
            return None
        if not floats.resemble(there, self._centre):
            return None
        rises = (floats.difference(floats.wide(there[p]), v) for p, v in self._centre.items())
        return torch.cat([rise.reshape(-1) for rise in rises])

    def _gradient(self, factor: float) -> Tensor:
        weights = {path: factor * weight for path, weight in self._weights.items()}
        found = self._call.gradients({}, weights).get(self._place)
        return floats.wide(torch.zeros_like(self.given) if found is None else found)


class _NoCollectives(private_numeric.DispatchMode):
    """The other ranks are not making this call, so a collective would wait for ever."""

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "c10d" in str(op):
            raise Inconclusive("it talks to other processes")
        return call_theirs(op, *args, **kwargs)


def _no_collectives() -> contextlib.AbstractContextManager[object]:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _NoCollectives() if is_distributed else contextlib.nullcontext()


def _narrowed(args: tuple[Any, ...], leading: torch.Size, rows: int) -> Any:
    def narrow(tensor: Tensor) -> Tensor:
        fits = tensor.shape[: len(leading)] == leading
        return tensor.detach().narrow(len(leading) - 1, 0, rows) if fits else tensor

    return trees.replace(narrow, args)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())
