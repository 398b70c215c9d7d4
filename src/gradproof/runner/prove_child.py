"""One re-run for `--prove`, in a process of its own: log losses and gradients, and nudge one cut.

Run as `python -m gradproof.runner.prove_child PLAN`, where PLAN is a JSON file that `prove` wrote.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradproof._torch.patches import OnImport
from gradproof.runner.script import Script


def main(plan_file: str) -> None:
    plan = json.loads(Path(plan_file).read_text())
    script = Script(plan["target"], tuple(plan["args"]), plan["module"])
    script.prepare()
    log: list[dict[str, Any]] = []

    def finish() -> None:
        Path(plan["log"]).write_text(json.dumps(log))
        os._exit(0)

    def record(entry: dict[str, Any]) -> None:
        log.append(entry)
        if len(log) >= plan["backwards"]:
            finish()

    OnImport("torch", lambda _: _instrument(plan["place"], record))
    try:
        script.run()
    finally:
        finish()


def _instrument(place: list[Any] | None, record: Callable[[dict[str, Any]], None]) -> None:
    from gradproof.runner.perturb import Perturbation

    Perturbation(place, record).install()


if __name__ == "__main__":
    main(sys.argv[1])
