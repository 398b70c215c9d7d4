"""The terms of the loss against the modules that they reach."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradproof.report import module_groups, wording
from gradproof.report.excerpt import excerpt
from gradproof.report.model import Report, Term

_LONGEST_CODE = 40
_GROUPS_IN_A_SENTENCE = 8


@dataclass(frozen=True)
class Reach:
    """How far one term gets into one group of modules."""

    group: module_groups.Group
    reached: int  # modules
    share: float | None  # of the term's squared gradient norm

    @property
    def is_partial(self) -> bool:
        return 0 < self.reached < len(self.group.modules)

    @property
    def extent(self) -> str:
        return f"{self.reached:,} of {len(self.group.modules):,}"

    @property
    def percent(self) -> str:
        if self.share is None:
            return ""
        return "<1%" if 0 < self.share < 0.01 else f"{self.share:.0%}"

    def __str__(self) -> str:
        extent = f"({self.extent})" if self.is_partial else ""
        return " ".join(filter(None, (self.group.label, extent, self.percent)))


def matrix(report: Report, limit: int) -> list[list[Reach]]:
    """For each term, its reach into the same groups, of which there are at most `limit`."""
    reaching: dict[str, frozenset[int]] = {
        p.module: frozenset() for p in report.parameters if p.state not in ("frozen", "idle")
    }
    for index, term in enumerate(report.terms):
        for name in term.modules:
            reaching[name] = reaching.get(name, frozenset()) | {index}
    groups = module_groups.fold_to_fit(
        reaching, limit // 2, limit, lambda name: len(reaching[name]) < len(report.terms)
    )
    return [_reaches(term, groups) for term in report.terms]


def _reaches(term: Term, groups: list[module_groups.Group]) -> list[Reach]:
    reached = set(term.modules)
    shares = dict(zip(term.modules, term.shares, strict=False))
    is_measured = bool(shares) and all(map(math.isfinite, term.shares))
    return [
        Reach(
            group,
            len(reached.intersection(group.modules)),
            sum(shares.get(name, 0) for name in group.modules) if is_measured else None,
        )
        for group in groups
    ]


def code(term: Term) -> str:
    """The term as it is written, on one short line."""
    marked = (text for line in excerpt(term.location) for text, mark in line.parts if mark)
    text = " ".join(" ".join(marked).split())
    return text if len(text) <= _LONGEST_CODE else text[: _LONGEST_CODE - 3] + "..."


def measures(term: Term) -> dict[str, str]:
    """Its numbers by their names, with "-" for what was not measured."""
    return {
        "value": wording.figure(term.value, ".4g"),
        "gradient": wording.size(term.gradient_norm),
        "cosine": wording.figure(term.cosine, "+z.2f"),
    }


def is_measured(report: Report) -> bool:
    return any(set(measures(term).values()) != {"-"} for term in report.terms)


def descriptions(report: Report) -> list[tuple[Term, str, str]]:
    """Each term, the words for what it reaches, and those for its numbers if it has any."""
    return [
        (
            term,
            _reach_in_words(reaches),
            ", ".join(f"{name} {text}" for name, text in measures(term).items() if text != "-"),
        )
        for term, reaches in zip(report.terms, matrix(report, _GROUPS_IN_A_SENTENCE), strict=True)
    ]


def sentences(report: Report) -> list[str]:
    """One line for each term."""
    return [
        "; ".join(
            filter(None, (f"{term.location}: term `{code(term)}` {reach}", numbers, term.note))
        )
        for term, reach, numbers in descriptions(report)
    ]


def _reach_in_words(reaches: list[Reach]) -> str:
    if len(reaches) > 3 and all(r.reached and not r.is_partial and not r.percent for r in reaches):
        return "reaches every module that trains"
    return "reaches " + (", ".join(str(r) for r in reaches if r.reached) or "no parameter")
