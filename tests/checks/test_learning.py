"""The loss and the rate in the report, `--trials`, modes and checkpoints."""

import math

import pytest
import scripts

PROGRAM = """\
import io, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
build = lambda: nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))
model = build()
{before}
optimizer = torch.optim.{optimizer}
for step in range({steps}):
    x = torch.randn(64, 6)
    loss = F.cross_entropy(model(x), {labels})
    optimizer.zero_grad()
    {backward}
    optimizer.step()
    {after}
"""
DEFAULTS = {
    "before": "",
    "optimizer": "Adam(model.parameters(), lr=0.02)",
    "steps": 100,
    "labels": "x[:, :3].argmax(1)",
    "backward": "loss.backward()",
    "after": "",
}
SAVED = "file = io.BytesIO(); torch.save({{'model': build().state_dict(){}}}, file); file.seek(0); "
SCORE = "print((model(x).argmax(1) == x[:, :3].argmax(1)).float().mean())"


def run(*options, **changes):
    return scripts.run_text(PROGRAM.format(**DEFAULTS | changes), *options)[0]


def alarms(report):
    return [(each["rule"], each["location"]["line"]) for each in scripts.alarms(report)]


@pytest.mark.parametrize("factor", [1, 64])
def test_the_curve_has_the_loss_the_rate_and_chance_in_the_same_unit(factor):
    labels = "torch.randint(3, (64,)).masked_fill(torch.arange(64) < 16, -100)"
    report = run(labels=labels, backward=f"({factor} * loss).backward()")
    (curve,) = report["learning"]["curves"]
    assert (curve["steps"], curve["rates"]) == (list(range(1, 11)), [0.02] * 10)
    assert curve["chance"] == pytest.approx(factor * math.log(3), rel=0.02)
    assert curve["losses"][0] == pytest.approx(curve["chance"], rel=0.2)
    assert (curve["trained_share"], report["verdict"]) == (0.75, "ok")
    assert "--trials" in report["learning"]["remark"]


def test_a_long_guarded_run_keeps_a_bounded_curve():
    (curve,) = run("--guard", steps=600)["learning"]["curves"]
    assert len(curve["steps"]) <= 256 and curve["steps"][-1] == 600
    assert curve["losses"][-1] < 0.3 * curve["losses"][0]


@pytest.mark.parametrize(
    ("changes", "remark", "trials"),
    [
        ({}, "it learns: in 100 steps", 1),
        ({"labels": "torch.randint(3, (64,))"}, "no trial learns", 5),
        ({"steps": 20}, "a run of 30 steps", 1),
        ({"optimizer": "Adam(model.parameters(), lr=1e-5)"}, "at 1,000 times this rate", 5),
    ],
)
@pytest.mark.costly
def test_trials_warn_of_no_run_that_is_only_slow_or_can_not_learn(changes, remark, trials):
    report = run("--trials", **changes)
    assert remark in report["learning"]["remark"]
    assert (report["status"], len(report["learning"]["trials"])) == ("clean", trials)


def test_a_cure_comes_with_both_curves():
    after = "optimizer.param_groups[0]['lr'] = 0.02 if step < 0 else 2e-5"
    report = run("--trials", after=after, optimizer="SGD(model.parameters(), lr=0.5)")
    plain, held = report["learning"]["trials"][:2]
    assert alarms(report) == [("not-learning", 8)] and "held" in held["name"]
    assert held["losses"][-1] < 0.5 * plain["losses"][-1]


MODES = {
    "left in eval mode": (f"step == 40 and (model.eval(), torch.no_grad()(lambda: {SCORE})())", 41),
    "scored with dropout": (f"step == 40 and torch.no_grad()(lambda: {SCORE})()", 41),
    "a proper validation": (
        f"model.eval(); torch.no_grad()(lambda: {SCORE})(); model.train()",
        None,
    ),
    "dropout off for the end": ("step == 40 and model.eval()", None),
    "sampling": ("torch.no_grad()(lambda: model(x).argmax(1).tolist())()", None),
}


@pytest.mark.parametrize(("after", "step"), MODES.values(), ids=MODES)
def test_the_guard_sees_the_wrong_mode_late(after, step):
    report = run("--guard", after=after)
    assert alarms(report) == ([("wrong-mode", 15)] if step else [])
    assert not step or abs(report["findings"][0]["step"] - step) <= 1


CHECKPOINTS = {
    "never applied": (SAVED.format("") + "saved = torch.load(file)", True),
    "applied": (SAVED.format("") + "model.load_state_dict(torch.load(file)['model'])", False),
    "assigned": (
        SAVED.format("") + "model.load_state_dict(torch.load(file)['model'], assign=True)",
        False,
    ),
    "by hand": (
        SAVED.format("") + "model[0].weight.data.copy_(torch.load(file)['model']['0.weight'])",
        False,
    ),
    "for a score": (SAVED.format(", 'best': 0.5") + "best = torch.load(file)['best']", False),
    "no key is left": ("model.load_state_dict({}, strict=False)", True),
    "one part": ("model.load_state_dict({'0.bias': torch.zeros(16)}, strict=False)", False),
    "a second try": (
        "model.load_state_dict({'a.b': 0}, strict=False); "
        "model.load_state_dict(build().state_dict())",
        False,
    ),
}


@pytest.mark.parametrize(("before", "is_fault"), CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_weights_that_never_arrive(before, is_fault):
    assert alarms(run(before=before)) == [("unloaded-weights", 7)] * is_fault


def test_a_huge_finite_gradient_is_not_called_infinite():
    report = run(
        before="model[0].register_forward_pre_hook(lambda _, x: 1e22 * x[0])",
        optimizer="SGD(model.parameters(), lr=1e-30)",
    )
    assert [rule for rule, _ in alarms(report)] == ["data-scale"]


def test_trials_report_what_the_rules_find_in_the_longer_run():
    report = run("--trials", after=MODES["left in eval mode"][0])
    assert [rule for rule, _ in alarms(report)] == ["wrong-mode"]
    assert len(report["learning"]["trials"]) == 1
