"""Where in the code something happened."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from types import CodeType

from gradproof.source import files
from gradproof.source.location import Location, span


@dataclass(eq=False)
class Instruction:
    """One bytecode instruction, as plain data. They are interned, so identity is equality."""

    file: str
    function: str
    first_line: int  # of the function
    offset: int
    position: tuple[int | None, ...]  # line, end line, column, end column, as in `co_positions`

    @cached_property
    def location(self) -> Location:
        line, end_line, column, end_column = self.position
        line = line or self.first_line
        return span(self.file, line, column, end_line or line, end_column)


def instruction_of(code: CodeType, offset: int) -> Instruction:
    """The one at which a frame is, whose `f_lasti` is `offset`."""
    offset = max(offset, 0)
    position = next(islice(code.co_positions(), offset // 2, None))
    return Instruction(code.co_filename, code.co_name, code.co_firstlineno, offset, position)


def instructions_of(code: CodeType) -> tuple[Instruction, ...]:
    """All of them, in order; a frame is at the one with index `f_lasti // 2`."""
    return tuple(
        Instruction(code.co_filename, code.co_name, code.co_firstlineno, 2 * index, position)
        for index, position in enumerate(code.co_positions())
    )


@dataclass(eq=False)
class Site:
    """Where something happened: the user's innermost line, with frames inside and outside it."""

    instruction: Instruction
    library: tuple[Instruction, ...] = ()  # innermost first
    callers: tuple[Instruction, ...] = ()  # the user's, innermost first, where a rule needs them

    @property
    def location(self) -> Location:
        return self.instruction.location

    @property
    def stack(self) -> tuple[Instruction, ...]:
        return (self.instruction, *self.callers)

    def within(self, path: str) -> bool:
        """Is one of the library frames in a file whose path has `path` in it?"""
        return any(path in instruction.file.replace("\\", "/") for instruction in self.library)

    @cached_property
    def third_party(self) -> bool:
        """Did a library other than PyTorch, NumPy, SciPy and Python's own do this?"""
        return any(files.is_third_party(instruction.file) for instruction in self.library)
