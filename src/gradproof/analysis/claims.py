"""What a rule says. Rules know nothing of each other; `causes` chooses among their claims."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import Any

from gradproof.analysis.cut_uses import CutUse
from gradproof.report import Related, Severity
from gradproof.source.location import Location
from gradproof.trace.records import Cut

EVERYTHING = -1  # as a set of leaves


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What the rest of gradproof needs to know about a rule. A rule's file sets `TRAITS`."""

    order: int = 500  # causes come before their effects: a lower order claims a parameter first
    not_training: bool = False  # it says that parameters don't train, which `untrained` allows
    needs_operations: bool = True  # else it also runs on the steps that a guard did not record
    exact_step: bool = False  # its step is that of one event, not the start of a recording
    grows_with_steps: bool = False  # more steps may turn its note into a failure
    of_whole_run: bool = False  # it runs only when a guard sums its run up
    hidden_by_compile: bool = False  # its cause may be a cut inside compiled code


class Damage(Enum):
    """What a fault does to the training, and whether that was measured or inferred."""

    SEVERE = auto()  # measured: something can't train, a gradient is wrong, or backward raised
    PARTIAL = auto()  # measured: training goes on, but not as it is written
    LIKELY = auto()  # inferred from a pattern that correct programs rarely have
    NONE = auto()  # nothing was damaged, and correct programs have the pattern too


class Repair:
    """Asks for a mechanical fix by name. Edits are worked out only for what is reported."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments


@dataclass
class Claim:
    """A finding, before it has a severity and is known to be a cause and not an effect."""

    damage: Damage
    location: Location
    message: str  # with a `verb`, it goes on from "3 parameters get"
    label: str
    fix: str  # empty if the evidence gives no cause
    _: KW_ONLY
    excuse: str = ""  # the evidence from the run that the damage may be meant
    in_library: bool = False  # the code is a third party's
    leaves: int = 0
    verb: str = ""
    related: list[Related] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    repair: Repair | None = None
    step: int = 0  # 0 for damage that was there as soon as recording began
    rule: str = ""  # the rule that makes the claim, unless it says otherwise
    explains: int = 0  # leaves whose trouble it accounts for, beside those of an error's own
    stands_alone: bool = False  # it holds whatever else is wrong with its leaves
    stop: Related | None = None  # where the gradient of its leaves ends
    cut: tuple[Cut, CutUse | None] | None = None  # for the picture of the flow

    @property
    def severity(self) -> Severity:
        """The one place where a severity is set."""
        is_trusted = self.damage is Damage.LIKELY and self.in_library
        if self.damage is Damage.NONE or self.excuse or is_trusted:
            return "note"
        return "error" if self.damage is Damage.SEVERE else "warning"

    @property
    def needs_check(self) -> bool:
        """An excuse keeps measured damage from failing the run, but never hides it."""
        return bool(self.excuse) and self.damage in (Damage.SEVERE, Damage.PARTIAL)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def parameters_that(leaves: int, verb: str) -> str:
    """ "1 parameter gets", "4 parameters get"."""
    number = leaves.bit_count()
    singular = {"are": "is", "never reach": "never reaches", "do": "does", "have": "has"}
    return f"{count(number, 'parameter')} {singular.get(verb, verb + 's') if number == 1 else verb}"
