"""A verdict rests on what a script does: the same script in other words gets the same one."""

import ast
import random
from pathlib import Path

import pytest
import rewrites
import scripts

CORPUS = Path(__file__).parents[1] / "corpus"
NAMES = sorted(path.relative_to(CORPUS).as_posix() for path in CORPUS.glob("*/*/*.py"))
QUICK = random.Random(0).sample([n for n in NAMES if n.startswith(("starter", "twins"))], 8)


def verdict(folder, name, text, statement_lines):
    """The status, and each error and warning with the statement that it blames."""
    folder.mkdir()
    (folder / name).write_text(text)
    report = scripts.run_folder(folder, script=name)
    alarms = {
        (found["severity"], found["rule"], statement_lines[found["location"]["line"]])
        for found in scripts.alarms(report)
    }
    return report["status"], alarms


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_a_rewritten_script_gets_the_same_verdict(name, tmp_path):
    text, rng = (CORPUS / name).read_text(), random.Random(name)
    expected = verdict(tmp_path / "a", "train.py", text, rewrites.statement_lines(ast.parse(text)))
    new_text, origins = rewrites.rewrite(text, rng, rewrites.REWRITES)
    file_name = rng.choice(rewrites.FILE_NAMES)
    assert verdict(tmp_path / "b", file_name, new_text, origins) == expected, new_text
