"""What a report says of the run as a whole: its coverage, its files, its terms and its course."""

import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from samples import (
    ROOT,
    at,
    broken,
    clean,
    finding,
    guarded,
    hostile_run,
    layer,
    transformer,
    with_terms,
)

import gradproof
from gradproof.report import (
    Course,
    ModuleCourse,
    Report,
    Restored,
    Term,
    course,
    formats,
    json_file,
    module_groups,
    wording,
)
from gradproof.report.terminal.screen import PLAIN, Screen

SHOWN = ("full", "concise", "html", "sarif", "github")


def shown(report, format="full", screen=PLAIN, **options):
    return formats.document(report, format, ROOT, screen, **options)


@pytest.mark.parametrize("format", SHOWN)
def test_every_format_tells_of_the_run(format):
    waiting = "Adam (made at Train.py:12) never stepped; --steps 500 would reach it"
    for report, words in [
        (broken(finding(step=40_000)), "began in step 40000"),
        (clean(incomplete="its thread crashed"), "o verdict, because its thread crashed"),
        (broken(incomplete="its thread crashed"), "ound 1 error, and its thread crashed"),
        (clean(left_out=[waiting]), f"to all 4 trainable parameters, but {waiting}"),
        (clean(left_out=["a", "b", "the third"]), "but a; and b; and 1 more left out"),
        (clean(left_out=["a", "b", "the third"]), "the third"),
        (clean(restored=[Restored(f"{ROOT}/best.pt", "/kept/best.pt")]), "/kept/best.pt"),
        (with_terms(), "0.1 * kl"),
        (guarded(24), "stalled after step 12000"),
    ]:
        assert words in shown(report, format)


def test_an_incomplete_run_is_not_called_ok():
    assert shown(clean(incomplete="the loss was NaN")).startswith("incomplete: no verdict")


@pytest.mark.parametrize("norms", [[0.0, 0.0], [None, None], [0.0, math.nan, math.inf], []])
def test_all_is_said_only_of_gradients_that_are_finite_and_not_zero(norms):
    weight, bias = layer("fc")
    text = shown(clean(parameters=[weight, replace(bias, gradient_norms=norms)]))
    assert "ok: no findings; the gradient flows to 1 of 2 parameters\n" in text
    assert "no finite, nonzero gradient seen: fc.bias\n" in text
    assert " 1/2 " in text


def test_an_idle_model_does_not_count_but_an_idle_part_of_a_trained_one_does():
    def within(model, parameters):
        return [replace(parameter, model=model) for parameter in parameters]

    student = within("student", layer("fc"))
    text = shown(clean(parameters=student + within("teacher", layer("teacher.fc", "idle"))))
    assert "ok: the gradient flows to all 2 trained parameters\n" in text
    assert "not training: teacher\n" in text
    assert "2 of 4" in shown(clean(parameters=student + within("student", layer("aux", "idle"))))


def test_a_real_target_network_does_not_count():
    torch.manual_seed(0)
    online, target = (torch.nn.Sequential(torch.nn.Linear(3, 1)) for _ in range(2))
    optimizer = torch.optim.SGD(online.parameters(), lr=0.1)
    with gradproof.watch() as watched:
        for x in torch.randn(3, 4, 3):
            with torch.no_grad():
                goal = target(x)
            optimizer.zero_grad()
            (online(x) - goal).square().mean().backward()
            optimizer.step()
    assert wording.headline(watched.report) == "the gradient flows to all 2 trained parameters"
    assert f"\n{watched.report.parameters[0].model}.0 " in repr(watched.report)


def test_many_restored_files_take_one_line():
    files = [Restored(f"{ROOT}/run/{n}.pt", f"{ROOT}/kept/run/{n}.pt") for n in range(50)]
    report = clean(restored=[*files, Restored(f"{ROOT}/deleted.pt")])
    assert (
        "put back: run/0.pt, run/1.pt, run/2.pt, run/3.pt and 47 more; "
        "the short run's versions are in kept/run\nok: "
    ) in shown(report)
    assert "deleted.pt" in shown(report, verbose=True)


def test_terms_show_their_modules_and_what_was_measured():
    assert """\
the loss has 3 terms
  model.py:31  recon
    reaches encoder 25%, head 75%
    value 0.53, gradient 1.2e+00, cosine +0.31
  model.py:31  0.1 * kl
    reaches encoder 100%
    value 0.002, gradient 3.0e-04, cosine -0.80
  model.py:31  penalty
    reaches no parameter
    value 1.5, gradient 0
""" in shown(with_terms())
    assert "recon\n    reaches encoder, head\n  model.py" in shown(with_terms(measured=False))


