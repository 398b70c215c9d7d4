"""Chooses causes over their effects, among the claims that the user has not ruled out."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from dataclasses import replace

from gradproof import plugins
from gradproof.analysis.claims import EVERYTHING, Claim, Damage, parameters_that
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.analysis.rules import RULES, Rule
from gradproof.report import Finding
from gradproof.source import syntax
from gradproof.trace.training import union

_IGNORE = re.compile(r"#\s*gradproof:\s*ignore(?:\[([^\]]*)\]|(?![\w\[]))")
_OF_SOME_STEPS = [rule.name for rule in RULES.values() if not rule.traits.of_whole_run]


def choose(
    analysis: Analysis, keeps: Callable[[Finding], bool], rules: Container[str] = _OF_SOME_STEPS
) -> list[tuple[Claim, Finding]]:
    """What to report, gravest first. A parameter is accounted for by the first rule that can."""
    claims = [c for rule in RULES.values() if rule.name in rules for c in _claims(analysis, rule)]
    claims += _unexplained(analysis, claims) if rules is _OF_SOME_STEPS else []
    explained, chosen = 0, []
    for claim in sorted(claims, key=_weight):
        if not claim.stands_alone:
            harmed = claim.leaves or claim.explains
            if explained == EVERYTHING or (harmed and not harmed & ~explained):
                continue
            claim.leaves &= ~explained
        finding = _finding(analysis, claim)
        if keeps(finding):
            explained |= claim.explains | (claim.leaves if _accounts_for_them(claim) else 0)
            # A comment says that the cause is meant, and then so are its effects.
            chosen += [] if is_ignored(finding) else [(claim, _with_edits(claim, finding))]
    chosen.sort(key=lambda pair: pair[1].sort_key)
    return _one_per_line(chosen)


def _claims(analysis: Analysis, rule: Rule) -> list[Claim]:
    """A rule that raises is listed as not seen, and the other rules go on."""
    try:
        claims = [replace(claim, rule=claim.rule or rule.name) for claim in rule.find(analysis)]
    except Exception as error:
        analysis.trace.note_failure(f"the rule {rule.name}", error)
        return []
    for claim in claims if rule.traits.not_training else ():
        if claim.damage is Damage.NONE and claim.leaves & analysis.not_training and claim.verb:
            claim.damage, claim.excuse = Damage.PARTIAL, "correct programs do this too"
    return claims


def _unexplained(analysis: Analysis, claims: list[Claim]) -> list[Claim]:
    """What doesn't train is never passed over, even if no rule knows why."""
    shown = [claim for claim in claims if claim.severity != "note" or claim.needs_check]
    leaves = analysis.not_training & ~union(claim.leaves | claim.explains for claim in shown)
    holders = [each for each in analysis.stepped if each.leaves & (leaves | analysis.masters)]
    if (
        not (leaves and holders)
        or any(claim.severity != "note" for claim in claims)
        or analysis.trace.crash
    ):
        return []
    where = at(holders[0].made or holders[0].latest.site)
    claim = Claim(Damage.PARTIAL, where, "not train", "the optimizer holds them", "", verb="do")
    claim.leaves, claim.rule = leaves, "unused-parameter"
    claim.excuse = "an optimizer may be given more than it should train"
    return [claim]


def _weight(claim: Claim) -> int:
    return 0 if claim.severity != "note" else 1 if claim.needs_check else 2


def _accounts_for_them(claim: Claim) -> bool:
    return claim.severity == "error" and not claim.stands_alone


def _finding(analysis: Analysis, claim: Claim) -> Finding:
    subject = f"{parameters_that(claim.leaves, claim.verb)} " if claim.verb else ""
    details = list(claim.details)
    if claim.excuse:
        details.append(f"may be meant: {claim.excuse}")
    if claim.needs_check:
        details.append(_how_to_declare(claim))
    return Finding(
        claim.rule,
        claim.severity,
        subject + claim.message,
        claim.fix,
        claim.location,
        analysis.names(claim.leaves),
        claim.related,
        claim.label,
        details,
        step=claim.step or analysis.trace.first_step,
        needs_check=claim.needs_check,
    )


def _with_edits(claim: Claim, finding: Finding) -> Finding:
    for module in plugins.modules("edits") if claim.repair and claim.severity != "note" else ():
        finding = module.add_to(finding, claim.repair)
    return finding


def _how_to_declare(claim: Claim) -> str:
    advice = f"if it is meant, add `# gradproof: ignore[{claim.rule}]` to this line"
    if claim.leaves and RULES[claim.rule].traits.not_training:
        advice += ", or list the parameters under `untrained` in [tool.gradproof]"
    return advice


def _one_per_line(chosen: list[tuple[Claim, Finding]]) -> list[tuple[Claim, Finding]]:
    """A second finding on a line is kept only if it is another fault, in another expression."""
    kept: list[tuple[Claim, Finding]] = []
    by_line: dict[tuple[str, int], list[Claim]] = {}
    for claim, finding in chosen:
        before = by_line.setdefault((claim.location.file, claim.location.line), [])
        if all(finding.fails and _are_apart(claim, other) for other in before):
            before.append(claim)
            kept.append((claim, finding))
    return kept


def _are_apart(one: Claim, other: Claim) -> bool:
    first, second = sorted((one.location, other.location), key=lambda where: where.column)
    is_before = first.end_line == first.line and first.end_column <= second.column
    return is_before and one.rule != other.rule and not one.leaves & other.leaves


def is_ignored(finding: Finding) -> bool:
    where = finding.location
    return any(
        match[1] is None or finding.rule in map(str.strip, match[1].split(","))
        for comment in syntax.comments_on(where.file, where.line)
        for match in _IGNORE.finditer(comment)
    )
