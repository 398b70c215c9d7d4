"""PyTorch's own tables of operations and modules, in a process of their own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("samples", "stride"), [(1, 5), pytest.param(4, 1, marks=pytest.mark.slow)]
)
def test_every_op_and_module_gives_the_same_bits_and_the_table_agrees(samples, stride):
    command = [sys.executable, Path(__file__).with_name("sweep.py"), str(samples), str(stride)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    for part, at_least in (("ops", 600), ("modules", 100), ("table", 150)):
        assert results[part]["wrong"] == {}
        assert results[part]["ran"] >= at_least * (1 if stride == 1 else 0.8 / stride)
