"""Has each custom backward measured once, where running it again can't affect the program.

That is in a sealed fork, on the CPU. What can't run there, such as a CUDA kernel, waits with
copies of its arguments for the stop, and until then is listed as not seen.
"""

from __future__ import annotations

import inspect
import time
from collections import Counter
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, trees
from gradproof.capture.check import AppliedFunction, Check
from gradproof.capture.hooks.context import Context
from gradproof.checks.custom_backward.records import Derivative, Derivatives
from gradproof.numeric.errors import Inconclusive
from gradproof.numeric.rerun import sealed_fork
from gradproof.numeric.verification.custom_backward import FunctionCall, Measurement, measure
from gradproof.source import files
from gradproof.source.sites import Site, instructions_of
from gradproof.trace.mismatch import Mismatch

_ATTEMPTS = 3  # a later call may have other values, or find its caches filled
_CLASSES_PER_BACKWARD = 8  # some programs make a new class for every call
_SECONDS = 20.0  # for one Function
_SECONDS_IN_ALL = 60.0


@dataclass
class _Subject:
    """A custom Function, as the report names it."""

    name: str
    arguments: list[str]
    backward: CodeType
    site: Site
    attempts_left: int = _ATTEMPTS
    listed_as: str = ""

    def argument(self, place: int) -> str:
        return self.arguments[place] if place < len(self.arguments) else f"argument {place}"


class CustomBackwards(Check):
    """Fills `Derivatives`, and lists the Functions that could not be measured."""

    subject = "the backwards of custom Functions"
    rules = ("wrong-backward",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._subjects: dict[type, _Subject | None] = {}
        self._classes: Counter[CodeType] = Counter()
        self._waiting: list[tuple[_Subject, FunctionCall, list[torch.device]]] = []
        self._seconds_left = _SECONDS_IN_ALL

    def function_applied(self, call: AppliedFunction) -> None:
        function, apply, args, result, frame, _ = call
        known = self._subjects.get(function)
        if function in self._subjects and not (known and known.attempts_left):
            return
        live, outputs = _differentiated(args, result)
        if not (live and outputs):
            return
        subject = self._subjects[function] = known or self._subject(function, frame)
        if subject is None:
            return
        if obstacle := _obstacle(args, live, outputs):
            subject.attempts_left = 0
            self._list(subject, obstacle)
            return
        again = FunctionCall(apply, args, live, _autocast_on(args[live[0]].device.type))
        self._attempt(subject, again, outputs[0].grad_fn)

    def before_stop(self) -> None:
        """Measure what waits, in this process."""
        while self._waiting:
            subject, call, devices = self._waiting.pop()
            self.context.pause()
            self.context.unpatch()
            try:
                self._record(subject, measure(call.on_devices(devices), _SECONDS), None)
            except (Inconclusive, torch.OutOfMemoryError) as reason:
                self._list(subject, str(reason).partition("\n")[0])

    def _subject(self, function: Any, frame: FrameType) -> _Subject | None:
        """None for PyTorch's Functions and ours, which have tests of their own."""
        name, forward, backward = private.parts_of(function)
        code = getattr(inspect.unwrap(backward), "__code__", None)
        if code is None or _is_trusted(code.co_filename):
            return None
        self._classes[code] += 1
        if self._classes[code] > _CLASSES_PER_BACKWARD:
            return None
        return _Subject(name, forward, code, self.context.recorder.sites.deep(frame))

    def _attempt(self, subject: _Subject, call: FunctionCall, node: Any) -> None:
        subject.attempts_left -= 1
        devices = [tensor.device for tensor in trees.tensors(call.args)]
        is_on_cpu = all(device.type == "cpu" for device in devices)
        seconds, started = min(_SECONDS, self._seconds_left), time.monotonic()
        try:
            self._record(subject, _in_a_fork(call, is_on_cpu, seconds), node)
        except Inconclusive as reason:
            self._list(subject, str(reason))
            if not ((is_on_cpu and sealed_fork.IS_POSSIBLE) or call.is_too_large):
                self._waiting.append((subject, call.on_cpu(), devices))
                self._list(subject, "it can be checked only once `gradproof run` stops the script")
                subject.attempts_left = 0
        spent = time.monotonic() - started
        self._seconds_left -= spent
        if spent > 1:
            subject.attempts_left = 0

    def _record(self, subject: _Subject, found: Measurement, node: Any) -> None:
        def add(mismatch: Mismatch) -> None:
            argument, backward = subject.argument(mismatch.place), instructions_of(subject.backward)
            derivative = Derivative(subject.name, backward, subject.site, argument, mismatch)
            self.trace.run_records[Derivatives].append(derivative)

        def note_use(gradients: tuple[Tensor | None, ...]) -> None:
            for place in [place for place in ignored if gradients[place] is not None]:
                add(ignored.pop(place))

        for mismatch in found.mismatches:
            add(mismatch)
        # Kernels return statistics for their own backward. Those matter only if the loss uses them.
        if (ignored := found.ignored_outputs) and node is not None:
            node.register_prehook(note_use)
        self.trace.unobserved.pop(subject.listed_as, None)
        if found.unclear and not found.mismatches:
            names = ", ".join(map(subject.argument, found.unclear))
            self._list(subject, f"differences show no clear slope for {names}")
        else:
            subject.attempts_left = 0

    def _list(self, subject: _Subject, reason: str) -> None:
        unobserved = self.trace.unobserved
        unobserved.pop(subject.listed_as, None)
        subject.listed_as = f"the backward of {subject.name}: {reason}"
        unobserved[subject.listed_as] = None


def _in_a_fork(call: FunctionCall, is_on_cpu: bool, seconds: float) -> Measurement:
    if not sealed_fork.IS_POSSIBLE:
        raise Inconclusive("its arguments are too large to keep, and this system has no safe fork")
    if seconds < 1:
        raise Inconclusive("the time for checking custom Functions was used up")
    if not is_on_cpu:
        if call.is_too_large:
            raise Inconclusive("its arguments are too large to copy")
        call = call.on_cpu()
    return sealed_fork.call(lambda: measure(call, seconds), seconds)


def _differentiated(args: tuple[Any, ...], result: Any) -> tuple[list[int], list[Tensor]]:
    """The places of the arguments that need a gradient, and the outputs that have one."""
    if not torch.is_grad_enabled():
        return [], []
    live = [
        n for n, a in enumerate(args) if isinstance(a, Tensor) and a.requires_grad and a.numel()
    ]
    return live, [output for output in trees.tensors(result) if output.requires_grad]


def _autocast_on(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _is_trusted(filename: str) -> bool:
    return filename.startswith((files.PACKAGE, private.FOLDER))


def _obstacle(args: tuple[Any, ...], live: list[int], outputs: list[Tensor]) -> str:
    """Why copies of the arguments can't stand for this call, if they can't."""
    if any(map(_holds_code, args)):
        return "it is given functions or modules, which may use other tensors"
    tensors = [*trees.tensors(args), *outputs]
    if private.is_being_traced() or not all(map(_is_plain, tensors)):
        return "its tensors are not plain ones in memory"
    if any(tensor.is_complex() for tensor in (*(args[place] for place in live), *outputs)):
        return "it works on complex numbers"
    return "its tensors are in a capturing CUDA graph" if _is_capturing(tensors) else ""


def _holds_code(argument: object) -> bool:
    return any(map(callable, argument if isinstance(argument, list | tuple) else [argument]))


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or private.storage(tensor) is None:
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0  # Offloading frees it.


def _is_capturing(tensors: list[Tensor]) -> bool:
    return any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()


CHECKS = [CustomBackwards]
