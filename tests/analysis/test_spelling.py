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


NESTED = """
import torch
from torch import nn

def layer():
    return nn.Linear(4, 4)

def head():
    return layer()

def main(depth):
    if depth:
        return main(depth - 1)
    spare = layer()  # fault: unused-parameter
    used = head()
    optimizer = torch.optim.SGD([*spare.parameters(), *used.parameters()], lr=0.1)
    for _ in range(12):
        optimizer.zero_grad()
        used(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()

main({})
"""


@pytest.mark.parametrize("depth", range(9))
def test_an_unused_layer_is_blamed_on_its_line_at_any_depth_of_calls(depth):
    report, marks = scripts.run_text(NESTED.format(depth))
    assert scripts.outcome(report, marks) == "located", scripts.describe(report)


def test_rounding_is_named_although_the_model_is_gone_when_the_script_ends():
    report, _ = scripts.run_text("""
import torch

def main():
    gain = torch.nn.Parameter(torch.ones(16, dtype=torch.bfloat16))
    optimizer = torch.optim.Adam([gain], lr=1e-3)
    for _ in range(9):
        optimizer.zero_grad()
        (gain * torch.randn(16)).square().mean().backward()
        optimizer.step()

main()
""")
    assert ["round away in bfloat16" in found["message"] for found in report["findings"]] == [True]
