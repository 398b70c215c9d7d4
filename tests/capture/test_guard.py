"""`guard()`: late faults get their line and step, and correct runs go on unrecorded."""

import contextlib
import gc
import math
import pickle
import random
import tracemalloc

import pytest
import torch
from late_faults import LINES, UNSEEN, Run
from torch import nn

import gradproof
from gradproof.checks.trends.records import Samples


def is_recording():
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__.startswith("gradproof") for mode in modes)


def alarms(report):
    assert report.internal_error is None, report.internal_error
    return [(each.location.line, each.step) for each in report.findings if each.is_shown]


def guarded(run, steps, **options):
    with (
        contextlib.suppress(RuntimeError),
        torch.enable_grad(),
        gradproof.guard(**options) as guard,
    ):
        run.train(steps)
    return guard.report


@pytest.mark.device
@pytest.mark.parametrize("fault", sorted(LINES.keys() - UNSEEN))
@pytest.mark.costly
@pytest.mark.costly
def test_a_fault_at_a_random_late_step_gets_its_line_and_step(fault):
    choose = random.Random(fault)
    for lengths in ((3,), choose.sample(range(2, 9), 3)):
        at = choose.randrange(30, 90)
        report = guarded(Run(fault, at, lengths), at + 40)
        assert alarms(report) == [(LINES[fault], at)], report


def test_a_length_that_was_never_recorded_still_gets_its_line():
    run = Run("log", 59, lengths=(3,) * 59 + (11,))
    assert alarms(guarded(run, 70)) == [(LINES["log"], 59)]


def test_it_changes_no_bit_and_leaves_nothing_behind():
    plain = Run(lengths=(2, 5, 3))
    plain.train(100)
    state, run = torch.get_rng_state(), Run(lengths=(2, 5, 3))
    report = guarded(run, 100)
    assert all(map(torch.equal, plain.parameters, run.parameters))
    assert torch.equal(state, torch.get_rng_state())
    assert (report.status, report.steps, report.backward_calls) == ("clean", 100, 100)
    assert not is_recording() and not {"__setattr__", "requires_grad_"} & vars(nn.Parameter).keys()


def test_a_graph_that_changes_on_every_step_is_recorded_ever_less():
    run, awake = Run(lengths=random.Random(0).choices(range(1, 40), k=600)), []
    report = guarded(run, 600, on_step=lambda step: awake.append(is_recording()))
    assert report.status == "clean"
    assert sum(awake[:100]) > 10 and sum(awake[300:]) <= 10


def test_a_term_that_comes_every_so_often_is_lain_in_wait_for():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradproof.guard() as guard:
        for step in range(1, 200):
            loss = model(torch.randn(8, 4)).square().mean()
            if step % 32 == 0:
                loss = loss + model.weight.abs().sum().item()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    (finding,) = guard.report.findings
    assert (finding.rule, finding.step) == ("graph-cut", 32)


def test_each_finding_is_printed_once_and_at_once(capsys):
    run, reports = Run("backward", 40), []
    with gradproof.guard(on_report=reports.append) as guard:
        run.train(41)
        assert capsys.readouterr().err.count("error[non-finite]") == 1
        assert guard.report.status == "findings"
        run.train(40)
    assert capsys.readouterr().err == ""
    assert reports == [guard.report]


@pytest.mark.device
@pytest.mark.parametrize("at", [3, 50])
def test_fail_fast_stops_before_the_weights_are_spoiled(at):
    run = Run("backward", at)
    with (
        pytest.raises(gradproof.GradientError) as raised,
        gradproof.guard(fail_fast=True),
    ):
        run.train(100)
    assert run.step == at and all(each.isfinite().all() for each in run.parameters)
    assert alarms(raised.value.report) == [(LINES["backward"], at)]
    assert not is_recording()


@pytest.mark.parametrize("clears", [True, False])
def test_a_step_that_the_program_skips_is_a_fault_only_if_the_nan_stays(clears):
    run = Run("backward", 40)
    with gradproof.guard() as guard:
        for run.step in range(1, 120):
            run.loss().backward()
            is_finite = nn.utils.clip_grad_norm_(run.parameters, 1.0).isfinite()
            if is_finite:
                run.optimizer.step()
            if is_finite or clears:
                run.optimizer.zero_grad()
    assert alarms(guard.report) == ([] if clears else [(LINES["backward"], 40)])


def test_a_program_that_leaves_for_a_nan_loss_is_told_where_it_began():
    run = Run("log", 40)
    with gradproof.guard() as guard:
        run.train(39)
        run.step += 1
        loss = run.loss()
    assert loss.isnan() and alarms(guard.report) == [(LINES["log"], 40)]


