"""Prints docs/rules.md, from the rules' docstrings."""

from gradproof.analysis.rules import RULES

INTRODUCTION = """\
# Rules

<!-- Written by `make docs` from the docstrings in src/gradproof/checks/. -->

`gradproof rule NAME` prints the same text. `# gradproof: ignore[NAME]` on a line silences the rule
there. [Detection](detection.md) has the figures, and what no rule can tell.

| Severity | Meaning |
|---|---|
| error | Observed damage: something that is meant to train can't, a gradient is wrong or not finite, or backward raised |
| warning | Strong evidence of an accident, though everything still gets some gradient |
| note | Can't be told from a deliberate pattern. Listed with `--verbose`; never fails a run |
"""  # noqa: E501


def page():
    rules = sorted(RULES.values(), key=lambda rule: rule.name)
    rows = "".join(f"| [`{rule.name}`](#{rule.name}) | {rule.summary} |\n" for rule in rules)
    sections = "".join(f"\n## {rule.name}\n\n{rule.doc}\n" for rule in rules)
    return f"{INTRODUCTION}\n| Rule | Finds |\n|---|---|\n{rows}{sections}"


if __name__ == "__main__":
    print(page(), end="")
