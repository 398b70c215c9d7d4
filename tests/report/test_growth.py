"""Rendering grows no faster than the model. Work is counted in calls, which do not vary."""

import cProfile
import itertools
import pstats

import pytest
from samples import ROOT, at, finding, layer

from gradproof.report import LOSS, Course, Flow, ModuleCourse, Report, Term, formats


def large_report(pattern, count):
    """A chain of modules, cut in the middle, with terms and a course."""
    names, half, cut = [pattern.format(n) for n in range(count)], count // 2, finding()
    states = ["starved"] * half + ["updated"] * half
    return Report(
        steps=2,
        findings=[cut],
        parameters=[p for pair in zip(names, states, strict=True) for p in layer(*pair, steps=2)],
        flow=[
            Flow(a, b, cut.location if b == names[half] else None)
            for a, b in itertools.pairwise([*names, LOSS])
        ],
        terms=[Term(at("a + b", "a"), names[half:]), Term(at("a + b", "b"), names[-1:])],
        course=Course([1, 2], [ModuleCourse(name, [1.0, 1.0], [0.1, 0.1]) for name in names]),
    )


def calls(report, format):
    with cProfile.Profile() as profile:
        formats.document(report, format, ROOT)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("pattern", ["{}", "w{}", "layers.{}.fc"])
@pytest.mark.parametrize("format", ["full", "html", "sarif"])
@pytest.mark.costly
def test_ten_times_the_modules_take_about_ten_times_the_work(format, pattern):
    small, large = large_report(pattern, 100), large_report(pattern, 1000)
    formats.document(small, format, ROOT)  # imports, and compiles the templates
    assert calls(large, format) < 12 * calls(small, format)
