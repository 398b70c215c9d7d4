"""The short cut for usual operations records what the general path does."""

import runpy
from pathlib import Path

import pytest

import gradproof
from gradproof.capture.forward import fast_path

SCRIPTS = sorted((Path(__file__).parents[1] / "corpus" / "starter" / "healthy").glob("*.py"))


def recorded(script):
    with gradproof.watch(steps=3) as watcher:
        runpy.run_path(str(script), run_name="__main__")
    return [
        (v.op, v.site.location, v.scalar, v.depth, len(v.inputs), len(v.cuts), len(v.broadcasts))
        for backward in watcher._trace.backwards
        for v in backward.values
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_both_paths_record_the_same(script, monkeypatch):
    short = recorded(script)
    monkeypatch.setattr(fast_path, "record", lambda *call: False)
    assert short and short == recorded(script)
