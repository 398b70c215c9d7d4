"""Changes one thing in a program from outside, for a run of `--trials`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from gradproof._torch import private
from gradproof._torch.operations import describe, tensors_in
from gradproof._torch.patches import Patch
from gradproof.checks.learning.evidence import REGRESSION
from gradproof.checks.learning.measure_layers import CONVOLUTIONS, WEIGHTED


def apply(kind: str, factor: float) -> None:
    """It lasts as long as the process."""
    if kind in ("rate", "schedule"):
        _change_rate(factor, is_held=kind == "schedule")
    elif kind == "data":
        private.add_mode(_Standardised())
    elif kind == "weights":
        _reset_at_first_use()
    elif kind == "clip":
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            Patch(nn.utils, name, _without_limit).apply()


def _change_rate(factor: float, is_held: bool) -> None:
    """Only while a step runs, so that a schedule goes on from its own numbers."""
    own: dict[int, Any] = {}
    peaks: dict[int, float] = {}

    def before(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if "lr" in group and id(group) not in own:
                own[id(group)] = rate = group["lr"]
                peaks[id(group)] = max(peaks.get(id(group), 0.0), float(rate))
                group["lr"] = peaks[id(group)] if is_held else rate * factor

    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if id(group) in own:
                group["lr"] = own.pop(id(group))

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


class _Standardised(TorchFunctionMode):
    """The data that enters a layer, and a regression's targets, by their first batch's moments."""

    def __init__(self) -> None:
        self._moments: dict[object, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = "" if torch.compiler.is_compiling() else _name(func)
        if name in REGRESSION and len(args) > 1:
            target = self._scaled(args[1], -1 if args[1].dim() > 1 else None, name)
            args = (args[0], target, *args[2:])
        elif name in WEIGHTED and (weights := tensors_in(args[1:])):
            key = id(next((each for each in weights if isinstance(each, nn.Parameter)), None))
            if key in self._moments or (torch.is_grad_enabled() and weights[-1].requires_grad):
                args = (self._scaled(args[0], 1 if name in CONVOLUTIONS else -1, key), *args[1:])
        return func(*args, **kwargs or {})

    def _scaled(self, data: Tensor, axis: int | None, key: object) -> Tensor:
        if data.requires_grad or not data.is_floating_point():
            return data
        if key not in self._moments:
            others = [n for n in range(data.dim()) if axis is None or n != axis % data.dim()]
            is_few = math.prod(data.shape[n] for n in others) < 8
            spread, mean = torch.std_mean(data, None if is_few else others, keepdim=not is_few)
            self._moments[key] = mean, torch.where(spread > 0, spread, 1)
        mean, spread = self._moments[key]
        return (data - mean) / spread


@functools.lru_cache(maxsize=4096)
def _name(function: Any) -> str:
    return describe(function).name


def _reset_at_first_use() -> None:
    seen: WeakSet[nn.Module] = WeakSet()

    def reset(module: nn.Module, _: Any) -> None:
        if module not in seen:
            seen.add(module)
            own = list(module.parameters(recurse=False))
            if own and all(each.requires_grad for each in own):
                getattr(module, "reset_parameters", lambda: None)()

    nn.modules.module.register_module_forward_pre_hook(reset)


def _without_limit(clip: Callable[..., Any]) -> Callable[..., Any]:
    return lambda parameters, *_, **__: clip(parameters, 1e30)
