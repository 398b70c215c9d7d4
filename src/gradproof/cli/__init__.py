"""The `gradproof` command. It leaves importing torch to the script."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence

from gradproof.cli import commands
from gradproof.cli.arguments import parse
from gradproof.cli.output import CommandError, Stream
from gradproof.config import SettingsError
from gradproof.runner.errors import UsageError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    options = parse(sys.argv[1:] if argv is None else argv)
    with Stream(1) as stdout, Stream(2) as stderr:
        try:
            return commands.COMMANDS[options.command](options, stdout, stderr)
        except (CommandError, SettingsError, UsageError) as error:
            stderr.error(str(error))
        except Exception:  # Python's own exit code for this, 1, would mean "findings"
            stderr.write(traceback.format_exc())
            stderr.error("this is a bug in gradproof, not in your code")
        return 2
