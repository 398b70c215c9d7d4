"""Reasons to wake the recorder. One that keeps coming is answered less and less often."""

from __future__ import annotations

from collections import Counter

_PAUSES = (0, 0, *(2**power for power in range(3, 12)))  # steps, after each answer to one kind


class Alarms:
    """Each kind has its own pause, so that a restless graph does not hide a frozen layer."""

    def __init__(self) -> None:
        self._ringing: dict[str, tuple[int, int]] = {}  # the onset, and the step at which it is due
        self._answers: Counter[str] = Counter()
        self._paused_until: Counter[str] = Counter()

    def ring(self, kind: str, onset: int, due: int = 0) -> None:
        """Something changed in step `onset`."""
        self._ringing.setdefault(kind, (onset, due))

    def answer(self, step: int) -> int | None:
        """If it is time to wake, the step in which the latest change began."""
        due = [kind for kind, (_, at) in self._ringing.items() if at <= step]
        heard = [kind for kind in due if self._paused_until[kind] <= step]
        if not heard:
            return None
        onset = max(self._ringing[kind][0] for kind in heard)
        for kind in heard:
            self._paused_until[kind] = step + _PAUSES[min(self._answers[kind], len(_PAUSES) - 1)]
            self._answers[kind] += 1
        for kind in due:
            del self._ringing[kind]
        return onset
