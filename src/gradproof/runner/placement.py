"""Where a process stands in a distributed job, as its launcher tells it."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

# The variables for the rank and for the number of ranks: torchrun, Open MPI, MPICH.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Placement:
    """A rank, the number of ranks, and the restarts so far. None: not known."""

    rank: int | None = None
    world: int | None = None
    attempt: int = 0

    @classmethod
    def of_environment(cls) -> Placement:
        # Slurm also gives a rank to a batch script, which is in no step, and to a `--pty` shell.
        is_task = "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ
        ranks, worlds = zip(*_LAUNCHERS, *([_SLURM] if is_task else []), strict=True)
        return cls(number(*ranks), number(*worlds), number("TORCHELASTIC_RESTART_COUNT") or 0)

    @classmethod
    def of_this_process(cls) -> Placement:
        """The process group knows best: `mp.spawn` and Lightning set no RANK."""
        told = cls.of_environment()
        distributed: Any = sys.modules.get("torch.distributed")
        if hasattr(distributed, "is_initialized") and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), told.attempt)
        return told


def number(*names: str) -> int | None:
    """The first of these variables that holds a whole number."""
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def is_running(pid: int) -> bool:
    """Without psutil, which the script's environment may lack. On Windows the answer is yes."""
    try:
        if sys.platform != "win32":
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
