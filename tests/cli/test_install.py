"""The package as a user gets it: built, and installed far from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from shell import fresh

PROJECT = Path(__file__).parents[2]


def pip(*arguments):
    """Pip may use nothing but what is here, so torch is not fetched again."""
    result = fresh("-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation")
    assert result.code == 0, result.err


def wheel(folder):
    pip("wheel", PROJECT, "--wheel-dir", folder)
    return next(folder.glob("gradproof-*.whl"))


def git_url(folder):
    clone = folder / "repository"
    shutil.copytree(PROJECT / "src", clone / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, clone)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run(["git", *step], cwd=clone, check=True, capture_output=True)
    pip("wheel", f"git+{clone.as_uri()}", "--wheel-dir", folder)
    return next(folder.glob("gradproof-*.whl"))


@pytest.mark.parametrize("build", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_the_demo_the_html_report_and_compare_work_once_installed(tmp_path, build):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    pip("--python", home / "bin/python", "install", build(tmp_path))
    # This lends our dependencies. Their .pth files are not read, so the checkout is out of sight.
    (packages,) = home.glob(f"lib/python{sys.version_info[0]}.*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "gradproof/py.typed").exists()

    command = [home / "bin/gradproof", "demo", "-o", "report.html"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "failed: found 1 error" in done.stderr
    assert "ok: the gradient flows to all 8 parameters" in done.stderr
    page = (tmp_path / "report.html").read_text()
    assert "faulty.py:16" in page
    assert "gp-box gp-cut" in page

    (script,) = packages.glob("gradproof/**/fixed.py")
    command = [home / "bin/gradproof", "compare", script, script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "identical" in done.stdout + done.stderr, done.stderr
