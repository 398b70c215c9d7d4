"""A private API that is missing becomes a named blind spot: no crash, and no false "clean"."""

import importlib
import multiprocessing
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import scripts
import torch
from compatibility.harness import Net, assert_invisible, fit, seeded

from gradproof._torch import private

PROBED = re.findall(r'_probe\(\s*"([^"]+)"', Path(private.__file__).read_text())


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def train(fault):
    model = Net(fault)
    return fit(model, lambda x: Triple.apply(model(x)))


def watch_without(path):
    """Import the checker afresh while `path` is hidden. PyTorch itself needs it back afterwards."""
    for name in [name for name in sys.modules if name.startswith("gradproof")]:
        del sys.modules[name]
    owner, _, name = path.rpartition(".")
    with mock.patch.object(private.lookup(owner) if owner else torch, name, None, create=True):
        importlib.import_module("gradproof._torch.private")
    found = []
    for fault in (False, True):
        expected = seeded(train, fault)
        with importlib.import_module("gradproof").watch() as watched:
            torch.testing.assert_close(seeded(train, fault), expected, rtol=0, atol=0)
        found.append((watched.report.status, watched.report.unobserved))
    return found


def test_this_pytorch_has_them_all():
    assert len(PROBED) > 10
    assert private.MISSING == []


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("path", PROBED)
def test_a_missing_api_is_named(path):
    scripts.warm_up()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        results = pool.apply_async(watch_without, (path,)).get(60)
    statuses = [status for status, _ in results]
    assert statuses in (["clean", "findings"], ["nothing-watched"] * 2)
    assert all(any(f"torch.{path})" in blind for blind in blinds) for _, blinds in results)


@pytest.mark.parametrize("name", ["COMPILER_CHOICE", "COMPILER_SWITCH"])
def test_a_missing_compiler_hook_is_named(name, monkeypatch):
    def compiled():
        torch.compiler.reset()
        model = Net()
        return fit(model, torch.compile(model, backend="eager", fullgraph=True))

    monkeypatch.setattr(private, name, "renamed")
    assert any("has no renamed" in blind for blind in assert_invisible(compiled).unobserved)
