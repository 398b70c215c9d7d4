"""Makes numbers arrive late on a CPU, as they do from a GPU that Python has run ahead of."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from gradproof._torch import readings


@contextmanager
def lagging(by=9):
    """Each transfer arrives when `by` more have begun. `.waits` counts the reads before that."""
    device = SimpleNamespace(begun=0, done=0, waits=0)

    class Transfer(readings._Transfer):
        def __init__(self, numbers):
            super().__init__(numbers)
            device.begun += 1
            self.number = device.begun

        def has_arrived(self):
            return self.number <= max(device.done, device.begun - by)

        def read(self):
            if not self.has_arrived():
                device.waits, device.done = device.waits + 1, self.number
            return super().read()

    with (
        mock.patch.object(readings, "_Transfer", Transfer),
        mock.patch.object(readings, "is_prompt", lambda tensor: False),
    ):
        yield device
