import os
import re

import pytest
from shell import forked, fresh

TESTS = """\
import unittest

import pytest
import torch


def train(cut):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        hidden = model[0](torch.randn(4, 3))
        if cut:
            hidden = torch.tensor(hidden.tolist())
        optimizer.zero_grad()
        model[1](hidden).square().mean().backward()
        optimizer.step()


def test_healthy(): train(False)
def test_broken(): train(True)
def test_no_training(): assert torch.ones(2).sum() == 2
def test_no_optimizer(): torch.nn.Linear(3, 1)(torch.ones(3)).sum().backward()
def test_own_failure(): train(True); assert 1 == 2

@pytest.mark.gradproof
def test_on(): train(True)

@pytest.mark.gradproof(False)
class TestOff:
    def test_off(self): train(True)

    @pytest.mark.gradproof(enabled=True)
    def test_on_again(self): train(True)

@pytest.mark.xfail(strict=False)
def test_known(): train(True)

def test_skips(): train(True); pytest.skip()

@pytest.mark.gradproof(enable=False)
def test_misspelt(): pass

class Case(unittest.TestCase):
    def test_unittest(self): train(True)
    def test_unittest_fails(self): train(True); self.assertEqual(3, 4)
"""
FLAGS = [
    "-rA",
    "-q",
    "--strict-markers",
    "-p",
    "gradproof.integrations.pytest_plugin",
    "-p",
    "xdist.plugin",
]
WATCHED = {
    "test_broken",
    "test_own_failure",
    "test_on",
    "test_on_again",
    "test_unittest",
    "test_unittest_fails",
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --disable-plugin-autoload")
    return tmp_path


def outcomes(result, kind):
    return set(re.findall(rf"^{kind} \S+::(\w+)", result.out, re.MULTILINE))


@pytest.mark.parametrize("workers", ["0", "1"])
def test_the_flag_fails_the_tests_that_have_findings(project, workers):
    result = forked("pytest", *FLAGS, "--gradproof", "-n", workers, cwd=project)
    assert outcomes(result, "FAILED") == WATCHED, result.out
    passed = {"test_healthy", "test_no_training", "test_no_optimizer", "test_off"}
    assert outcomes(result, "PASSED") == passed
    assert outcomes(result, "XFAIL") == {"test_known"}
    assert outcomes(result, "ERROR") == {"test_misspelt"}
    assert "--> test_it.py:13:" in result.out
    failures = re.split(r"^_+ \S+ _+$", result.out, flags=re.MULTILINE)
    for own in ("assert 1 == 2", "3 != 4"):
        failure = next(text for text in failures if own in text)
        assert re.search(r"Captured gradproof call -+\nerror\[graph-cut", failure)


def test_without_the_flag_only_marked_tests_are_watched(project):
    result = forked("pytest", *FLAGS, cwd=project)
    assert outcomes(result, "FAILED") == {
        "test_own_failure",
        "test_unittest_fails",
        "test_on",
        "test_on_again",
    }


def test_settings_apply_and_a_mistake_in_them_stops_the_run(project):
    settings = project / "pyproject.toml"
    settings.write_text('[tool.gradproof.per-file-ignores]\n"test_*.py" = ["graph-cut"]')
    assert forked("pytest", *FLAGS, "--gradproof", "-k", "broken", cwd=project).code == 0
    settings.write_text("[tool.gradproof]\nignor = []")
    code, _, err = forked("pytest", *FLAGS, "--gradproof", cwd=project)
    assert code == pytest.ExitCode.USAGE_ERROR
    assert "did you mean 'ignore'?" in err


@pytest.mark.slow
@pytest.mark.parametrize("old", ["pytest==6.2.5 pluggy==0.13.1", "pytest==7.4.4 pluggy==1.0.0"])
def test_an_old_pytest_and_pluggy(tmp_path, old):
    (tmp_path / "test_it.py").write_text(TESTS)
    if fresh("-m", "pip", "install", "--target", tmp_path / "old", *old.split()).code:
        pytest.skip(f"pip could not install {old}")
    path = os.pathsep.join([str(tmp_path / "old"), os.environ.get("PYTHONPATH", "")])
    flags = ["-rA", "-p", "gradproof.integrations.pytest_plugin", "--gradproof", "test_it.py"]
    result = fresh(
        "-m", "pytest", *flags, cwd=tmp_path, PYTHONPATH=path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    assert f"pluggy-{old.rpartition('=')[2]}" in result.out
    assert outcomes(result, "FAILED") == WATCHED, result.out
    assert outcomes(result, "XFAIL") == {"test_known"}


def test_the_installed_plugin_imports_nothing_when_off(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    loaded = {m for m in sys.modules if m.startswith(('gradproof', 'torch'))}\n"
        "    plugin = {'gradproof.integrations', 'gradproof.integrations.pytest_plugin'}\n"
        "    assert loaded == {'gradproof', 'gradproof._version', *plugin}\n"
    )
    result = fresh("-m", "pytest", cwd=tmp_path)
    assert result.code == 0, result.out
