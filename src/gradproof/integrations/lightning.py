from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from gradproof.integrations.first_steps import FirstSteps

# Lightning comes under two names, and a Trainer takes only callbacks of its own.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules:
    from lightning.pytorch import Callback
elif "pytorch_lightning" in sys.modules or find_spec("lightning") is None:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class LightningCallback(FirstSteps, Callback):
    """`Trainer(callbacks=[LightningCallback()])` checks the first steps of each `fit`."""

    def on_train_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._start(trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        scalars, text = self._to_log()
        for logger in trainer.loggers if scalars else ():
            logger.log_metrics(scalars, step=trainer.global_step)
            if text and hasattr(writer := getattr(logger, "experiment", None), "add_text"):
                writer.add_text("gradproof/report", text, trainer.global_step)  # type: ignore[union-attr]
        self._enforce()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.stop()
        self._enforce()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.stop(exception)
