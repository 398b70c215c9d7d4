"""Everything that keeps one short run's files, behind the few calls that a job needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Container, Iterable
from typing import TYPE_CHECKING

import psutil

from gradproof.report import wording
from gradproof.runner.files import commands, downloads
from gradproof.runner.files.hooks import Hooks
from gradproof.runner.files.keeper import Keeper
from gradproof.runner.files.originals import Originals
from gradproof.runner.files.states import State
from gradproof.runner.files.store import Store
from gradproof.runner.files.undo import Settled, Undo, keep

if TYPE_CHECKING:
    from gradproof.runner.files.syscalls import Syscalls

_UNSEEN = "by a program that gradproof can't follow on this system"


class Protection:
    """Made before the run starts, and ended by `keep` or by `undo`."""

    def __init__(
        self,
        command: list[str],
        own_folders: Iterable[str],
        processes: Callable[[], list[psutil.Process]],
        say: Callable[[str], None],
    ) -> None:
        self._root, self._processes = os.path.realpath(os.getcwd()), processes
        self._originals = Originals(Store(self._root), say)
        self._keeper = Keeper(self._originals, own_folders, processes)
        self._syscalls = _syscalls(self._keeper)
        self._hooks = None if self._syscalls else Hooks(self._keeper, self._root)
        self.address = self._hooks.address if self._hooks else None  # for each process's `Writers`
        for named in commands.named(command, self._root) if self._hooks else ():
            self._keeper.hear(None, "", "guess", *named)

    def enter(self) -> None:
        """In the run's first process, before it runs the program."""
        if self._syscalls:
            self._syscalls.enter()

    def start(self) -> None:
        self._keeper.start()

    def stop_following(self) -> None:
        """Before a kill: what is still open then is half written, although the kill closes it."""
        self._keeper.freeze()

    def keep(self) -> Settled:
        self._close()
        return self._finish(keep(self._originals))

    def undo(self, downloaded: Container[int], training_began: float) -> Settled:
        self._close()
        originals = self._originals
        users = {each.was.inode for each in originals.by_path.values() if each.was.number}
        new = [
            o
            for o in originals.by_path.values()
            if o.is_new and State.of(o.path).inode not in users
        ]
        staying = downloads.staying(new, self._root, downloaded, training_began)
        with originals.journal.locked():
            settled = Undo(originals, staying).run()
            originals.journal.close()  # the next check must not leave a file to this one
        if self._hooks:
            changed, made = self._hooks.unannounced({*originals.by_path, *originals.logs})
            settled.failures += [f"{path} (it was changed {_UNSEEN})" for path in changed]
            settled.remarks += [f"made {_UNSEEN}: {wording.some(made, 4)}"] if made else []
        return self._finish(settled)

    def _close(self) -> None:
        self._keeper.close()
        if self._syscalls:
            self._syscalls.close(self._processes())
        if self._hooks:
            self._hooks.close()

    def _finish(self, settled: Settled) -> Settled:
        self._originals.journal.close()
        self._originals.store.tidy()
        if error := self._keeper.failure:
            settled.remarks.append(f"a change was refused, since it could not be undone: {error!r}")
        return settled


def _syscalls(keeper: Keeper) -> Syscalls | None:
    if sys.platform != "linux":
        return None
    from gradproof.runner.files import syscalls

    return syscalls.Syscalls(keeper) if syscalls.is_available() else None
