"""Commands that a launcher has started side by side, one for each rank, meet to give one report.

They pass messages to rank 0 through a board, never through a collective. So the user's collectives
are undisturbed, and a rank that has crashed or is stuck can't make the others wait for ever.
"""

from __future__ import annotations

import hashlib
import json
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from gradproof.runner.files.store import FOLDER
from gradproof.runner.placement import Placement, is_running, number

# Seconds to wait for a rank to start, if the launcher says that there is one, and if it doesn't.
_FOR_ANNOUNCED, _FOR_UNANNOUNCED = 30.0, 5.0
_FOR_OTHER_MACHINE = 600.0  # for a message from a process that we can't see
_BETWEEN_LOOKS = 0.5  # for a call; a week's run must not load a shared disk
_JOB_VARIABLES = (
    "MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT "
    "SLURM_JOB_ID SLURM_STEP_ID PMIX_NAMESPACE WORLD_SIZE"
)


class Ranks:
    """This command's view of the others. Without a launcher it is the only one."""

    def __init__(self, name: str | None) -> None:
        """`name` tells this job from another in the same folder. With None it stays alone."""
        placement = Placement.of_environment() if name else Placement()
        self.rank, self._world = placement.rank or 0, placement.world
        self.is_one_of_many = placement.rank is not None and placement.world != 1
        job = [name, *map(os.environ.get, _JOB_VARIABLES.split())]
        self._key = hashlib.sha256(json.dumps(job).encode()).hexdigest()[:16]
        self._board: _Folder | _Store | None = None
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "id": os.urandom(8).hex()}
        self._partners: list[int] | None = None  # rank 0 knows them after the first meeting
        self._meetings = 0
        self._patience = _FOR_ANNOUNCED if self._world else _FOR_UNANNOUNCED
        self._started = self._looked = time.monotonic()

    def join(self) -> None:
        if self.is_one_of_many:
            has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            is_spread = has_store and number("LOCAL_WORLD_SIZE") != self._world
            self._board = _Store(self._key) if is_spread else _Folder(self._key)
            self._post(f"rank-{self.rank}", self._me)

    def leave(self) -> None:
        if self._board is not None:
            self._board.remove(f"rank-{self.rank}")
            if self.rank == 0:
                for news in ("ready", "failed", "call"):
                    self._board.remove(f"{self._me['id']}-{news}")
            self._board.close()
            self._board = None

    def announce(self, news: str, value: int = 1) -> None:
        """Tell every rank that some rank is "ready", or has "failed"."""
        if (first := self._member(0)) and self.has_heard(news) < value:
            self._post(f"{first['id']}-{news}", value)

    def has_heard(self, news: str) -> int:
        first = self._member(0)
        return int(first and self._read(f"{first['id']}-{news}") or 0)

    def call(self) -> None:
        """Ask the others to come to the meeting that this rank is in."""
        self.announce("call", self._meetings)

    def is_called(self) -> bool:
        """To the next meeting. If rank 0 has gone, that is where a rank finds out."""
        if self._board is None or time.monotonic() < self._looked + _BETWEEN_LOOKS:
            return False
        self._looked = time.monotonic()
        is_orphan = self._meetings > 0 and self._member(0) is None
        return is_orphan or self.has_heard("call") > self._meetings

    def meet(
        self, message: Any, answer: Callable[[list[Any]], Any], idle: Callable[[], None]
    ) -> Any:
        """Every rank brings a message, and gets the `answer` that rank 0 gives to them all."""
        self._meetings += 1
        if self._board is None:
            return answer([message])
        if self.rank == 0:
            return self._chair(message, answer, idle)
        letter = f"{self._me['id']}-{self._meetings}"
        self._post(letter, [message])
        reply = self._await(0, lambda _: f"{letter}-answer", idle)
        if reply is None:
            self._board.remove(letter)
            self.leave()
        return answer([message]) if reply is None else reply[1]

    def _chair(self, own: Any, answer: Callable[[list[Any]], Any], idle: Callable[[], None]) -> Any:
        assert self._board is not None
        if self._partners is None:
            self._partners = list(range(1, self._world or self._board.count_ranks()))
        letters = {
            rank: letter
            for rank in self._partners
            if (letter := self._await(rank, lambda id: f"{id}-{self._meetings}", idle))
        }
        self._partners = list(letters)
        result = answer([own, *(message for _, message in letters.values())])
        for key, _ in letters.values():
            self._post(f"{key}-answer", [result])
        return result

    def _await(
        self, rank: int, key_of: Callable[[str], str], idle: Callable[[], None]
    ) -> tuple[str, Any] | None:
        """The key and the content of a letter from `rank`, or None if it will not come."""
        assert self._board is not None
        asked = time.monotonic()
        while True:
            member = self._member(rank)  # before the letter, which it writes before it leaves
            key = key_of(member["id"] if member else "")
            if letter := self._read(key):
                self._board.remove(key)
                return key, letter[0]
            now = time.monotonic()
            if member is None:
                if self._meetings > 1 or now > self._started + self._patience:
                    return None
            elif member["host"] != self._me["host"] and now > asked + _FOR_OTHER_MACHINE:
                return None
            idle()
            time.sleep(0.02)

    def _member(self, rank: int) -> Any:
        """Who holds that rank. A process that has died, in this run or an earlier one, doesn't."""
        member = self._read(f"rank-{rank}")
        is_here = member is not None and member["host"] == self._me["host"]
        return None if is_here and not is_running(member["pid"]) else member

    def _post(self, key: str, value: Any) -> None:
        if self._board is not None:
            self._board.set(key, json.dumps(value).encode())

    def _read(self, key: str) -> Any:
        content = self._board and self._board.get(key)
        return json.loads(content) if content else None


class _Folder:
    """A board in the working directory, which the machines of a cluster share."""

    def __init__(self, key: str) -> None:
        parent = Path(FOLDER).absolute() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
        self._path = parent / f"ranks-{key}"

    def set(self, key: str, value: bytes) -> None:
        draft = self._path / f"draft-{os.urandom(6).hex()}"
        for _ in range(10):  # another rank may remove the folder while it is empty
            with suppress(FileNotFoundError):
                self._path.parent.mkdir(mode=0o700, exist_ok=True)
                self._path.mkdir(exist_ok=True)
                draft.write_bytes(value)
                draft.replace(self._path / key)
                return

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            return (self._path / key).read_bytes()
        return None

    def remove(self, key: str) -> None:
        (self._path / key).unlink(missing_ok=True)

    def count_ranks(self) -> int:
        return 1 + max((int(file.name[5:]) for file in self._path.glob("rank-*")), default=0)

    def close(self) -> None:
        with suppress(OSError):
            self._path.rmdir()
            if self._path.parent.name == FOLDER:
                self._path.parent.rmdir()


class _Store:
    """torchrun's own key-value store, for machines that may share no folder."""

    def __init__(self, key: str) -> None:
        from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = TCPStore(address, port, timeout=timedelta(seconds=_FOR_ANNOUNCED))
        self._store: Any = PrefixStore(f"gradproof/{key}", store)

    def set(self, key: str, value: bytes) -> None:
        with suppress(RuntimeError):  # the first machine's torchrun has ended
            self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        with suppress(RuntimeError):
            return bytes(self._store.get(key)) if self._store.check([key]) else None
        return None

    def remove(self, key: str) -> None:
        self.set(key, b"")

    def count_ranks(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    def close(self) -> None:
        del self._store
