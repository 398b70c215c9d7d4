"""Starts a script or a command, and keeps track of every process under it."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from gradproof.runner import signals
from gradproof.runner.errors import UsageError
from gradproof.runner.exchange import VARIABLE, Exchange, Plan, Record
from gradproof.runner.script import Command, Script

_STARTUP = str(Path(__file__).with_name("startup"))
_DIE_WITH_PARENT, _ADOPT_ORPHANS = 1, 36  # PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER


class Processes:
    """The tree of one run. `pid` is its first process."""

    def __init__(self) -> None:
        self._older = set(psutil.Process().children(recursive=True))
        self._code: int | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        self.pid = 0

    def start(
        self,
        target: Script | Command,
        exchange: Exchange,
        prepare: Callable[[], None],
        plan: Plan,
    ) -> None:
        """On Linux, the new process calls `prepare` before it runs anything of the user's."""

        def enter() -> None:
            _control(_DIE_WITH_PARENT, signal.SIGKILL)
            prepare()

        search_path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
        variables = {VARIABLE: str(exchange.folder), "PYTHONPATH": search_path}
        _control(_ADOPT_ORPHANS, 1)
        # Whoever calls us with torch loaded has paid for that once, and a fork shares it.
        can_fork = "torch" in sys.modules and sys.platform == "linux"
        if isinstance(target, Script) and can_fork:
            self.pid = _fork(target, variables, enter, plan)
        else:
            self._popen = _start(_words(target), variables, enter, plan)
            self.pid = self._popen.pid

    @property
    def exit_code(self) -> int | None:
        """Of the first process: None while it runs, and negative if a signal killed it."""
        if self._popen is not None:
            return self._popen.poll()
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def descendants(self) -> list[psutil.Process]:
        return [p for p in psutil.Process().children(recursive=True) if p not in self._older]

    def kill(self, records: Iterable[Record]) -> None:
        """Freeze all before killing any, so that none can react to the death of another."""
        frozen: set[psutil.Process] = set()
        strays = [process for record in records if (process := process_of(record))]
        while fresh := [p for p in (*self.descendants(), *strays) if p not in frozen]:
            frozen.update(fresh)
            for process in fresh:
                with suppress(psutil.Error):
                    process.suspend()
        for process in frozen:
            with suppress(psutil.Error):
                process.kill()
        others = [process for process in frozen if process.pid != self.pid]
        psutil.wait_procs([*frozen] if self._popen is None else others, timeout=5)
        if self._popen is not None:
            self._popen.wait()

    def close(self) -> None:
        _control(_ADOPT_ORPHANS, 0)


def process_of(record: Record) -> psutil.Process | None:
    """The process, if it still runs."""
    with suppress(psutil.Error):
        process = psutil.Process(record.pid)
        if process.status() != psutil.STATUS_ZOMBIE and process.create_time() < record.started + 5:
            return process
    return None


def send(process: psutil.Process | None, number: int | None) -> None:
    if process is not None and number is not None:
        with suppress(psutil.Error, ValueError):
            process.send_signal(number)


def _words(target: Script | Command) -> list[str]:
    if isinstance(target, Command):
        return target.words
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags += ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    script = ["module" if target.module else "file", target.target, *target.args]
    return [sys.executable, *flags, "-m", "gradproof.runner.inside.main", *script]


def _start(
    words: list[str], variables: dict[str, str], enter: Callable[[], None], plan: Plan
) -> subprocess.Popen[bytes]:
    streams = subprocess.DEVNULL if plan.is_trial else None
    repeatable = {"PYTHONHASHSEED": "0"} if plan.is_trial else {}
    try:
        return subprocess.Popen(
            words,
            env={**repeatable, **os.environ, **variables},
            cwd=plan.folder,
            stdin=streams,
            stdout=streams,
            stderr=streams,
            close_fds=False,  # mpirun and the shell hand over descriptors
            preexec_fn=enter if sys.platform == "linux" else None,
        )
    except OSError as error:
        raise UsageError(f"COMMAND: {words[0]} can't be started: {error.strerror}") from None


def _fork(script: Script, variables: dict[str, str], enter: Callable[[], None], plan: Plan) -> int:
    from gradproof.runner.inside import main, observers  # noqa: F401 (loaded once for all forks)

    sys.stdout.flush()
    sys.stderr.flush()
    pid = signals.fork()
    if pid == 0:
        enter()
        signals.release()
        os.environ.update(variables)
        os.chdir(plan.folder or ".")
        for stream in (0, 1, 2) if plan.is_trial else ():
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        main.run_in_fork(script)
    return pid


def _control(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
