"""gradproof in one Python process of a run: it protects files, watches, reports, and obeys."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from gradproof._torch.patches import OnImport, Patch
from gradproof.report import Report
from gradproof.runner.exchange import VARIABLE, Exchange, Observation, Record
from gradproof.runner.files import downloads
from gradproof.runner.inside import overlay
from gradproof.runner.inside.buffers import flush_files, flush_streams
from gradproof.runner.inside.endings import Endings
from gradproof.runner.placement import Placement, is_running
from gradproof.source import files

WAKE = getattr(signal, "SIGURG", None)  # "look at your orders"; any other program ignores it
_MOST_DOWNLOADS = 10_000
_DATA_LOADER = os.path.join("torch", "utils", "data", "dataloader.py")
_EXIT = os._exit
_agent: Agent | None = None


def join_the_run() -> Agent | None:
    """Start the agent, unless the run is over or has no use for this process."""
    global _agent
    exchange = Exchange(os.environ.get(VARIABLE, ""))
    is_helper = any("resource_tracker import main" in word for word in sys.orig_argv)
    if _agent is None and not is_helper and exchange.is_open:
        _agent = Agent(exchange)
        _agent.start()
    return _agent


class Agent:
    """There is one in a process. In a fork it begins again, with a record of its own."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._plan, self._keeper, self._supervisor = exchange.instructions()
        self.endings = Endings(self._ending)
        self._begin()

    def _begin(self) -> None:
        self._record = Record(os.getpid(), os.getppid(), time.time())
        self._observer: Observation | None = None
        self._is_silent = False  # the command does not hear of this process

    def start(self) -> None:
        if self._plan.sources:
            overlay.install(self._plan.sources)
        if not self._plan.keep_going:
            downloads.count_responses(self._received)
        if self._keeper is not None:
            from gradproof.runner.files.writers import Writers

            Writers(self._keeper, str(self._exchange.folder)).install()
        self.endings.install()
        if self._plan.observer is not None:
            self._plan.observer.prepare()
        if WAKE is not None:
            _signal.signal(WAKE, self._woken)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        self._locate()
        self._publish()
        # Scripts set variables such as OMP_NUM_THREADS before they import torch, so we wait.
        OnImport("torch", self._torch_came)

    def _torch_came(self, torch: ModuleType) -> None:
        self._observe()
        if hasattr(os, "register_at_fork"):  # after the watcher's, which drops inherited hooks
            os.register_at_fork(after_in_child=self._observe)

    def _observe(self) -> None:
        if self._is_silent or self._exchange.was_given("go-on"):
            return
        try:
            from gradproof._torch import private
            from gradproof.runner.inside.observers import observe

            self._observer = observe(self._plan, self._record, self)
            if private.WORKER_LOOP:
                owner, name = private.WORKER_LOOP
                Patch(owner, name, self._unwatched).apply()
        except Exception:  # a command may start a Python with any PyTorch, and its import must work
            self._record.report = Report(internal_error=traceback.format_exc())
            self._publish()

    def _forked(self) -> None:
        gc.freeze()  # the buffers of inherited files are the parent's to flush
        self.endings.forked()
        self._begin()
        forkers = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
        self._is_silent = forkers[0].startswith(files.PACKAGE)  # a check of our own
        self._is_silent |= any(file.endswith(_DATA_LOADER) for file in forkers)
        self._locate()
        self._publish()

    def _unwatched(self, worker_loop: Callable[..., None]) -> Callable[..., None]:
        """A DataLoader's worker that was spawned, and not forked, is known only by its work."""

        @functools.wraps(worker_loop)
        def load_data(*args: Any, **kwargs: Any) -> None:
            self._is_silent = True
            if self._observer is not None:
                self._observer.finish(None, is_abrupt=True, is_alone=False)
            self._exchange.withdraw(self._record)
            worker_loop(*args, **kwargs)

        return load_data

    def progressed(self, text: str) -> None:
        self.endings.stepped(is_early=True)
        self.endings.arm()
        self._record.training_began = self._record.training_began or time.time()
        self._record.progress = text
        self._locate()
        self._publish()

    def _received(self, size: int) -> None:
        if len(self._record.downloads) < _MOST_DOWNLOADS:
            self._record.downloads.append(size)

    def went_on(self) -> None:
        self.endings.stepped(is_early=False)

    def has_news(self) -> None:
        flush_streams()  # what the script has printed comes before the report
        self._record.training_began = self._record.training_began or time.time()
        self._locate()
        self._publish()

    def has_seen_enough(self) -> None:
        """Hold the training here while the other processes catch up."""
        self._record.has_seen_enough = True
        self._record.report = self._record.report or Report()  # an `Observer` need make none
        self.has_news()
        while not (self._plan.keep_going or self._exchange.was_given("go-on")):
            if self._exchange.was_given("stop") or not is_running(self._supervisor):
                self._park()
            time.sleep(0.005)

    def _woken(self, *signalled: object) -> None:
        if self._exchange.was_given("stop") and not self._record.is_parked:
            self._report(is_abrupt=True)
            self._park()

    def _ending(self) -> None:
        self._woken()
        record, endings = self._record, self.endings
        is_ours = record.has_failed_fast and type(endings.error).__module__.startswith("gradproof.")
        record.error = None if is_ours else endings.failure
        if not record.has_seen_enough:
            record.broken_off, record.was_cut_off = endings.broken_off, endings.was_cut_off
        self._report(is_abrupt=bool(endings.failure or endings.broken_off))

    def _report(self, is_abrupt: bool) -> None:
        record = self._record
        if not record.has_reported and self._observer is not None:
            with suppress(FileNotFoundError):  # the run is over
                others = [each for each in self._exchange.records() if each.pid != record.pid]
                is_alone = not any(each.trains and each.rank == record.rank for each in others)
                self._observer.finish(self.endings.error, is_abrupt, is_alone)
                record.report = record.report or Report()
        self._publish()

    def _locate(self) -> None:
        placement = Placement.of_this_process()
        record = self._record
        record.rank, record.world = placement.rank, placement.world or 1
        record.attempt = placement.attempt

    def _publish(self) -> None:
        with suppress(OSError):  # the run is over, or its disk is full; the script must not notice
            if not self._is_silent:
                self._exchange.write(self._record)

    def _park(self) -> NoReturn:
        """Stand still until the kill. An exception or an exit would run the script's last lines."""
        try:
            flush_files()
            self._record.is_parked = True
            self._publish()
        finally:
            while True:
                with suppress(BaseException):  # a signal handler of the script's has raised
                    time.sleep(0.1)
                    if not (is_running(self._supervisor) and self._exchange.is_open):
                        _EXIT(1)
