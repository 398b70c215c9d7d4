"""What all backward passes share: the shapes seen so far, and who got a gradient when."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import reduce
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from gradproof.capture.forward.cuts import carried_by
from gradproof.capture.forward.recorder import Recorder
from gradproof.capture.forward.repeats import MOST_USES
from gradproof.trace import optable
from gradproof.trace.records import Backward, Cut, CutKind, Edge, Value, merge_cuts
from gradproof.trace.training import Leaf

if TYPE_CHECKING:
    from gradproof.capture.backward.passes import BackwardPass

MOST_SHAPES = 64  # of backward passes that are kept for the rules
_UNMEANT = (CutKind.NUMPY, CutKind.CONSTRUCTOR, CutKind.MATH)
_MEMORY = 64  # backward passes; a value older than that is from an earlier step anyway
_REPEATS = (
    f"a layer's runs after its first {MOST_USES} for one loss: only its parameters were checked"
)


class BackwardHistory:
    """Keeps one pass of each shape, and tells a fresh cut from one of an earlier step."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.running: BackwardPass | None = None
        # For `check`: outputs with no history, and its chance to set gradients aside.
        self.beside_roots: list[Value] = []
        self.before_fill: Callable[[Iterable[Leaf]], None] = lambda leaves: None
        self._filled: deque[tuple[int, int]] = deque(maxlen=_MEMORY)
        self._partly_skipped = 0
        self.start_afresh()

    def start_afresh(self) -> None:
        self.has_taken = False  # some leaf's gradient was gone by the end of its pass
        # Shapes whose real graph agreed with the trace and needed no hook: no need to walk again.
        self.settled: set[object] = set()
        self.doubted: set[Edge] = set()
        self._by_shape: dict[Any, Backward] = {}

    def is_carried(self, cut: Cut) -> bool:
        """Have the leaves behind the cut had a gradient since its value was computed?"""
        if len(self._filled) == _MEMORY and cut.born < self._filled[0][0]:
            return True
        return any(serial > cut.born and leaves & cut.leaves for serial, leaves in self._filled)

    def filled(self, serial: int, leaves: int) -> None:
        self._filled.append((serial, leaves))

    def returned_constants(
        self, tensors: list[torch.Tensor], beside_live: bool, frame: FrameType
    ) -> None:
        """Take the outputs of a checked function that have no history as if they were a loss."""
        recorder, trace = self.recorder, self.recorder.trace
        site = recorder.sites.deep(frame)
        roots = [recorder.value_of(tensor, site, frame) for tensor in tensors]
        if not roots and not beside_live:  # it returned numbers, arrays or strings
            roots = [Value(trace.tick(), optable.PYTHON, site, scalar=True)]
            roots[0].cuts = reduce(merge_cuts, recorder.escapes.latest.values(), ())
        self.arrived(carried_by(roots))
        if beside_live:
            self.beside_roots = [r for r in roots if any(c.kind in _UNMEANT for c in r.cuts)]
        else:
            failed = Backward(trace.tick(), site, roots, [], True, frozenset(), trace.step)
            trace.failed_backward[:] = [failed]

    def arrived(self, cuts: tuple[Cut, ...]) -> None:
        arrivals = self.recorder.trace.cuts_reaching_loss
        for cut in cuts:
            arrivals[cut.key] = merge_cuts((arrivals.get(cut.key, cut),), (cut,))[0]

    def representative(self, backward: Backward, shape: object) -> Backward:
        trace, repeats = self.recorder.trace, self.recorder.repeats
        if repeats.is_skipping and any(value.op == optable.UNSEEN for value in backward.values):
            self._partly_skipped += 1
            if self._partly_skipped > 1:  # the first may be no more than the end of a rollout
                trace.unobserved[_REPEATS] = None
        repeats.reset()
        if shape not in self._by_shape:
            if len(self._by_shape) == MOST_SHAPES:
                note = f"graphs after {MOST_SHAPES} shapes: only their parameters were checked"
                trace.unobserved[note] = None
                return backward
            self._by_shape[shape] = backward
            trace.backwards.append(backward)
        return self._by_shape[shape]
