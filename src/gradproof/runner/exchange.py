"""What passes between the command and the processes that it runs: files in a private folder.

Files, unlike pipes, reach every descendant, and survive a script that closes its descriptors.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import os
import pickle
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from gradproof.checks.ranks.replica import Replica
from gradproof.config import DEFAULT_STEPS, Settings
from gradproof.report import Finding, Report, json_file
from gradproof.source.sites import Instruction

VARIABLE = "GRADPROOF_RUN"  # names the folder

# go-on: the script runs on unwatched.  stop: every process reports, and stands still.
Order = Literal["go-on", "stop"]
_MOST_REFUSALS = 100


@dataclass(frozen=True)
class Place:
    """One instruction, in a form that finds it again in another process."""

    file: str
    first_line: int  # of its function
    offset: int

    @classmethod
    def of(cls, instruction: Instruction) -> Place:
        return cls(instruction.file, instruction.first_line, instruction.offset)


class Listener(Protocol):
    """What an observer tells its process. Each call but `went_on` also sends the record."""

    def progressed(self, text: str) -> None:
        """This process trains, and `text` says how far it is."""

    def went_on(self) -> None:
        """A guarded run has made another step after its first ones."""

    def has_news(self) -> None:
        """The record has changed."""

    def has_seen_enough(self) -> None:
        """The record is complete. In a short run, this call does not return."""


class Observation(Protocol):
    """An observer at work in one process."""

    def finish(self, error: BaseException | None, is_abrupt: bool, is_alone: bool) -> None:
        """The process ends before `has_seen_enough`: complete the record now."""


class Observer(Protocol):
    """Code of ours that runs in each process in place of the watcher.

    It is pickled, and loaded before the script imports torch, so its module must not import torch.
    """

    def prepare(self) -> None:
        """Called before the program's first line."""

    def observe(self, plan: Plan, record: Record, listener: Listener) -> Observation:
        """Called as soon as torch is imported, and again in each fork but a DataLoader's."""


@dataclass(frozen=True)
class Plan:
    """What every process of a run is to do."""

    steps: int = DEFAULT_STEPS
    settings: Settings = field(default_factory=Settings)
    keep_going: bool = False  # this is the user's real run: it is not stopped, and not undone
    is_trial: bool = False  # this run is our own: it is silent, and always undone
    eager: bool = False
    prove: bool = False
    terms: bool = False
    trials: bool = False
    guard: bool = False  # only with `keep_going`
    fail_fast: bool = False  # only with `guard`
    observer: Observer | None = None
    scratch: str | None = None  # a folder for the observer's files, which no undo touches
    folder: str | None = None  # to run in, if not the working directory
    sources: dict[str, bytes] = field(default_factory=dict)  # run in place of these files


@dataclass(frozen=True)
class Doubt:
    """A cut that `--prove` could settle, and the finding that it is or would be."""

    place: Place
    finding: Finding


@dataclass
class Record:
    """All that one process has to say. It writes the whole of it again whenever a part changes.

    A field of plain data that is added here reaches `merge`, from every process of every rank.
    """

    pid: int
    parent: int
    started: float
    rank: int | None = None
    world: int = 1
    attempt: int = 0  # a launcher counts its restarts
    training_began: float | None = None
    progress: str = ""
    report: Report | None = None
    is_interim: bool = False  # a guard will replace that report
    has_failed_fast: bool = False
    has_seen_enough: bool = False  # it made its report before the script ended
    error: str | None = None
    broken_off: str | None = None
    was_cut_off: bool = False  # by a signal, or by the crash of a thread
    downloads: list[int] = field(default_factory=list)  # the sizes of the HTTP bodies it has read
    has_compiled: bool = False
    is_disturbed: bool = False  # by `--terms`, so what it saves must not be kept
    is_parked: bool = False  # its buffers are flushed, and it waits to be killed
    replica: Replica | None = None  # to compare with the other ranks'
    doubts: list[Doubt] = field(default_factory=list)
    packed_result: str = ""

    @property
    def result(self) -> Any:
        """What an `Observer` hands back: anything picklable, as it was when it was assigned."""
        return pickle.loads(base64.b64decode(self.packed_result)) if self.packed_result else None

    @result.setter
    def result(self, value: object) -> None:
        self.packed_result = base64.b64encode(pickle.dumps(value)).decode()

    @property
    def trains(self) -> bool:
        return self.training_began is not None

    @property
    def has_reported(self) -> bool:
        return self.report is not None and not self.is_interim


class Exchange:
    """One run's folder, as seen from either side."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._plan = self.folder / "plan"
        self._read: dict[str, tuple[tuple[int, int, int], Record]] = {}

    def prepare(self, plan: Plan, keeper: str | None) -> None:
        (self.folder / "records").mkdir()
        self._plan.write_bytes(pickle.dumps((plan, keeper, os.getpid())))

    def instructions(self) -> tuple[Plan, str | None, int]:
        """The plan, the address to announce file calls to, and the command's process id."""
        plan, keeper, supervisor = pickle.loads(self._plan.read_bytes())
        return plan, keeper, supervisor

    @property
    def is_open(self) -> bool:
        return self._plan.exists()

    def give(self, order: Order) -> None:
        (self.folder / order).touch()

    def was_given(self, order: Order) -> bool:
        return (self.folder / order).exists()

    def write(self, record: Record) -> None:
        draft = self.folder / f"draft-{os.urandom(8).hex()}"
        draft.write_text(json.dumps(dataclasses.asdict(record)))
        for _ in range(_MOST_REFUSALS):
            with suppress(PermissionError):  # Windows refuses while anybody reads the older one
                draft.replace(self._file_of(record))
                return
            time.sleep(0.05)

    def withdraw(self, record: Record) -> None:
        self._file_of(record).unlink(missing_ok=True)

    def _file_of(self, record: Record) -> Path:
        return self.folder / "records" / f"{record.pid}-{record.started}"

    def records(self) -> list[Record]:
        """The latest of each process, oldest process first."""
        found = {}
        for entry in os.scandir(self.folder / "records"):
            with suppress(FileNotFoundError):  # withdrawn
                status = entry.stat()
                version = (status.st_ino, status.st_mtime_ns, status.st_size)
                known = self._read.get(entry.name)
                if known is None or known[0] != version:
                    known = version, json_file.decode(Record, json.loads(Path(entry).read_bytes()))
                found[entry.name] = known
        self._read = found
        return sorted((record for _, record in found.values()), key=lambda r: r.started)
