"""Compares a custom backward with finite differences of its forward, on copies of real inputs."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch

from gradproof._torch.operations import tensors_in
from gradproof.capture.forward.recorder import Call
from gradproof.capture.hooks import purity
from gradproof.capture.hooks.context import Context
from gradproof.source import files
from gradproof.source.sites import instructions_of
from gradproof.trace.records import Derivative

_ATTEMPTS = 3  # calls of one class, while its inputs happen to sit on a kink
_TOLERANCE = 0.02  # iterative solvers and approximations are seldom better than this
_STEP = {torch.float64: 1e-6, torch.float32: 3e-3}


class Derivatives:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._attempts: dict[type, int] = {}

    def check(self, function: Any, call: Call) -> None:
        attempts = self._attempts.get(function, 0)
        if attempts >= _ATTEMPTS or not any(value.in_graph for value in call.inputs):
            return
        self._attempts[function] = _ATTEMPTS
        trace = self._context.trace
        backward = getattr(inspect.unwrap(function.backward), "__code__", None)
        if backward is None or function.__module__.startswith(("torch.", "gradproof.")):
            return
        try:
            if files.is_library(backward.co_filename) or call.kwargs:
                raise purity.Unsafe("it belongs to a library")
            purity.require_pure(function, call.args)
            found = self._probe(function, call)
        except purity.Unsafe as reason:
            trace.unobserved[f"the backward of {function.__qualname__}: {reason}"] = None
            return
        except _Inconclusive as reason:
            self._attempts[function] = attempts + 1
            if attempts + 1 == _ATTEMPTS or not reason.may_pass:
                self._attempts[function] = _ATTEMPTS
                trace.unobserved[f"the backward of {function.__qualname__}: {reason}"] = None
            return
        if found:
            trace.derivatives.append(
                Derivative(function.__name__, instructions_of(backward), call.site, **found)
            )

    def _probe(self, function: Any, call: Call) -> dict[str, Any] | None:
        had_mode = self._context.pause()
        self._context.unpatch()
        try:
            failure: Exception | None = None
            for dtype in _STEP:
                try:
                    with purity.sandbox(call.tensors), _no_autocast(call.tensors):
                        return _Probe(function, call.args, dtype).run()
                except (purity.Unsafe, _Inconclusive):
                    raise
                except Exception as error:  # such as a float32 constant meeting float64
                    failure = error
            raise _Inconclusive(f"calling it again raised {type(failure).__name__}", False)
        finally:
            self._context.patch()
            self._context.resume(had_mode)


def _no_autocast(tensors: list[torch.Tensor]) -> Any:
    return torch.autocast(tensors[0].device.type, enabled=False)


class _Inconclusive(Exception):
    def __init__(self, reason: str, may_pass: bool = True) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


class _Probe:
    def __init__(self, function: Any, args: tuple[Any, ...], dtype: torch.dtype) -> None:
        self._function = function
        self._step = _STEP[dtype]
        self._live = [i for i, a in enumerate(args) if torch.is_tensor(a) and a.requires_grad]
        self._args = [_copy(argument, dtype) for argument in args]
        self._seed = 0
        if any(self._args[index].is_complex() for index in self._live):
            raise _Inconclusive("its inputs are complex", False)

    def run(self) -> dict[str, Any] | None:
        outputs = self._forward(self._args)
        if not all(map(torch.equal, outputs, self._forward(self._args))):
            raise _Inconclusive("its forward is random, or not finite", False)
        weights = [self._random(output) for output in outputs]
        gradients = self._backward(weights)
        slopes = {
            i: [self._slope(i, outputs, weights, gradients[i]) for _ in "12"] for i in self._live
        }
        for index, pairs in slopes.items():
            if any(not _close(expected, got, scale) for expected, got, scale in pairs):
                (expected, got, _), (expected_again, got_again, _) = pairs
                ratios = (
                    (got / expected, got_again / expected_again)
                    if expected * expected_again
                    else None
                )
                constant = ratios is not None and math.isclose(*ratios, rel_tol=1e-3)
                doubled = self._backward([-2 * weight for weight in weights])[index]
                ignores = torch.equal(doubled, gradients[index]) and bool(doubled.any())
                return {
                    "argument": self._name(index),
                    "expected": expected,
                    "got": got,
                    "ratio": ratios[0] if ratios and constant else None,
                    "ignores_upstream": ignores,
                    "excuse": self._excuse(
                        index, outputs, weights, gradients, slopes, doubled, ignores
                    ),
                }
        return None

    def _excuse(
        self,
        index: int,
        outputs: list[torch.Tensor],
        weights: list[torch.Tensor],
        gradients: dict[int, torch.Tensor],
        slopes: dict[int, list[tuple[float, float, float]]],
        doubled: torch.Tensor,
        ignores_upstream: bool,
    ) -> str:
        """Name the well-known pattern, if any, in which a backward is not the derivative."""
        given, gradient = self._args[index], gradients[index]
        if any(all(expected == 0 for expected, _, _ in pairs) for pairs in slopes.values()):
            return "its forward is piecewise constant, so the backward is a surrogate"
        if any(out.shape == given.shape and torch.equal(out, given) for out in outputs):
            return "its forward is the identity, so it is there to change the gradient"
        if any(w.shape == gradient.shape and torch.equal(w, gradient) for w in weights):
            return "it passes the gradient straight through"
        if not ignores_upstream and not torch.allclose(doubled, -2 * gradient, rtol=1e-3):
            return "it clips or filters the gradient"
        return ""

    def _slope(
        self, index: int, outputs: list[torch.Tensor], weights: list[torch.Tensor], gradient: Any
    ) -> tuple[float, float, float]:
        """(measured, claimed, scale) for the slope along one random direction of one input."""
        given = self._args[index]
        direction = self._random(given)
        if (
            given.dim() >= 2
            and given.shape[-1] == given.shape[-2]
            and torch.allclose(given, given.mT)
        ):
            direction = direction + direction.mT  # it may be defined on symmetric matrices only
        step = self._step * (float(given.abs().mean()) or 1.0)
        sides = []
        for sign in (1, -1):
            moved = list(self._args)
            moved[index] = given + sign * step * direction
            changes = zip(self._forward(moved), outputs, weights, strict=True)
            sides.append(
                sum(float(((a - b) * w).double().sum()) for a, b, w in changes) / (sign * step)
            )
        claimed = float((gradient * direction).double().sum())
        scale = float(gradient.double().norm())
        if not math.isfinite(sum(sides) + claimed) or not _close(sides[0], sides[1], scale, 0.005):
            raise _Inconclusive("its forward is not smooth at these inputs")
        return sum(sides) / 2, claimed, scale

    def _forward(self, args: list[Any]) -> list[torch.Tensor]:
        with torch.no_grad():
            result = self._function.apply(*(_copy(argument) for argument in args))
        return [t.detach() for t in tensors_in([result]) if t.is_floating_point()]

    def _backward(self, weights: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        leaves = {index: _copy(self._args[index]).requires_grad_() for index in self._live}
        args = [leaves[i].clone() if i in leaves else _copy(a) for i, a in enumerate(self._args)]
        outputs = [t for t in tensors_in([self._function.apply(*args)]) if t.is_floating_point()]
        for output, weight in zip(outputs, weights, strict=True):
            if not output.requires_grad:
                weight.zero_()
        pairs = [(o, w.clone()) for o, w in zip(outputs, weights, strict=True) if o.requires_grad]
        results, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(results, list(leaves.values()), seeds, materialize_grads=True)
        return dict(zip(leaves, found, strict=True))

    def _random(self, like: torch.Tensor) -> torch.Tensor:
        self._seed += 1
        torch.default_generator.manual_seed(self._seed)  # the sandbox puts the state back
        return torch.randn(like.shape, dtype=like.dtype, device="cpu").to(like.device)

    def _name(self, index: int) -> str:
        names = list(inspect.signature(self._function.forward).parameters)
        names = names[1:] if len(names) > len(self._args) or names[:1] == ["ctx"] else names
        return names[index] if index < len(names) else f"argument {index}"


def _close(a: float, b: float, scale: float, tolerance: float = _TOLERANCE) -> bool:
    return abs(a - b) <= tolerance * max(abs(a), abs(b), scale)


def _copy(argument: Any, dtype: torch.dtype | None = None) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.detach().to(dtype if argument.is_floating_point() else None, copy=True)
