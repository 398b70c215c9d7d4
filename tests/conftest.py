import gc
import os
import sys
from collections import Counter

import pytest
from shell import Result

from gradproof.cli import main

# Tests run side by side, and bit-for-bit comparisons need a fixed order of summation.
os.environ["OMP_NUM_THREADS"] = "1"


# Most tests in these folders start processes, or compile.
COSTLY = {"analysis", "comparing", "compatibility", "integrations", "numeric", "ranks", "runner"}
modules_frozen = 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """There, `make test` runs every third case of a test, or every sixth if there are over 90."""
    cases = Counter((item.path, item.originalname) for item in items)
    seen, on_device = Counter(), config.getoption("--simdevice")
    for item in items:
        is_costly = (
            on_device or item.path.parent.name in COSTLY or item.get_closest_marker("costly")
        )
        if is_costly and not item.get_closest_marker("slow"):
            key = item.path, item.originalname
            if seen[key] % (6 if cases[key] > 90 else 3):
                item.add_marker(pytest.mark.slow)
            seen[key] += 1


def pytest_runtest_setup(item):
    """Collections and forks are far quicker when they pass over the libraries' objects."""
    global modules_frozen
    if len(sys.modules) > modules_frozen + 100:
        modules_frozen = len(sys.modules)
        gc.collect()
        gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--simdevice", action="store_true", help="make tensors on a simulated GPU")


def pytest_configure(config):
    if config.getoption("--simdevice"):
        import simdevice
        import torch

        simdevice.like_cuda()
        torch.set_default_device("sim")


@pytest.fixture
def device(request):
    if not request.config.getoption("--simdevice"):
        pytest.skip("test_device.py runs this in a process of its own, with --simdevice")
    return sys.modules["simdevice"]


@pytest.fixture
def jit():
    import torch

    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "COLUMNS", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate remembers that it ran as one process, and forked ranks would inherit that."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Call the command in this process, in an empty folder. For those that run no script."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code
        return Result(code, *capfd.readouterr())

    return call
