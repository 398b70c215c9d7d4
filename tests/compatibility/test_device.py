"""The path for accelerators, on a simulated one with real threads, streams and late copies."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import scripts

TESTS = Path(__file__).parents[1]
PRELUDE = "import simdevice, torch; simdevice.like_{}(); torch.set_default_device('sim'); "

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the device is built with g++")


def python(folder, *arguments):
    """In a new process, since the device has to exist before the first backward pass."""
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def report_on(folder, kind, *options):
    script = folder / "train.py"
    script.write_text(PRELUDE.format(kind) + script.read_text())
    done = python(folder, "-m", "gradproof", "run", "--output-format", "json", *options, script)
    return json.loads(done.stdout)


def sample():
    """The first faulty and the first healthy script of each set that leaves the device open."""
    folders = sorted(TESTS.glob("corpus/*/[fh]*[ty]"))
    free = ([f for f in each.glob("*.py") if '"cpu"' not in f.read_text()] for each in folders)
    return [min(files) for files in free if files]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("case", sample(), ids=lambda case: "/".join(case.parts[-3:]))
def test_a_script_gets_the_verdict_that_it_gets_on_a_cpu(case, kind, tmp_path):
    marks = scripts.copy_case(case, tmp_path)
    report = report_on(tmp_path, kind, *scripts.OPTIONS.get(case.parents[1].name, []))
    on_cpu, _ = scripts.run_case(case)
    assert scripts.outcome(report, marks) == scripts.outcome(on_cpu, marks), report


@pytest.mark.slow
def test_the_numeric_checks_need_no_float64(tmp_path):
    program = """
import gradproof
x = torch.randn(4, 8)
assert gradproof.verify(torch.tanh, x).verdict == "correct"
assert gradproof.compare(lambda x: x * 2, lambda x: x * 3, x).verdict == "different"
found = gradproof.influence(lambda x: x.cumsum(1), x, axis=1).map
assert found.tolist() == torch.ones(8, 8).tril().bool().tolist()
"""
    done = python(tmp_path, "-c", PRELUDE.format("mps") + program)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("which", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_tests_that_are_marked_for_a_device(which):
    done = python(
        TESTS, "-m", "pytest", "-q", "--simdevice", "-m", f"device and {which}", "capture"
    )
    assert done.returncode == 0, done.stdout[-4000:]
