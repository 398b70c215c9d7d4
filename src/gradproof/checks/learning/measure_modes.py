"""Notices training in eval mode, and measuring in training mode."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from gradproof._torch import private
from gradproof._torch.operations import tensors_in
from gradproof.capture.check import EVERY_OPERATION, BackwardCall, Check, Hook, Operation
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.stand_ins import noting
from gradproof.capture.state.steps import RunningStep, parameters_of
from gradproof.checks.learning.records import EvalMode, EvalModes, Noise, Noises
from gradproof.checks.learning.tensors import module_calls
from gradproof.source.frames import frames
from gradproof.source.sites import Site
from gradproof.trace import optable

_TRAIN, _EVAL = nn.Module.train.__code__, nn.Module.eval.__code__
_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"})
_NOISY = _DROPOUTS | {"batch_norm"}
_MOST_OPERATIONS = 3000  # that are followed between two backward passes


@dataclass
class _Switch:
    """A module's `eval()`, which no `train()` has followed yet."""

    found: EvalMode
    caller: object  # the code that called it
    at_backward: int = 0  # how many backward passes have found it so
    steps: int = 0


class TrainingInEvalMode(Check):
    """Costs nothing in a step unless some module has been left in eval mode."""

    subject = "whether the model trains in eval mode"
    rules = ("wrong-mode",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._switches: WeakKeyDictionary[nn.Module, _Switch] = WeakKeyDictionary()

    def patches(self) -> Iterable[Hook]:
        yield noting(self, nn.Module, "train", TrainingInEvalMode._switched)

    def _switched(self, frame: FrameType, _: Any, module: nn.Module, mode: bool = True) -> None:
        if type(module).__hash__ is None:
            return
        if mode:
            self._switches.pop(module, None)
        elif module not in self._switches and not _is_within_train(frame):
            frame = frame.f_back if frame.f_code is _EVAL and frame.f_back else frame
            site = self.context.recorder.sites.deep(frame)
            found = EvalMode(site, frame.f_code.co_name == "from_pretrained")
            found.was_measured = not torch.is_grad_enabled()
            self._switches[module] = _Switch(found, frame.f_code)

    def grad_switched(self, is_on: bool, frame: FrameType) -> None:
        for switch in self._switches.values() if self._switches and not is_on else ():
            switch.found.was_measured |= not switch.at_backward

    def before_backward(self, call: BackwardCall) -> None:
        for switch in self._switches.values() if self._switches and call.accumulates else ():
            if not switch.at_backward:
                stack = [frame.f_code for frame in frames(sys._getframe())]
                switch.found.has_returned = switch.caller not in stack
            switch.at_backward += 1

    def before_step(self, step: RunningStep) -> None:
        for module, switch in list(self._switches.items()) if self._switches else ():
            if switch.at_backward and switch.steps < 8:
                switch.steps += 1
                if switch.steps > 1 and self._is_trained(module, switch.found, step):
                    del self._switches[module]

    def _is_trained(self, module: nn.Module, found: EvalMode, step: RunningStep) -> bool:
        """A part that is in eval mode while others train, as a frozen backbone is, is meant."""
        trained = {id(each) for each in parameters_of(step.optimizer) if each.grad is not None}
        if module.training or not trained or not trained <= set(map(id, module.parameters())):
            return False
        layers = [layer for layer in module.modules() if not layer.training]
        norms = [layer for layer in layers if getattr(layer, "running_mean", None) is not None]
        if not norms and not any(map(_has_dropout, layers)):
            return True
        first = step.step.number - 1
        found.step, found.had_trained = first, step.record.calls + step.record.earlier_calls > 1
        found.leaves = step.record.leaves
        found.layers = "BatchNorm" if norms else "dropout"
        counts = [
            n for layer in norms if (n := getattr(layer, "num_batches_tracked", None)) is not None
        ]
        self.later(lambda tracked: self._note(found, tracked), counts[:1])
        self.context.needs_analysis = True
        return True

    def _note(self, found: EvalMode, batches_tracked: list[int]) -> None:
        found.has_no_statistics = batches_tracked == [0]
        self.trace.run_records[EvalModes].setdefault(found.site, found)


def _is_within_train(frame: FrameType) -> bool:
    """A module's `train` calls its children's, and an override may switch some of them back."""
    outer = frame.f_back if frame.f_code is _EVAL else frame
    return (
        outer is not None
        and outer.f_code.co_name == "train"
        and "self" in outer.f_code.co_varnames[:1]
        and "mode" in outer.f_code.co_varnames[:2]
    )


def _has_dropout(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    return isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and layer.dropout > 0


class _Taint(NamedTuple):
    """What is known of a value that was computed with dropout on, or with batch statistics."""

    noise: Noise
    stage: str = "output"  # then "error" once a target is subtracted, then "size"


class NoisyMeasurements(Check):
    """Follows what is computed without gradients, until the next backward pass.

    Between a guard's recorded steps it listens at the 1st, 2nd, 4th... `no_grad` of each line.
    """

    subject = "whether the model is measured in training mode"
    rules = ("wrong-mode",)
    operations = _NOISY

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._entries: Counter[tuple[object, int]] = Counter()
        self._tainted: dict[object, _Taint] = {}  # by memory
        self._measured: list[Noise] = []
        self._budget = _MOST_OPERATIONS
        self._switched_on: Site | None = None  # a `train()` while gradients are off

    def patches(self) -> Iterable[Hook]:
        yield noting(self, nn.Module, "train", NoisyMeasurements._switched)

    def _switched(self, frame: FrameType, _: Any, module: nn.Module, mode: bool = True) -> None:
        if frame.f_code is not _TRAIN:
            is_odd = mode and not torch.is_grad_enabled()
            self._switched_on = self.context.recorder.sites.deep(frame) if is_odd else None

    def grad_switched(self, is_on: bool, frame: FrameType) -> None:
        if is_on:
            if not self.context.checks.by_operation[""]:  # no check is following every operation
                self.context.stop_listening()
        elif self.context.is_unrecorded:
            self._entries[key := (id(frame.f_code), frame.f_lasti)] += 1
            if self._entries[key].bit_count() == 1 and not private.in_backward():
                self.context.listen()

    def operation(self, call: Operation) -> None:
        inputs = tensors_in([*call.args, *call.kwargs.values()])
        taints = (
            [self._tainted.get(private.storage(each)) for each in inputs] if self._tainted else []
        )
        known = [taint for taint in taints if taint]
        if known and torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
            self._forget(*(taint.noise for taint in known))  # it is trained on, as a teacher's is
        elif known:
            self._follow(call, inputs, taints, known)
        elif (
            call.op.name in _NOISY and not torch.is_grad_enabled() and (noise := self._noise(call))
        ):
            self._taint(call.result, _Taint(noise))
            self.listen_to(EVERY_OPERATION)
        self._budget -= bool(self._tainted)
        if self._budget <= 0:
            self.listen_to(())
            self.context.stop_listening()

    def _noise(self, call: Operation) -> Noise | None:
        is_dropout = call.op.name in _DROPOUTS
        has_effect = call.kwargs.get("p") if is_dropout else call.args[1:2] != (None,)
        calls = module_calls(call.frame) if has_effect and call.kwargs.get("training") else []
        if not calls:
            return None
        sites, (model, caller) = self.context.recorder.sites, calls[-1]
        layers = "dropout" if is_dropout else "BatchNorm"
        if model.training:
            return Noise(sites.deep(caller), layers, self.trace.step, self._switched_on)
        site = sites.deep(call.frame)  # a layer that is switched on by itself is meant
        is_function = is_dropout and not site.library
        return Noise(site, layers, self.trace.step, ignores_mode=True) if is_function else None

    def _follow(
        self, call: Operation, inputs: list[Any], taints: list[_Taint | None], known: list[_Taint]
    ) -> None:
        name, taint = call.op.name, known[0]
        if name in ("stack", "add") and len({id(each.noise) for each in known}) > 1:
            return  # several passes are averaged: Monte Carlo dropout
        data = [each for each, t in zip(inputs, taints, strict=True) if not t and each.numel() > 1]
        has_target = any(not isinstance(each, nn.Parameter) for each in data)
        is_score = has_target and (name == "eq" or name in optable.LOSSES)
        if is_score or (taint.stage == "size" and name in optable.REDUCTIONS):
            self._measured.append(
                replace(taint.noise, scored=self.context.recorder.sites.at(call.frame))
            )
        elif name == "sub" and has_target and inputs[0].shape == inputs[1].shape:
            taint = taint._replace(stage="error")
        elif taint.stage == "error" and name in optable.MAGNITUDES:
            taint = taint._replace(stage="size")
        elif name in optable.LAYERS:
            taint = taint._replace(stage="output")
        self._taint(call.result, taint)

    def _taint(self, result: Any, taint: _Taint) -> None:
        for tensor in tensors_in([result]):
            if (memory := private.storage(tensor)) is not None:
                self._tainted[memory] = taint

    def _forget(self, *noises: Noise) -> None:
        sites = {noise.site for noise in noises}
        self._tainted = {k: v for k, v in self._tainted.items() if v.noise.site not in sites}
        self._measured = [noise for noise in self._measured if noise.site not in sites]

    def before_backward(self, call: BackwardCall) -> None:
        if self.operations is not _NOISY:
            taints = (self._tainted.get(private.storage(each)) for each in call.outputs)
            self._forget(*(taint.noise for taint in taints if taint))
            self.finish()
            self._tainted, self._measured, self._budget = {}, [], _MOST_OPERATIONS
            self.listen_to(_NOISY)
        self._switched_on = None

    def before_step(self, step: RunningStep) -> None:
        if not torch.is_grad_enabled():  # this is training with gradients off, and no measuring
            self._measured = []

    def finish(self) -> None:
        for noise in self._measured:
            self.context.needs_analysis |= noise.site not in self.trace.run_records[Noises]
            self.trace.run_records[Noises].setdefault(noise.site, noise)
