"""The files that a command line is going to change, as far as its words say."""

from __future__ import annotations

import glob
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_SHELLS = {"sh", "bash", "zsh", "dash", "cmd"}
_REMOVERS = {"rm", "rmdir", "mkdir", "del", "rd", "mv", "move"}
_EDITORS = {"tee", "touch", "truncate"}
_COPIERS = {"cp", "copy", "rsync", "ln", "mv", "move"}  # they write to their last argument
_SEPARATORS = {";", "&", "&&", "|", "||", "(", ")", "then", "do", "else"}
_REDIRECTIONS = {">", ">>", "&>", ">|", "&>>"}


def named(command: Any, folder: str, depth: int = 3) -> Iterator[tuple[str, bool]]:
    """Each absolute path, and whether its bytes may change. `command` is a line, or its words."""
    if isinstance(command, str | bytes):
        commands = [words for line in _lines(os.fsdecode(command)) for words in _split(line)]
    else:
        commands = [[os.fsdecode(w) for w in command]] if isinstance(command, Sequence) else []
    for words in commands:
        for sign, target in itertools.pairwise(words):
            if sign in _REDIRECTIONS and not target.startswith("/dev/"):
                yield _paths(target, folder)[0], True
        words = list(itertools.takewhile(lambda word: word not in _REDIRECTIONS, words))
        if words and depth:
            yield from _arguments(words, folder, depth)
        if words[:1] == ["cd"] and len(words) > 1:
            folder = _paths(words[1], folder)[0]


def _arguments(words: list[str], folder: str, depth: int) -> Iterator[tuple[str, bool]]:
    program = Path(words[0]).stem.lower()
    plain = [word for word in words[1:] if not word.startswith("-")]
    if program in _SHELLS and {"-c", "/c"} & set(words):
        yield from named(words[-1], folder, depth - 1)
    elif words[0].endswith(".sh") or (program in _SHELLS and plain):
        with suppress(OSError):
            script = Path(folder, plain[0] if program in _SHELLS else words[0]).read_bytes()
            yield from named(script, folder, depth - 1)
    paths = [path for word in plain for path in _paths(word, folder)]
    if program in _COPIERS and len(paths) > 1:
        *paths, target = paths
        inside = [os.path.join(target, os.path.basename(path)) for path in paths]
        yield from ((path, True) for path in (inside if os.path.isdir(target) else [target]))
    if program in _REMOVERS | _EDITORS:
        yield from ((path, program in _EDITORS) for path in paths)


def _lines(text: str) -> list[str]:
    return re.sub(r"\\\r?\n", " ", text).splitlines()


def _split(line: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(line, posix=os.name == "posix", punctuation_chars=True)
    lexer.whitespace_split = True
    with suppress(ValueError):  # an open quote
        groups = itertools.groupby(list(lexer), _SEPARATORS.__contains__)
        yield from (list(words) for is_separator, words in groups if not is_separator)


def _paths(word: str, folder: str) -> list[str]:
    word = os.path.expanduser(os.path.expandvars(word))
    return [os.path.join(folder, name) for name in glob.glob(word, root_dir=folder) or [word]]
