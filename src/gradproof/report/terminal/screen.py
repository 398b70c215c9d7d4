"""What a terminal can show, and the one way that text gets onto it."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console
from rich.text import Text

from gradproof.report.wording import printable

_NARROWEST = 30
# CI runners obey "::command" at the start of a line of the log, and "##[command]" anywhere in it.
_CI_COMMAND = re.compile(r"^([^\S\n]*:)(?=:)|(##(?:vso)?)(?=\[)", re.MULTILINE)


@dataclass(frozen=True)
class Screen:
    """Where text is going: a terminal, a pipe or a file."""

    width: int | None = None  # None for a pipe or a file: lines stay whole, for grep
    colour: bool = False
    encoding: str = "utf-8"

    @classmethod
    def of(cls, stream: TextIO) -> Screen:
        terminal = stream.isatty()
        width = None
        if terminal:
            with suppress(OSError, ValueError):
                width = os.get_terminal_size(stream.fileno()).columns
            if os.environ.get("COLUMNS", "").isdecimal():
                width = int(os.environ["COLUMNS"])
            width = max(width or 80, _NARROWEST)
        forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
        capable = terminal and os.environ.get("TERM") != "dumb"
        colour = (capable or forced) and not os.environ.get("NO_COLOR")
        return cls(width, colour, stream.encoding or "utf-8")

    def safe(self, text: str) -> str:
        """The text as it will appear, so that its width can be measured."""
        return printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def text(self, text: str, style: str = "") -> Text:
        return Text.assemble((self.safe(text), style))

    def wrap(self, lead: Text, body: Text, indent: Text | None = None) -> list[Text]:
        """`body` after `lead`, with later lines under its start, or else after `indent`."""
        if self.width is None or lead.cell_len + body.cell_len <= self.width:
            return [lead + body]
        indent = Text(" " * lead.cell_len) if indent is None else indent
        room = max(self.width - max(lead.cell_len, indent.cell_len), 10)
        lines = body.wrap(self._console(io.StringIO()), room)
        return [(indent if index else lead) + line for index, line in enumerate(lines)]

    def paint(self, lines: Iterable[Text]) -> str:
        buffer = io.StringIO()
        console = self._console(buffer)
        for line in lines:
            line.rstrip()
            console.print(line, soft_wrap=True)
        return _CI_COMMAND.sub(lambda match: match[0] + "\\", buffer.getvalue())

    def markdown(self, source: str) -> str:
        """Our own documentation: typeset on a colour terminal, and otherwise as it was written."""
        if not (self.colour and self.width and self.encoding.lower().startswith("utf")):
            return source
        from rich.markdown import Markdown

        buffer = io.StringIO()
        self._console(buffer).print(Markdown(source, code_theme="ansi_dark"))
        return buffer.getvalue()

    def _console(self, buffer: io.StringIO) -> Console:
        return Console(
            file=buffer,
            width=min(self.width or 100, 100),
            color_system="standard" if self.colour else None,
            force_jupyter=False,
            legacy_windows=False,
            no_color=False,
        )


PLAIN = Screen()
