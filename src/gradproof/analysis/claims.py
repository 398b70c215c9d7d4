"""What a rule says. Rules know nothing of each other; `causes` chooses among their claims."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field

from gradproof.analysis.evidence.cut_uses import CutUse
from gradproof.report import Edit, Related, Severity
from gradproof.source.location import Location
from gradproof.trace.records import Cut

EVERYTHING = -1  # as a set of leaves


@dataclass
class Claim:
    """A finding, before it is known whether it is a cause or a mere effect."""

    severity: Severity
    location: Location
    message: str  # with a `verb`, it goes on from "3 parameters get"
    label: str
    fix: str
    _: KW_ONLY
    leaves: int = 0
    verb: str = ""
    related: list[Related] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    step: int = 0  # 0 for damage that was there as soon as recording began
    rule: str = ""  # the rule that makes the claim, unless it says otherwise
    explains: int = 0  # leaves whose trouble it accounts for, beside those of an error's own
    stands_alone: bool = False  # it holds whatever else is wrong with its leaves
    stop: Related | None = None  # where the gradient of its leaves ends
    cut: tuple[Cut, CutUse | None] | None = None  # for the picture of the flow


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def parameters_that(leaves: int, verb: str) -> str:
    """ "1 parameter gets", "4 parameters get"."""
    number = leaves.bit_count()
    singular = {"are": "is", "never reach": "never reaches", "do": "does", "have": "has"}
    return f"{count(number, 'parameter')} {singular.get(verb, verb + 's') if number == 1 else verb}"
