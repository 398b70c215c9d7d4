from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from gradproof.integrations.first_steps import FirstSteps


class TransformersCallback(FirstSteps, TrainerCallback):
    """`Trainer(..., callbacks=[TransformersCallback()])` checks the first steps of each `train`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(state.is_world_process_zero)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._enforce()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.stop()
        self._enforce()
