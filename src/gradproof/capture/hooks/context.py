"""What every hook is given: the recorder, and the means to step aside or to fail safely."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from torch.overrides import TorchFunctionMode

from gradproof._torch import private
from gradproof.capture.backward.history import BackwardHistory
from gradproof.capture.check import Hook
from gradproof.capture.forward.recorder import Recorder
from gradproof.capture.state.requests import RecordingRequests
from gradproof.capture.state.steps import RunningStep
from gradproof.config import Settings
from gradproof.source.frames import frames
from gradproof.trace.records import Trace

Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    """What kind of run is watched."""

    steps: int | None = None  # to record at the start; None for all
    settings: Settings = field(default_factory=Settings)
    eager: bool = False  # turn torch.compile off
    guard: bool = False  # stay on after the first steps
    whole_script: bool = False  # under `gradproof run`, and not around a block of code
    stops_program: bool = False  # the program is stopped for good when watching ends
    terms: bool = False  # measure each term of the loss


def may_add_mode() -> bool:
    """Inside a call of another function mode, ours would end up in the wrong place."""
    return all(frame.f_code.co_name != "__torch_function__" for frame in frames(sys._getframe()))


class Context:
    """Shared by the hooks of one session, which hands it the `mode` and the `patches`."""

    def __init__(
        self,
        trace: Trace,
        options: Options,
        progressed: Callable[[], None],
        abort: Callable[[Exception], None],
    ) -> None:
        self.trace = trace
        self.options = options
        self.needs_analysis = False  # a check asks the guard to run the rules after this step
        self.recorder = Recorder(trace)
        self.checks = self.recorder.checks
        self.backwards = BackwardHistory(self.recorder)
        self.progressed = progressed  # to call when a step or a backward pass has ended
        self.abort = abort  # to call when our own code has failed
        self.active = False
        self.is_unrecorded = False  # under a guard: the hooks stay, and no operation is recorded
        self.is_listening = False  # nothing is recorded, but checks are told of operations
        self.requests = RecordingRequests()
        # Is given each step before it changes the weights, and may raise.
        self.before_update: Callable[[RunningStep], None] | None = None
        self.switched_at: deque[object] = deque(maxlen=8)  # the latest `no_grad`s that checks know
        self.threads: set[int] = set()  # those whose operations are seen
        self.mode = TorchFunctionMode()
        self.patches: list[Hook] = []

    def request_recording(self, reason: str, onset: int) -> None:
        """Ask the guard to record a few steps, for something that began in step `onset`."""
        if self.is_unrecorded:
            self.requests.add(reason, onset)

    def listen(self) -> None:
        """Between recorded steps: tell the checks of operations, until a backward or a step."""
        if self.is_unrecorded and not self.is_listening and may_add_mode():
            self.is_listening = True
            self.resume(True)

    def stop_listening(self) -> None:
        """The mode leaves at its next call."""
        self.is_listening = False

    def patch(self) -> None:
        for patch in self.patches if self.active else ():
            patch.apply()

    def unpatch(self) -> None:
        for patch in reversed(self.patches):
            patch.undo()

    def pause(self) -> bool:
        """Stop seeing this thread's operations. Pass the result to `resume`."""
        return private.remove_mode(self.mode)

    def resume(self, had_mode: bool) -> None:
        wanted = self.active and (self.is_listening or not self.is_unrecorded)
        if had_mode and wanted and not private.has_mode(self.mode):
            private.add_mode(self.mode)
            self.threads.add(threading.get_ident())

    def is_recording(self) -> bool:
        is_on = self.active and not self.is_unrecorded
        return is_on and private.has_mode(self.mode) and not private.in_transform()

    def safely(self, action: Callable[..., Result], *args: object) -> Result | None:
        """Run our own code out of every mode's sight. If it fails we stop, and training goes on."""
        if not self.active:
            return None
        try:
            with private.unwatched():
                return action(*args)
        except Exception as error:
            self.abort(error)
            return None
