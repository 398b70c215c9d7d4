"""Reasons to record some steps. One that keeps coming is served less and less often."""

from __future__ import annotations

from collections import Counter

_PAUSES = (0, 0, *(2**power for power in range(3, 12)))  # steps, after each answer to one kind


class RecordingRequests:
    """Each kind has its own pause, so that a restless graph does not hide a frozen layer."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[int, int]] = {}  # the onset, and the step at which it is due
        self._taken: Counter[str] = Counter()
        self._paused_until: Counter[str] = Counter()

    def add(self, kind: str, onset: int, due: int = 0) -> None:
        """Something changed in step `onset`."""
        self._open.setdefault(kind, (onset, due))

    def take(self, step: int) -> int | None:
        """If it is time to record, the step in which the latest change began."""
        due = [kind for kind, (_, at) in self._open.items() if at <= step]
        heard = [kind for kind in due if self._paused_until[kind] <= step]
        if not heard:
            return None
        onset = max(self._open[kind][0] for kind in heard)
        for kind in heard:
            self._paused_until[kind] = step + _PAUSES[min(self._taken[kind], len(_PAUSES) - 1)]
            self._taken[kind] += 1
        for kind in due:
            del self._open[kind]
        return onset
