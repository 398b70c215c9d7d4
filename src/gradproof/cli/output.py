"""Where the command's output goes, whatever the script does to its own."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from rich.text import Text

from gradproof.analysis.rules import rule_docs
from gradproof.report import Report, comparison_formats, formats
from gradproof.report.comparison import Comparison
from gradproof.report.paths import shorten
from gradproof.report.terminal import text
from gradproof.report.terminal.screen import PLAIN, Screen
from gradproof.runner.files.atomic import replace_file

_EXIT_CODES = {
    "clean": 0,
    "findings": 1,
    "internal-error": 2,
    "script-failed": 3,
    "incomplete": 3,
    "nothing-watched": 3,
}
_COMPARISON_CODES = {"identical": 0, "round-off": 0, "different": 1, "inconclusive": 3}
_PATIENCE = 2.0  # seconds of silence before a line of progress


class CommandError(Exception):
    """The command cannot do what it was asked to. It exits with 2."""


class Stream:
    """Our own copy of stdout or stderr, which stays when the script's is pointed elsewhere."""

    def __init__(self, descriptor: int) -> None:
        original = sys.stdout if descriptor == 1 else sys.stderr
        self._file = os.fdopen(
            os.dup(descriptor) if original else os.open(os.devnull, os.O_WRONLY),
            "w",
            encoding=getattr(original, "encoding", None),
            errors="backslashreplace",
        )
        self._is_stdout = descriptor == 1
        self.screen = Screen.of(self._file)
        self._last_progress: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self._file.close()

    def write(self, text: str, encoding: str | None = None) -> None:
        self.write_bytes(text.encode(encoding or self._file.encoding, "backslashreplace"))

    def write_bytes(self, content: bytes) -> None:
        try:
            self._file.buffer.write(content)
            self._file.flush()
        except BrokenPipeError:  # `| head` has read enough
            pass
        except OSError as error:
            if self._is_stdout:  # about stderr there is nowhere to complain
                raise CommandError(f"could not write to stdout: {error.strerror}") from None

    def show(self, lines: Iterable[Text]) -> None:
        self.write(self.screen.paint(lines))

    def say(self, message: str) -> None:
        self.show([self.screen.text(f"gradproof: {message}", "dim")])

    def error(self, message: str) -> None:
        self.show([self.screen.text("gradproof: error: ", "bold red") + self.screen.text(message)])

    def progress(self, message: str) -> None:
        """Say it, if the user is being kept waiting. Importing torch is not counted."""
        now = time.monotonic()
        if self._last_progress is None:
            self._last_progress = now
        elif now - self._last_progress >= _PATIENCE:
            self._last_progress = now
            self.say(message)


