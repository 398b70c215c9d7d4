"""Tapes the forward pass of an early step, and probes it once the program is stopped."""

from __future__ import annotations

import psutil
import torch

from gradproof._torch import private
from gradproof.capture.check import EVERY_OPERATION, BackwardCall, Check, Operation
from gradproof.capture.hooks.context import Context
from gradproof.checks.leaks.probes import Prober
from gradproof.checks.leaks.records import Place, Probes
from gradproof.checks.leaks.tape import Node, Tape, Untapeable
from gradproof.source.sites import Site

_TAPED_STEPS = 2  # the last of them is probed; the first alone would include the program's set-up
_LIVE_RESULTS = 8  # that a probe holds at a time, in units of the largest


class Leaks(Check):
    """The replay uses the latest weights, so a layer that starts at zero hides nothing."""

    subject = "leaks between samples, from the future, or from padding"
    rules = ("sample-leak", "future-leak", "padding-leak", "ignored-input")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tape: Tape | None = None
        self._taped: tuple[Tape, int] | None = None
        self._made: dict[object, Site | None] = {}  # of the weights, by memory
        self._passes = 0
        self._obstacle = ""
        if context.options.stops_program:
            self._begin()
        elif context.options.whole_script:
            self._skip("run once without --guard or --keep-going")

    def _begin(self) -> None:
        self._tape = Tape()
        self.listen_to(EVERY_OPERATION)

    def _end(self) -> None:
        self._tape = None
        self.listen_to(())

    def _skip(self, reason: str) -> None:
        self.trace.unobserved[f"{self.subject}: {reason}"] = None

    def operation(self, call: Operation) -> None:
        if self._tape is None or private.in_backward():
            return
        sites = self.context.recorder.sites
        try:
            is_layer = call.op.is_layer or call.op.name == "stack"
            self._tape.add(call, sites.deep(call.frame) if is_layer else sites.at(call.frame))
        except Untapeable as reason:
            self._obstacle = str(reason)
            self._end()
            return
        for weight in call.args[1:3] if call.op.is_layer and self._passes < _TAPED_STEPS else ():
            self._note_maker(weight)
        if call.op.name == "multi_head_attention_forward":
            self._note_maker(call.args[5])

    def _note_maker(self, weight: object) -> None:
        first = weight[0] if isinstance(weight, list | tuple) and weight else weight
        if isinstance(first, torch.nn.Parameter):
            leaf = self.context.recorder.registry.known_leaf(first)
            self._made[private.storage(first)] = leaf.made if leaf else None

    def before_backward(self, call: BackwardCall) -> None:
        if self._tape is not None and call.accumulates:
            self._tape.close(call.outputs)
            self._taped, self._obstacle = (self._tape, call.step), ""
            self._end()

    def after_backward(self, call: BackwardCall) -> None:
        self._passes += call.accumulates
        if self.context.options.stops_program and call.accumulates and self._passes < _TAPED_STEPS:
            self._begin()

    def before_stop(self) -> None:
        self._end()
        is_abrupt = self.trace.cut_short and self.trace.steps < (self.context.options.steps or 0)
        if self._taped is None or is_abrupt:
            if self._obstacle and self._passes:
                self._skip(self._obstacle)
            return None
        (tape, step), self._taped = self._taped, None
        if _LIVE_RESULTS * tape.largest > psutil.virtual_memory().available:
            return self._skip("there is too little memory to probe them")
        found = Probes(step)
        try:
            with private.unobserved(), torch.random.fork_rng(_devices()):
                Prober(tape, found, self._place).ask()
        except Untapeable as reason:
            self._skip(str(reason))
        except (MemoryError, torch.OutOfMemoryError):
            self._skip("there is too little memory to probe them")
        vars(self.trace.run_records[Probes]).update(vars(found))
        return None

    def _place(self, node: Node) -> Place:
        shapes = tuple(node.inputs[0].shape if node.inputs else ()), tuple(node.outputs[0].shape)
        made = (self._made.get(slot.memory) for slot in node.inputs if slot.is_weight)
        return Place(node.name, node.site, shapes, next(filter(None, made), None))


def _devices() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


CHECKS = [Leaks]
