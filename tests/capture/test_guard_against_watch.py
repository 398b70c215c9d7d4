"""With faults at random steps, `guard()` finds what `watch()` finds over the same run."""

import contextlib
import random

import pytest
import torch
from late_faults import LINES, UNSEEN, Run

import gradproof


def found(context, *arguments, steps):
    with contextlib.suppress(RuntimeError), torch.enable_grad(), context() as watched:
        Run(*arguments).train(steps)
    assert watched.report.internal_error is None, watched.report.internal_error
    return [
        (f.rule, f.severity, f.location.line, f.step) for f in watched.report.findings if f.is_shown
    ]


def both(fault, seed):
    choose = random.Random(f"{fault} {seed}")
    at, lengths = choose.randrange(2, 50), choose.sample(range(2, 7), choose.randint(1, 3))
    contexts = gradproof.guard, gradproof.watch
    return [found(context, fault, at, lengths, steps=at + 40) for context in contexts]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
@pytest.mark.parametrize("fault", [None, *sorted(LINES.keys() - UNSEEN)])
@pytest.mark.costly
def test_the_findings_are_the_same(fault, seed):
    guarded, watched = both(fault, seed)
    if fault == "grad mode":  # the run ends at once, so the cut is seen only in a recorded step
        assert guarded[0][0] in ("autograd-error", "graph-cut") and watched[0][0] == "graph-cut"
        guarded, watched = ([each[1:] for each in side] for side in (guarded, watched))
    if fault in ("cleared", "uncleared") and watched[0][3] <= 11:  # docs/guard.md has this limit
        guarded, watched = ([each[::2] for each in side] for side in (guarded, watched))
    assert guarded == watched and bool(watched) == bool(fault)


@pytest.mark.parametrize("fault", sorted(UNSEEN))
def test_the_kinds_that_the_manual_says_only_watching_finds(fault):
    guarded, watched = (found(c, fault, 40, steps=60) for c in (gradproof.guard, gradproof.watch))
    assert guarded == [] and [line for _, _, line, _ in watched] == [LINES[fault]]


@pytest.mark.parametrize("at", [9, 10])
def test_a_layer_that_is_frozen_as_the_first_steps_end_is_named_once(at):
    assert found(gradproof.watch, "frozen", at, steps=10) == []  # it may be thawed next
    assert found(gradproof.guard, "frozen", at, steps=30) == [
        ("no-update", "note", LINES["frozen"], at)
    ]
