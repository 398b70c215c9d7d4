"""A saved report whose findings are known, and so do not fail a run."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from gradproof.report import Finding, json_file
from gradproof.report.paths import pure_path

_KNOWN = "it is in the baseline"
_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/]")


@dataclass(frozen=True)
class Baseline:
    """A finding is known by its rule, its file and its code, but not by its line's number."""

    file: Path
    findings: list[Finding]
    root: str  # the working directory of the saved run
    folders: list[str]  # those that may stand for it here: a checkout can be anywhere

    @classmethod
    def read(cls, file: Path, *folders: Path) -> Baseline:
        try:
            report, root = json_file.loads(file.read_bytes())
        except OSError as error:
            raise ValueError(f"cannot read {file}: {error.strerror}") from None
        except json_file.UnreadableReport as error:
            raise ValueError(f"cannot use {file}: {error}") from None
        known = [f for f in report.findings if f.is_shown or _KNOWN in f.details]
        here = [os.path.realpath(folder) for folder in (*folders, Path(), file.parent)]
        return cls(file.absolute(), known, root, [root, *here])

    def excuse(self, findings: list[Finding]) -> list[Finding]:
        """The known ones become notes. Each saved finding excuses one."""
        left = Counter((_identity(f), _name(f.location.file, self.root)) for f in self.findings)
        saved = {(_identity(f), *f.parameters) for f in self.findings}
        excused = list(findings)

        def priority(index: int) -> tuple[bool, bool]:
            finding = findings[index]
            return finding.is_shown, (_identity(finding), *finding.parameters) not in saved

        for index in sorted(range(len(findings)), key=priority):
            finding = findings[index]
            keys = [(_identity(finding), _name(finding.location.file, f)) for f in self.folders]
            key = next((key for key in keys if left[key]), None)
            if key and (finding.is_shown or _KNOWN in finding.details):
                left[key] -= 1
                details = list(dict.fromkeys([*finding.details, _KNOWN]))
                excused[index] = replace(
                    finding, severity="note", needs_check=False, details=details
                )
        return sorted(excused, key=lambda finding: finding.sort_key)


def _identity(finding: Finding) -> tuple[str, str]:
    """The rule, and the code up to the end of the span: a comment or a reformat changes nothing."""
    where = finding.location
    *lines, last = where.source.split("\n")
    return finding.rule, re.sub(r"\s", "", "".join([*lines, last[: where.end_column - 1]]))


def _name(file: str, root: str) -> str:
    """The file's path from `root`, or from the folder in which libraries are installed."""
    if _INSTALLED.match(file):
        return _INSTALLED.sub("", file).replace("\\", "/")
    parts, base = pure_path(re.sub(r":cell \d+$", "", file)).parts, pure_path(root).parts
    shared = len(os.path.commonprefix([parts, base]))
    return "/".join([".."] * (len(base) - shared) + list(parts[shared:]))
