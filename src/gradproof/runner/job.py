"""One start of the user's program, seen from outside: wait for it, stop it, settle its files."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

import psutil

from gradproof.runner.exchange import Exchange, Plan, Record
from gradproof.runner.files.protection import Protection
from gradproof.runner.files.undo import Settled
from gradproof.runner.inside.agent import WAKE
from gradproof.runner.processes import Processes, process_of, send
from gradproof.runner.script import Command, Script

# Once one process has seen enough, how many seconds the others are waited for.
_FOR_RANKS = 120.0  # since the last news from any process
_FOR_BUSY = 30.0  # the same, for a process that uses the CPU
_FOR_IDLE = 3.0  # since it last did
_LONGEST_HOLD = 10.0  # then the first goes on: the others may be waiting for it in a collective
_TO_REPORT, _TO_FLUSH = 3.0, 1.0  # after the stop, for a process that trains, and for any other
_TO_DRAIN = 0.1  # for programs such as `tee` to pass on what was printed
_AFTER_CRASH = 10.0  # for the threads and exit handlers of a script that has failed


class Job:
    """Runs from its creation. Leaving its `with` block never leaves it running or half undone."""

    def __init__(self, target: Script | Command, plan: Plan, say: Callable[[str], None]) -> None:
        self._plan, self._is_script = plan, isinstance(target, Script)
        self._exchange = Exchange(os.path.realpath(tempfile.mkdtemp(prefix="gradproof-")))
        self._processes = Processes()
        self._files: Protection | None = None  # until the files are kept or put back
        if not plan.keep_going:
            words = target.words if isinstance(target, Command) else []
            own = [
                str(self._exchange.folder),
                os.path.realpath(plan.scratch or self._exchange.folder),
            ]
            self._files = Protection(words, own, self._processes.descendants, say)
        try:
            self._exchange.prepare(plan, self._files.address if self._files else None)
            prepare = self._files.enter if self._files else lambda: None
            self._processes.start(target, self._exchange, prepare, plan)
        except BaseException:
            self.keep_files()
            shutil.rmtree(self._exchange.folder)
            raise
        if self._files:
            self._files.start()
        self.pid = self._processes.pid
        self.records: list[Record] = []
        self.exit_code: int | None = None  # of the first process, if it ended by itself
        self.was_stopped = False
        self.last_news = self._last_busy = time.monotonic()
        self._cpu: dict[int, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._files:  # we have failed
            self._processes.kill([])
            self.undo_files()
        while self._plan.keep_going and self._processes.exit_code is None:  # it would die with us
            time.sleep(0.1)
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

    def forward(self, number: int) -> None:
        with suppress(psutil.Error):
            send(psutil.Process(self.pid), number)

    def has_succeeded(self) -> bool:
        """Has the program reached its own end, with no failure? A shell script may hide one."""
        own = [record for record in self.records if record.trains or record.pid == self.pid]
        is_whole = all(record.has_reported or not record.trains for record in own)
        has_failed = any(record.error or record.was_cut_off for record in own)
        return self.exit_code == 0 and is_whole and not has_failed

    def stop(self) -> None:
        """Every Python process flushes and stands still, and then all are killed together."""

        def running(only_training: bool = False) -> list[psutil.Process]:
            awake = (record for record in self.records if not record.is_parked)
            return self._alive(record for record in awake if record.trains or not only_training)

        self.was_stopped = True
        self._exchange.give("stop")
        for process in running():
            send(process, WAKE)
        self.wait(lambda: not running(only_training=True), _TO_REPORT)
        self.wait(lambda: not running(), _TO_FLUSH)
        if not self._is_script:
            time.sleep(_TO_DRAIN)
        if self._files:
            self._files.stop_following()
        self._processes.kill(self.records)
        self._look()

    def keep_files(self) -> Settled:
        files, self._files = self._files, None
        return files.keep() if files else Settled()

    def undo_files(self) -> Settled:
        files, self._files = self._files, None
        began = min((r.training_began or math.inf for r in self.records), default=math.inf)
        downloads = {size for record in self.records for size in record.downloads}
        return files.undo(downloads, began) if files else Settled()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
