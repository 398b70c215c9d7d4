"""One start of the user's program, seen from outside: wait for it, stop it, settle its files."""

from __future__ import annotations

import math
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Self

import psutil

from gradproof.runner.exchange import Exchange, Order, Plan, Record
from gradproof.runner.files import originals, undo
from gradproof.runner.files.store import Store
from gradproof.runner.inside.agent import WAKE
from gradproof.runner.inside.stopping import GRACE
from gradproof.runner.processes import Processes, process_of, send
from gradproof.runner.script import Command, Script

# Once one process has seen enough, how many seconds the others are waited for.
_FOR_RANKS = 120.0  # since the last news from any process
_FOR_BUSY = 30.0  # the same, for a process that uses the CPU
_FOR_IDLE = 3.0  # since it last did
_LONGEST_HOLD = 10.0  # then the first goes on: the others may be waiting for it in a collective
_AFTER_CRASH = 10.0  # for the threads and exit handlers of a script that has failed


class Job:
    """Runs from its creation. Leaving its `with` block never leaves it running or half undone."""

    def __init__(self, target: Script | Command, plan: Plan) -> None:
        self._plan, self._is_script = plan, isinstance(target, Script)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self._store = Store(os.path.realpath(os.getcwd()), name)
        self._exchange = Exchange(os.path.realpath(tempfile.mkdtemp(prefix="gradproof-")))
        self._exchange.prepare(plan, self._store)
        try:
            self._processes = Processes(target, self._exchange, is_trial=plan.is_trial)
        except BaseException:
            shutil.rmtree(self._exchange.folder)
            raise
        self.pid = self._processes.pid
        self.records: list[Record] = []
        self.exit_code: int | None = None  # of the first process, if it ended by itself
        self.was_stopped = False
        self._is_settled = False
        self.last_news = self._last_busy = time.monotonic()
        self._cpu: dict[int, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_settled:  # we have failed
            if self._plan.keep_going:
                while self._processes.exit_code is None:  # it would die with us
                    time.sleep(0.1)
            else:
                if not self.was_stopped:
                    self._processes.kill([])
                self.undo_files()
        self._processes.close()
        shutil.rmtree(self._exchange.folder, ignore_errors=True)

    def wait(self, until: Callable[[], object], seconds: float = math.inf) -> bool:
        """Returns whether `until` came true in time."""
        deadline = time.monotonic() + seconds
        self._look()
        while not until():
            if time.monotonic() > deadline:
                return False
            quiet = time.monotonic() - self.last_news
            time.sleep(min(0.005 + quiet / 20, 0.1))
            self._look()
        return True

    def _look(self) -> None:
        if not self.was_stopped:  # before the records, which are then final
            self.exit_code = self._processes.exit_code
        records = self._exchange.records()
        if list(map(id, records)) != list(map(id, self.records)):
            self.records, self.last_news = records, time.monotonic()

    @property
    def progress(self) -> str:
        return next((r.progress for r in self.records if r.progress and r.report is None), "")

    def is_ready(self) -> bool:
        return self.has_ended() or self._has_seen_enough()

    def has_ended(self) -> bool:
        """By itself. What a shell script has put in the background still belongs to it."""
        if self.exit_code is None:
            return False
        if self._is_script or self.exit_code:
            return not self._alive(record for record in self.records if record.trains)
        left = [p for p in self._processes.descendants() if _is_alive(p)]
        return not left or self._are_idle(left)

    def _has_seen_enough(self) -> bool:
        """One process has, and the others have too, or are not worth waiting for."""
        done = [record for record in self.records if record.has_seen_enough]
        quiet = time.monotonic() - self.last_news
        if not done:
            crashed = any(r.error and r.pid == self.pid for r in self.records)
            return crashed and self._is_script and quiet > _AFTER_CRASH
        ranks, others = self._awaited(done)
        if quiet > _LONGEST_HOLD and self._alive(r for r in ranks + others if r.trains):
            self.release()
        if self._alive(ranks):
            return quiet > _FOR_RANKS
        return quiet > _FOR_BUSY or self._are_idle(self._alive(others))

    def _awaited(self, done: list[Record]) -> tuple[list[Record], list[Record]]:
        """Of those yet to report: the other ranks, and whatever trains or was started alongside."""
        parents = {record.parent for record in done}
        unreported = [record for record in self.records if record.report is None]
        ranks = [r for r in unreported if r.rank not in (None, *(each.rank for each in done))]
        others = [r for r in unreported if r.trains or r.parent in parents]
        return ranks, others

    def _alive(self, records: Iterable[Record]) -> list[psutil.Process]:
        return [process for record in records if (process := process_of(record))]

    def _are_idle(self, processes: list[psutil.Process]) -> bool:
        now = time.monotonic()
        for process in processes:
            with suppress(psutil.Error):
                used = sum(process.cpu_times()[:2])
                if used > self._cpu.get(process.pid, -1.0) + 0.1:
                    self._cpu[process.pid], self._last_busy = used, now
        return not processes or now - max(self._last_busy, self.last_news) > _FOR_IDLE

    def release(self) -> None:
        """Let processes that have seen enough run on, and watch no new ones."""
        self._exchange.give("go-on")

    def forward(self, number: signal.Signals) -> None:
        with suppress(psutil.Error):
            send(psutil.Process(self.pid), number)

    def stop(self) -> None:
        """Those that train unwind first, while their data loaders and launchers still answer."""
        self.was_stopped = True
        self._order("stop", lambda record: record.trains, GRACE + 1)
        self._order("end", lambda record: True, 1)
        self._processes.kill(self.records)
        self._look()

    def _order(self, order: Order, to: Callable[[Record], bool], seconds: float) -> None:
        def pending() -> list[psutil.Process]:
            return self._alive(r for r in self.records if to(r) and not r.is_parked)

        self._exchange.give(order)
        for process in pending():
            send(process, WAKE)
        self.wait(lambda: not pending(), seconds)

    def originals(self) -> dict[str, originals.Original]:
        return originals.read(self._exchange.journal)

    def keep_files(self) -> None:
        self._is_settled = True
        found = self.originals()
        self._exchange.journal.unlink()  # processes that live on protect nothing more
        undo.keep(found.values(), self._store)

    def undo_files(self, others: Iterable[str] = ()) -> undo.Undo:
        """`others` are paths that another rank touched first, and so has the original of."""
        self._is_settled = True
        found = self.originals()
        undo.keep([replace(found.pop(path), emptied=False) for path in others], self._store)
        began = min((r.training_began or math.inf for r in self.records), default=math.inf)
        undoing = undo.Undo(found, self._store, is_trial=self._plan.is_trial)
        undoing.run(began)
        return undoing


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
