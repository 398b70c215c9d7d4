"""What a watched run found, as plain data. Attributes mirror the JSON report."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from typing import Literal, get_args

from gradproof.report.dependence import Dependence
from gradproof.report.learning import Learning
from gradproof.source.location import Location

SCHEMA = 1

Severity = Literal["error", "warning", "note"]
Status = Literal[
    "clean", "findings", "script-failed", "incomplete", "nothing-watched", "internal-error"
]
Verdict = Literal["ok", "check", "failed", "incomplete", "unchecked"]
# reached: gets a gradient, and no update was seen.  starved: should get one, and gets none or zero.
# idle: could train, but nothing in the watched steps asked it to.
ParameterState = Literal["updated", "reached", "starved", "frozen", "idle"]

LOSS = "<loss>"

_VERDICTS: dict[Status, Verdict] = {
    "clean": "ok",
    "findings": "failed",
    "script-failed": "failed",
    "incomplete": "incomplete",
    "nothing-watched": "unchecked",
    "internal-error": "unchecked",
}


@dataclass(frozen=True)
class Related:
    """A second place that matters. The label reads on into "at file:line"."""

    label: str
    location: Location


@dataclass(frozen=True)
class Edit:
    """Replace the text of `location` by `replacement`."""

    location: Location
    replacement: str
    unsafe: bool = False  # it overrules a stated intent, such as a `.detach()`


@dataclass(frozen=True)
class Finding:
    """One cause, at the line to change."""

    rule: str
    severity: Severity
    message: str
    fix: str
    location: Location
    parameters: list[str] = field(default_factory=list)
    related: list[Related] = field(default_factory=list)
    label: str = ""  # what the code under the carets does
    details: list[str] = field(default_factory=list)  # evidence: shapes, values, measurements
    edits: list[Edit] = field(default_factory=list)  # together they make one mechanical fix
    ranks: list[int] = field(default_factory=list)  # empty unless only some processes found it
    step: int | None = None  # the optimizer step, counted from 1, in which the damage began
    needs_check: bool = False  # a note on damage that was measured, and may be meant

    @property
    def fails(self) -> bool:
        return self.severity != "note"

    @property
    def is_shown(self) -> bool:
        """Is the finding printed without `--verbose`?"""
        return self.fails or self.needs_check

    @property
    def sort_key(self) -> tuple[int, bool]:
        """Errors, warnings, notes to check, and then the other notes."""
        return get_args(Severity).index(self.severity), not self.is_shown

    @property
    def fix_is_unsafe(self) -> bool:
        return any(edit.unsafe for edit in self.edits)


@dataclass(frozen=True)
class Parameter:
    """A tensor that is trained, or could be."""

    name: str
    module: str  # the dotted name of its owner; its own name if it has none
    shape: list[int]
    state: ParameterState
    reached: bool  # some backward gave it a gradient
    gradient_norms: list[float | None] = field(default_factory=list)  # None: absent or not finite
    path: list[Related] = field(default_factory=list)  # from the parameter towards the loss
    model: str | None = None  # the name of the outermost module that holds it


@dataclass(frozen=True)
class Flow:
    """A value goes from one module to another, or to `LOSS`."""

    source: str
    target: str
    cut: Location | None = None  # where the gradient stops on its way back, if it does


@dataclass(frozen=True)
class Term:
    """One summand of the loss. The numbers include its weight, and are None unless measured."""

    location: Location
    modules: list[str]  # those that its gradient reaches
    value: float | None = None
    gradient_norm: float | None = None  # over the optimized parameters
    cosine: float | None = None  # between its gradient and that of the other terms together
    shares: list[float] = field(default_factory=list)  # of its squared norm, for each of `modules`
    note: str | None = None  # if it is negligible, or drowns or opposes the others


@dataclass(frozen=True)
class ModuleCourse:
    """How one module fared at each of `Course.steps`. None: absent or not finite."""

    module: str
    gradient_norms: list[float | None]
    update_ratios: list[float | None]  # the norm of the update over that of the weights
    has_ended: bool = False  # its optimizer is gone, as after one model of a sweep


@dataclass(frozen=True)
class Course:
    """A guarded run from its first step to its last, at a bounded number of steps."""

    steps: list[int]
    modules: list[ModuleCourse]


@dataclass(frozen=True)
class Restored:
    """A file that the script changed before gradproof stopped it, and that was put back."""

    path: str
    kept_at: str | None = None  # where the short run's version is; None if it deleted the file


@dataclass(frozen=True)
class GradientPath:
    """The lines through which the gradient reaches a parameter, or up to where it stops."""

    parameter: str
    reached: bool
    lines: list[Related]

    def __str__(self) -> str:
        from gradproof.report import formats

        return formats.path_text(self)


class GradientError(AssertionError):
    """Raised by `Report.raise_for_findings`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


@dataclass(frozen=True, repr=False)
class Report:
    """The verdict on a watched run."""

    steps: int = 0
    backward_calls: int = 0
    findings: list[Finding] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    unobserved: list[str] = field(default_factory=list)
    deliberate_stops: int = 0  # lines whose stop-gradient was judged to be meant
    flow: list[Flow] = field(default_factory=list)
    script_error: str | None = None  # the script's own traceback
    internal_error: str | None = None  # why gradproof stopped watching
    incomplete: str | None = None  # why the training was not seen, or how it was broken off
    left_out: list[str] = field(default_factory=list)  # what the verdict does not cover
    restored: list[Restored] = field(default_factory=list)
    not_restored: list[str] = field(default_factory=list)  # each names a file, and says why
    terms: list[Term] = field(default_factory=list)
    course: Course | None = None
    replicated: int = 0  # parameters that were compared between ranks, and agree
    learning: Learning | None = None
    dependence: Dependence | None = None

    @property
    def schema(self) -> int:
        return SCHEMA

    @property
    def status(self) -> Status:
        if self.internal_error is not None:
            return "internal-error"
        if any(finding.fails for finding in self.findings):
            return "findings"
        if self.script_error is not None:
            return "script-failed"
        if self.incomplete is not None:
            return "incomplete"
        return "clean" if self.steps or self.backward_calls else "nothing-watched"

    @property
    def verdict(self) -> Verdict:
        """The word that begins the verdict's line. `check` has the status `clean`."""
        if self.status == "clean" and any(finding.needs_check for finding in self.findings):
            return "check"
        return _VERDICTS[self.status]

    def path(self, name: str) -> GradientPath:
        """The lines through which the gradient reaches parameter `name`, or where it stops."""
        for parameter in self.parameters:
            if parameter.name == name:
                arrives = parameter.reached and parameter.state != "starved"
                return GradientPath(name, arrives, parameter.path)
        close = difflib.get_close_matches(name, [p.name for p in self.parameters], cutoff=0.4)
        hint = f"; did you mean {', '.join(map(repr, close))}?" if close else ""
        raise ValueError(f"name: no parameter is called {name!r}{hint}")

    def raise_for_findings(self) -> None:
        """Raise `GradientError` if there is an error or a warning."""
        if any(finding.fails for finding in self.findings):
            raise GradientError(self)

    def __repr__(self) -> str:
        from gradproof.report import formats

        return formats.text(self)

    def _repr_html_(self) -> str:
        from gradproof.report import formats

        return formats.html_fragment(self)