@pytest.mark.device
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", [None, "new term"])
def test_a_scalers_overflows_are_no_fault_but_a_lasting_nan_is(fault, fused):
    run = Run(fault, 60)
    optimizer = torch.optim.AdamW(run.parameters, fused=fused)
    scaler = torch.amp.GradScaler(
        torch.get_default_device().type, init_scale=2.0**12, growth_interval=5
    )
    scales = []
    with gradproof.guard() as guard:
        for run.step in range(1, 90):
            optimizer.zero_grad()
            scaler.scale(run.loss().half().float()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    assert any(later < earlier for earlier, later in zip(scales[20:], scales[21:59], strict=False))
    found = alarms(guard.report)
    assert [line for line, _ in found] == [LINES["new term"]] * bool(fault), guard.report
    assert all(abs(step - 60) <= 2 for _, step in found)


@pytest.mark.parametrize("fault", ["log", "backward"])
def test_updates_by_hand_are_guarded_too(fault):
    run = Run(fault, 50)
    with gradproof.guard() as guard:
        for run.step in range(1, 70):
            run.loss().backward()
            with torch.no_grad():
                for parameter in run.parameters:
                    parameter -= 1e-3 * parameter.grad
                    parameter.grad = None
    assert alarms(guard.report) == [(LINES[fault], 50)]


def test_after_a_rollback_a_second_nan_is_found():
    run = Run("backward", 40)
    with gradproof.guard() as guard:
        run.train(30)
        saved = [each.detach().clone() for each in run.parameters]
        run.train(15)
        run.optimizer.state.clear()
        for parameter, values in zip(run.parameters, saved, strict=True):
            parameter.data.copy_(values)
        run.fault, run.at = "division", 90
        run.train(60)
    assert alarms(guard.report) == [(LINES["backward"], 40), (LINES["division"], 90)]


def test_a_freed_graph_is_explained_at_any_step():
    cell = nn.RNNCell(4, 4)
    optimizer, state = torch.optim.SGD(cell.parameters(), lr=0.01), torch.zeros(2, 4)
    with pytest.raises(RuntimeError, match="second time"), gradproof.guard() as guard:
        for step in range(1, 60):
            state = cell(torch.randn(2, 4), state.detach() if step < 50 else state)
            optimizer.zero_grad()
            state.square().mean().backward()
            optimizer.step()
    (finding,) = guard.report.findings
    assert (finding.rule, finding.step) == ("freed-graph", 50)
    assert "cell(" in finding.location.source


def test_the_course_shows_a_stalled_layer_in_bounded_space():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    groups = [{"params": layer.parameters()} for layer in model]
    optimizer = torch.optim.SGD(groups, lr=1e-4)
    with gradproof.guard() as guard:
        for step in range(1, 2501):
            optimizer.param_groups[0]["lr"] = 1e-4 * (step < 1000)
            optimizer.zero_grad()
            (model(torch.randn(4, 2)) - 9).square().mean().backward()
            optimizer.step()
    course = guard.report.course
    assert 64 <= len(course.steps) <= 128 and course.steps[0] == 1 and course.steps[-1] > 2400
    stalled, moving = course.modules
    assert [ratio > 0 for ratio in stalled.update_ratios] == [n < 1000 for n in course.steps]
    assert all(moving.update_ratios) and all(map(math.isfinite, stalled.gradient_norms))


def test_memory_stays_flat():
    run = Run(lengths=(1, 2))
    with gradproof.guard():
        run.train(50)
        tracemalloc.start()
        held = []
        for steps in (100, 600):
            run.train(steps)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[1] - held[0] < 100_000  # the course, which has not reached its bound yet


def test_compiled_code_is_not_compiled_again_and_its_nan_is_noticed():
    graphs = []
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    optimizer = torch.optim.Adam(model.parameters())
    with gradproof.guard() as guard:
        for step in range(1, 80):
            batch = torch.randn(8, 4) * (math.nan if step == 70 else 1.0)
            loss = compiled(batch).square().mean()
            loss = loss + model[0].weight.abs().sum() if step > 30 else loss  # a new graph
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert len(graphs) == 1
    (finding,) = guard.report.findings
    assert (finding.rule, finding.step) == ("non-finite", 70)
    assert "--eager" in finding.fix and any("compile" in each for each in guard.report.unobserved)


def test_the_trace_is_plain_data():
    with gradproof.guard() as guard:
        Run("log", 30).train(35)
    copy = pickle.loads(pickle.dumps(guard.trace))
    assert (
        copy.run_records[Samples].keys() == guard.trace.run_records[Samples].keys()
        and copy.non_finite
    )


def test_steps_must_be_positive():
    with pytest.raises(ValueError, match="steps: expected a positive integer"):
        gradproof.guard(steps=0)