class Output:
    """Puts reports where the options ask for them."""

    def __init__(self, options: argparse.Namespace, stdout: Stream, stderr: Stream) -> None:
        self._options = options
        self._format: str = options.output_format
        self._verbose: bool = options.verbose
        self._name: str | None = options.output_file
        self._stdout, self._stderr = stdout, stderr
        self.file = (
            None
            if self._name in (None, "-", "/dev/stdout")
            else writable(self._name or "", "--output-file")
        )
        self.is_for_reading = self.file is None and self._format in formats.HUMAN_FORMATS
        self.commentary = stdout if self.is_for_reading else stderr
        self._has_printed = False
        self._said: set[object] = set()
        self._mode: int | None = None  # of an older file

    def protect(self, source: str) -> None:
        """Refuse to overwrite the file that the command reads."""
        with suppress(OSError):
            if self.file and self.file.samefile(source):
                raise CommandError(f"--output-file {self._name} would overwrite {source}")

    def divert_script(self) -> None:
        """Keep stdout for the report alone, if a program is going to read it.

        This is done to the descriptor, which the script and all its processes inherit.
        """
        if self.file is None and not self.is_for_reading:
            os.dup2(2, 1)

    def remove_older(self, baseline: Path | None) -> None:
        """If this run is killed, an earlier run's report must not pass for its own."""
        if self.file and self.file.is_file() and not (baseline and self.file.samefile(baseline)):
            self._mode = self.file.stat().st_mode
            try:
                self.file.unlink()
            except OSError as error:
                raise CommandError(f"cannot replace {self._name}: {error.strerror}") from None

    def rename_for(self, rank: int) -> None:
        """`report.json` becomes `report.rank1.json`."""
        tag = f".rank{rank}"
        if self.file is not None and not _is_device(self.file) and not self.file.stem.endswith(tag):
            self.file = self.file.with_stem(self.file.stem + tag)
            self._name = str(self.file)

    def deliver(self, report: Report, root: str) -> int:
        """Write the report and what `--explain` asks for. Returns the exit code."""
        self.write(report, root)
        stream = self.commentary
        for name in self._options.explain:
            try:
                path = report.path(name)
            except ValueError as error:
                raise CommandError(f"--explain: {str(error).removeprefix('name: ')}") from None
            stream.write(f"\n{formats.path_text(path, stream.screen, root)}\n")
        if report.not_restored:
            return _EXIT_CODES["internal-error"]
        if self._options.exit_zero and report.status == "findings":
            is_whole = report.script_error is None and report.incomplete is None
            return 0 if is_whole else _EXIT_CODES["script-failed"]
        return _EXIT_CODES[report.status]

    def write(self, report: Report, root: str) -> None:
        """A second report replaces the first in a file. On stdout it adds only what went wrong."""
        content = self._document(report, root)
        if self.file is not None:
            self._save(self.file, content, partial(formats.document, report, "full", root))
        elif not self._has_printed:
            self._stdout.write(content, None if self.is_for_reading else "utf-8")
        if self._has_printed or not self.is_for_reading:
            self._stderr.show(text.tracebacks(report, self._stderr.screen))
        if self.file is None and not self.is_for_reading:
            self._stderr.show(text.not_restored(report, self._stderr.screen))
        if self.file is not None:
            if not self._said:  # a guard has said its findings
                shown = shorten(report, root)
                self._stderr.show(text.one_line_each(shown, self._stderr.screen))
            self._stderr.show(text.verdict(report, self._stderr.screen))
            self._stderr.say(f"wrote {self._name}")
        self._has_printed = True

    def deliver_comparison(self, comparison: Comparison, root: str) -> int:
        """Write it, and return the exit code."""
        screen = self._stdout.screen if self.file is None else PLAIN
        content = comparison_formats.document(comparison, self._format, root, screen)
        if self.file is None:
            self._stdout.write(content, None if self.is_for_reading else "utf-8")
        else:
            as_text = partial(comparison_formats.document, comparison, "full", root)
            self._save(self.file, content, as_text)
            self._stderr.show(comparison_formats.verdict(comparison, self._stderr.screen))
            self._stderr.say(f"wrote {self._name}")
        if comparison.not_restored:
            return _EXIT_CODES["internal-error"]
        is_excused = self._options.exit_zero and comparison.verdict == "different"
        return 0 if is_excused else _COMPARISON_CODES[comparison.verdict]

    def update(self, report: Report, root: str) -> None:
        """A guarded run goes on: each new finding is said now, and the file is written again."""
        for finding in report.findings:
            if finding.fails and (key := (finding.rule, finding.location)) not in self._said:
                self._said.add(key)
                self._stderr.write(formats.finding_text(finding, report, self._stderr.screen, root))
        if self.file is not None and not _is_device(self.file):
            as_text = partial(formats.document, report, "full", root)
            self._save(self.file, self._document(report, root), as_text)

    def _document(self, report: Report, root: str) -> str:
        screen = self._stdout.screen if self.file is None else PLAIN
        return formats.document(
            report, self._format, root, screen, verbose=self._verbose, rules=rule_docs()
        )

    def _save(self, file: Path, content: str, as_text: Callable[[Screen], str]) -> None:
        try:
            if _is_device(file):
                file.write_bytes(content.encode())
            else:
                replace_file(file, content.encode(), self._mode)
        except OSError as error:  # the run may have taken an hour, so its report is not dropped
            self._stderr.write(as_text(self._stderr.screen))
            raise CommandError(f"could not write {self._name}: {error.strerror}") from None


def writable(name: str, flag: str) -> Path:
    """The file's full path, which stays right when the script changes directory."""
    refusal = f"cannot write {flag} {name}"
    try:
        file = Path(name).absolute()
        if file.is_dir() or name.endswith(("/", os.sep)):
            raise CommandError(f"{refusal}: it is a folder")
        if file.exists() and not os.access(file, os.W_OK):
            raise CommandError(f"{refusal}: it is read-only")
        if _is_device(file):
            return file
        file = file.resolve()
        if not file.parent.is_dir():
            raise CommandError(f"{refusal}: there is no folder {file.parent}")
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise CommandError(f"{refusal}: {error.strerror}") from None
    return file


def _is_device(file: Path) -> bool:
    return file.exists() and not file.is_file()
