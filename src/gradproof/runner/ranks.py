"""Several processes under torchrun: each watches itself, and one reports for all.

Reports travel through torchrun's own key-value store, not through a collective, so a rank that has
crashed or is stuck can't make the others wait for ever.
"""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace
from datetime import timedelta
from typing import Any

from gradproof.report import Finding, Report, json_file

_PATIENCE = 120.0  # seconds to wait for the other ranks' reports
_PATIENCE_AFTER_CRASH = 10.0  # they are probably waiting for us in a collective
_INSTEAD = "to watch them all: torchrun --nproc-per-node N -m gradproof run SCRIPT"
_SUBPROCESSES = [f"multiprocessing.popen_{kind}" for kind in ("spawn_posix", "spawn_win32", "fork")]


class Ranks:
    def __init__(self) -> None:
        self._environment = environment = dict(os.environ)
        self.rank = int(environment.get("RANK", "0"))
        has_store = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.size = int(environment.get("WORLD_SIZE", "1")) if has_store else 1
        self.reports = True  # is this the process that speaks?
        self._saw_others = False

    def look_around(self) -> None:
        """Notice ranks that the script has started by itself, as Lightning does."""
        distributed: Any = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self._saw_others = distributed.get_world_size() > self.size

    def merge(self, report: Report) -> Report:
        """The report for all ranks. Afterwards `reports` is true on one of them."""
        if self.size == 1:
            return replace(report, unobserved=[*report.unobserved, *self._unwatched(report)])
        store = self._store()
        store.set(str(self.rank), json_file.dumps(report, ""))
        patience = _PATIENCE_AFTER_CRASH if report.script_error else _PATIENCE
        deadline = time.monotonic() + patience
        keys = [str(rank) for rank in range(self.size)]
        while not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        arrived = {
            int(key): json_file.loads(store.get(key))[0] for key in keys if store.check([key])
        }
        # The lowest rank speaks, unless it came so late that another has already done so.
        self.reports = self.rank == min(arrived) and store.add("spoken", 1) == 1
        return merged(arrived, self.size)

    def _store(self) -> Any:
        from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

        environment = self._environment
        address, port = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
        store = TCPStore(address, port, timeout=timedelta(seconds=_PATIENCE))
        return PrefixStore(f"gradproof/{environment.get('TORCHELASTIC_RESTART_COUNT')}", store)

    def _unwatched(self, report: Report) -> list[str]:
        if self._saw_others:
            return [f"the other ranks of this job; {_INSTEAD}"]
        if not report.backward_calls and any(name in sys.modules for name in _SUBPROCESSES):
            return [f"processes that the script started, as with mp.spawn; {_INSTEAD}"]
        return []


def merged(reports: dict[int, Report], size: int) -> Report:
    """One report. A finding names its ranks if some rank does not have it."""
    found: dict[tuple[object, ...], dict[int, Finding]] = {}
    for rank, report in sorted(reports.items()):
        for finding in report.findings:
            key = (finding.rule, finding.fails, finding.location)
            found.setdefault(key, {})[rank] = finding
    findings = [
        replace(
            next(iter(by_rank.values())),
            parameters=list(dict.fromkeys(n for f in by_rank.values() for n in f.parameters)),
            ranks=list(by_rank) if len(by_rank) < size else [],
        )
        for by_rank in found.values()
    ]
    unobserved = [note for report in reports.values() for note in report.unobserved]
    if silent := [str(rank) for rank in range(size) if rank not in reports]:
        unobserved.append(f"rank {', '.join(silent)}: no report came in time")
    # The rank with the most to say also has the parameter states that go with the findings.
    fullest = max(reports.values(), key=lambda r: (sum(f.fails for f in r.findings), r.steps))
    return replace(
        fullest,
        findings=sorted(findings, key=lambda finding: not finding.fails),
        unobserved=list(dict.fromkeys(unobserved)),
        script_error=_first({rank: r.script_error for rank, r in reports.items()}),
        internal_error=_first({rank: r.internal_error for rank, r in reports.items()}),
    )


def _first(errors: dict[int, str | None]) -> str | None:
    """The first error that is not just a rank noticing that another has gone."""
    raised = [f"On rank {rank}:\n{error}" for rank, error in sorted(errors.items()) if error]
    return min(raised, key=lambda error: "Connection" in error, default=None)
