"""A saved run: gzipped JSON of sketches, so that opening it runs no code."""

from __future__ import annotations

import dataclasses
import gzip
import json
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gradproof.comparing.records import Run, Trace
from gradproof.report import json_file
from gradproof.runner.errors import UsageError

_FORMAT, _VERSION = "gradproof recording", 1
_GZIP = b"\x1f\x8b"
_LARGEST = 2**30  # bytes of JSON


@dataclass(frozen=True)
class Recording:
    name: str
    steps: int  # that were asked for
    run: Run
    nudged: list[Run]  # the same with its weights moved by their last bits, for the noise
    first_step: list[Trace]  # of each rank


def dumps(recording: Recording) -> bytes:
    data = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(recording)}
    return gzip.compress(json.dumps(data, separators=(",", ":")).encode(), mtime=0)


def is_recording(name: str) -> bool:
    if not (os.path.isfile(name) and os.access(name, os.R_OK)):
        return name.endswith(".gp") and len(name.split()) == 1
    with open(name, "rb") as file:
        return name.endswith(".gp") or file.read(2) == _GZIP


def was_saved_by_us(file: Path) -> bool:
    with suppress(OSError, EOFError, zlib.error), gzip.open(file) as content:
        return _FORMAT.encode() in content.read(64)
    return False


def load(name: str) -> Recording:
    try:
        with gzip.open(name) as file:
            content = file.read(_LARGEST)
            if file.read(1):
                raise UsageError(f"A: {name} holds over 1 GiB, which is too much for a recording")
        data = json.loads(content)
        if not isinstance(data, dict) or data.get("format") != _FORMAT:
            raise ValueError("it is some other file")
        if data.get("version") != _VERSION:
            raise UsageError(f"A: {name} was saved in a newer format; upgrade gradproof")
        recording = json_file.decode(Recording, data)
        if not all(run.ranks and all(run.ranks) for run in (recording.run, *recording.nudged)):
            raise ValueError("it has no steps")
        return recording
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise UsageError(f"A: {name} is not a whole recording ({error})") from None
    except OSError as error:
        raise UsageError(f"A: cannot read {name}: {error.strerror}") from None