def test_a_term_of_a_deep_model_names_ranges_of_layers():
    report = transformer(None)
    modules = list(module_groups.by_module(report.parameters))
    terms = [Term(at("a + b", "a"), modules), Term(at("a + b", "b"), modules[: 2 + 6 * 6])]
    text = shown(replace(report, terms=terms))
    assert "reaches every module that trains\n" in text
    assert "reaches embed, layers.0-5\n" in text


def test_the_course_sets_apart_what_vanishes_explodes_and_stalls():
    tracks = course.tracks(guarded().course, 12)
    assert len(tracks) <= 12
    assert {track.label: list(track.trends.values()) for track in tracks if track.trends} == {
        "embed.tokens": ["vanishing"],
        "embed.positions": ["vanishing"],
        "layers.20-23": ["stalled after step 12000"],
        "head": ["exploding"],
    }


@pytest.mark.parametrize(
    "norms",
    [
        [10 ** (-n / 4) for n in range(40)],  # the whole model converges
        [0.0, *(min(1e-6 * 2**n, 1) for n in range(39))],  # a layer that starts at zero
        [*[1.0] * 39, 1e6],  # one odd batch
        [1.0 if n % 6 == 0 else None for n in range(40)],  # optimizers take turns
    ],
)
def test_a_healthy_course_gets_no_word(norms):
    other = [norm or 1.0 for norm in norms] if norms[0] else [1.0] * 40
    modules = [ModuleCourse("a", norms, norms), ModuleCourse("b", other, other)]
    assert course.sentences(Course(list(range(1, 41)), modules)) == []


def test_bars_and_carets_go_by_the_step_and_not_by_the_sample():
    steps = [*range(1, 30), 800, 1600]
    norms = [*[1.0] * 29, 100.0, 100.0]
    report = broken(finding(step=800), course=Course(steps, [ModuleCourse("fc", norms, norms)]))
    assert """\
module  gradient  by step           update/weight  by step
fc       1.0e+02  ▁▁▁▁▁▁▁▇▇▇▇▇▇▇▇▇        1.0e+02  ▁▁▁▁▁▁▁▇▇▇▇▇▇▇▇▇
                         ^                                ^
^ graph-cut in step 800
""" in shown(report)
    assert "_______#########" in shown(report, screen=Screen(encoding="ascii"))


@pytest.mark.parametrize("width", [30, 60, 80])
def test_terms_and_the_course_fit_a_narrow_terminal(width):
    text = shown(replace(guarded(24), terms=with_terms().terms), screen=Screen(width))
    assert max(map(cell_len, text.splitlines())) <= width
    assert all(word in text for word in ("vanishing", "exploding", "stalled"))


def test_users_text_stays_text():
    for format in ("full", "concise", "github"):
        text = shown(hostile_run("\x1b[2J\r\n::error::x"), format)
        assert text.replace("\n", "").isprintable()
        assert "\n::error::x" not in text


numbers = st.none() | st.floats(min_value=0) | st.just(math.nan)
series = st.lists(numbers, max_size=8)
names = st.sampled_from(["a", "a.0", "a.1", "0", "b"])
courses = st.builds(
    Course,
    st.lists(st.integers(1, 10**6), max_size=8, unique=True).map(sorted),
    st.lists(st.builds(ModuleCourse, names, series, series), max_size=4),
)
shares = st.lists(st.floats(0, 1) | st.just(math.nan), max_size=3)
terms = st.builds(Term, st.just(at("x", "x")), st.lists(names), numbers, numbers, numbers, shares)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(courses, st.lists(terms, max_size=3))
def test_any_numbers_can_be_saved_and_shown(course, terms):
    report = Report(3, 3, [finding(step=2)], terms=terms, course=course)
    saved = json_file.dumps(report, ROOT)
    json.loads(saved, parse_constant=pytest.fail)
    reopened, _ = json_file.loads(saved.encode())
    assert json_file.dumps(reopened, ROOT) == saved
    for format in SHOWN:
        assert "began in step 2" in shown(report, format)


def test_a_long_flat_model_is_shown_as_ranges():
    parameters = [parameter for n in range(400) for parameter in layer(str(n), steps=1)]
    text = shown(clean(parameters=parameters))
    assert "model.0-49 " in text
    assert "model.350-399 " in text
