"""`[tool.gradproof]` in pyproject.toml, and what those settings do to a report."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gradproof.baseline import Baseline
from gradproof.report import Finding, Report

DEFAULT_STEPS = 10

_KEYS = ("select", "ignore", "per-file-ignores", "steps", "untrained", "baseline")


class SettingsError(ValueError):
    """A setting or a flag that cannot be used."""


@dataclass(frozen=True)
class Settings:
    select: frozenset[str] | None = None  # None selects every rule
    ignore: frozenset[str] = frozenset()
    per_file_ignores: Mapping[str, frozenset[str]] = field(default_factory=dict)
    steps: int | None = None
    untrained: tuple[str, ...] = ()
    folder: Path = Path()  # file patterns count from here
    baseline: Baseline | None = None

    def with_flags(
        self, select: list[str] | None = None, ignore: list[str] | None = None
    ) -> Settings:
        """As in ruff, `--select` starts afresh and `--ignore` takes away from what is left."""
        chosen = self
        if select is not None:
            chosen = replace(self, select=rule_names(select, "--select"), ignore=frozenset())
        return replace(chosen, ignore=chosen.ignore | rule_names(ignore or [], "--ignore"))

    def with_baseline(self, file: str | None, flag: str, *folders: Path) -> Settings:
        if file is None:
            return self
        try:
            return replace(self, baseline=Baseline.read(Path(file), self.folder, *folders))
        except ValueError as error:
            raise SettingsError(f"{flag}: {error}") from None

    def with_every_rule(self) -> Settings:
        return replace(self, select=None, ignore=frozenset(), per_file_ignores={})

    def apply(self, report: Report) -> Report:
        """The report without the findings that the user has ruled out."""
        parameters = [
            replace(p, state="idle", reached=False)
            if p.state == "starved" and self._is_untrained(p.name)
            else p
            for p in report.parameters
        ]
        findings = [finding for finding in report.findings if self.keeps(finding)]
        if self.baseline is not None:
            findings = self.baseline.excuse(findings)
        return replace(report, findings=findings, parameters=parameters)

    def keeps(self, finding: Finding) -> bool:
        rule = finding.rule
        if rule in self.ignore or (self.select is not None and rule not in self.select):
            return False
        for pattern, rules in self.per_file_ignores.items():
            if rule in rules and self._is_file(finding.location.file, pattern):
                return False
        if not (finding.parameters and all(map(self._is_untrained, finding.parameters))):
            return True
        from gradproof.analysis.rules import RULES

        # A wrong gradient is wrong whoever gets it.
        return not (rule in RULES and RULES[rule].traits.not_training)

    def _is_file(self, file: str, pattern: str) -> bool:
        path = Path(file)
        names = [path.name, path.as_posix()]
        for spelling in (path, path.resolve()):
            if spelling.is_relative_to(self.folder):
                inside = spelling.relative_to(self.folder)
                names += [part.as_posix() for part in (inside, *inside.parents[:-1])]
        pattern = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
        patterns = (pattern, pattern.replace("**/", ""))  # "**/" also stands for no folder at all
        return any(fnmatchcase(name, p) for name in names for p in patterns)

    def _is_untrained(self, name: str) -> bool:
        return any(
            name == p or fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in self.untrained
        )


def load(*starts: Path) -> Settings:
    """The nearest `[tool.gradproof]` at or above the first of `starts` that has one."""
    for start in starts or (Path(),):
        folder = start.resolve()
        for file in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
            try:
                if (table := _table(file)) is not None:
                    return _settings(table, file.parent)
            except (OSError, ValueError) as error:
                raise SettingsError(f"{file}: {error}") from None
    return Settings()


def rule_names(names: Iterable[str], where: str) -> frozenset[str]:
    names = frozenset(names)
    if not names:
        return names
    from gradproof.analysis.rules import RULES

    for name in sorted(names - {"ALL", *RULES}):
        raise SettingsError(f"{where}: there is no rule {name!r}; {suggestion(name, RULES)}")
    return frozenset(RULES) if "ALL" in names else names


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def _table(file: Path) -> Any:
    if not file.is_file():
        return None
    content = file.read_bytes()
    if b"gradproof" not in content.replace(b"\0", b""):
        return None  # somebody else's file is not ours to find fault with
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8, as TOML requires; save it as UTF-8") from None
    tools = tomllib.loads(text).get("tool")
    return tools.get("gradproof") if isinstance(tools, dict) else None


def _settings(table: Any, folder: Path) -> Settings:
    if not isinstance(table, dict):
        raise ValueError("tool.gradproof must be a table")
    for key in table:
        if key not in _KEYS:
            raise ValueError(f"[tool.gradproof] has no setting {key!r}; {suggestion(key, _KEYS)}")
    steps = table.get("steps")
    if steps is not None and (type(steps) is not int or steps < 1):
        raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}")
    per_file = table.get("per-file-ignores", {})
    if not isinstance(per_file, dict):
        raise ValueError('per-file-ignores must be a table, such as {"old/*.py" = ["broadcast"]}')

    baseline = table.get("baseline")
    if not isinstance(baseline, str | None):
        raise ValueError(f"baseline must be the name of a JSON report, not {baseline!r}")

    def rules(value: Any, key: str) -> frozenset[str]:
        return rule_names(_strings(value, key), key)

    return Settings(
        select=rules(table["select"], "select") if "select" in table else None,
        ignore=rules(table.get("ignore", []), "ignore"),
        per_file_ignores={p: rules(v, f'per-file-ignores."{p}"') for p, v in per_file.items()},
        steps=steps,
        untrained=tuple(_strings(table.get("untrained", []), "untrained")),
        folder=folder,
    ).with_baseline(baseline and str(folder / baseline), "baseline")


def _strings(value: Any, key: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"{key} must be a list of strings, not {value!r}")
    return value
