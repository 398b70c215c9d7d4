"""The short cut for usual operations records what the general path does."""

import runpy
from pathlib import Path

import pytest

import gradproof
from gradproof.capture.forward import fast_path

SCRIPTS = sorted((Path(__file__).parents[1] / "corpus" / "starter" / "healthy").glob("*.py"))
SEQUENCES = """
import torch
cell, gate = torch.nn.LSTMCell(3, 4), torch.nn.Linear(8, 1)
state = None
for frame in torch.randn(3, 2, 3):
    state = cell(frame, state)
    left, right = torch.cat([state[0], state[1].detach()], 1)[..., :8].split(4, dim=1)
    score = gate(torch.hstack((right, left))).softmax(1)
torch.stack(torch.broadcast_tensors(score, left)).square().mean().backward()
"""


def recorded(script):
    with gradproof.watch(steps=3) as watcher:
        runpy.run_path(str(script), run_name="__main__")
    return [
        (v.op, v.site.location, v.scalar, v.depth, v.constant_by_shape)
        + ([source.op for source in v.inputs], len(v.cuts), len(v.broadcasts))
        for backward in watcher.trace.backwards
        for v in backward.values
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", [*SCRIPTS, None], ids=lambda s: s.stem if s else "sequences")
def test_both_paths_record_the_same(script, monkeypatch, tmp_path):
    if script is None:
        (script := tmp_path / "train.py").write_text(SEQUENCES)
    short = recorded(script)
    monkeypatch.setattr(fast_path, "record", lambda *call: False)
    assert short and short == recorded(script)
