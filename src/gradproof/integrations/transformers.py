from __future__ import annotations

import sys
from typing import Any

from transformers import TrainerCallback

from gradproof.integrations.first_steps import FirstSteps
from gradproof.source.frames import variables


class TransformersCallback(FirstSteps, TrainerCallback):
    """`Trainer(..., callbacks=[TransformersCallback()])` checks the first steps of each `train`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(state.is_world_process_zero)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scalars, text = self._to_log()
        for logger in _loggers() if scalars else ():
            takes_text = text and hasattr(logger, "tb_writer")
            logs = {**scalars, "gradproof/report": text} if takes_text else scalars
            logger.on_log(args, state, control, logs=dict(logs), **kwargs)
        self._enforce()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.stop()
        self._enforce()


def _loggers() -> list[Any]:
    """A callback is given neither the trainer nor its loggers, but their handler calls it."""
    handler = variables(sys._getframe(2)).get("self")
    callbacks = getattr(handler, "callbacks", [])
    return [
        each for each in callbacks if type(each).__module__.startswith("transformers.integrations")
    ]
