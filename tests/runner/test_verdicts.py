"""A run passes only for what was checked, and the stop waits for training that has yet to begin."""

import pytest
import scripts
from projects import CUT_LINE, PRELUDE, TO_FILE
from shell import forked

from gradproof.report import json_file, wording

PASS = "head(body(torch.randn(8, 4))).sum().backward()"
NEW_OPTIMIZER = "optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)"
IN_HOOKS = """\
del optimizer
each = {p: torch.optim.SGD([p], lr=0.01) for p in [*body.parameters(), *head.parameters()]}
for p in each:
    p.register_post_accumulate_grad_hook(lambda p: each[p].step() or each[p].zero_grad())
while True:
    head(body(torch.randn(8, 4)).data).square().mean().backward()
"""
FAULTS = {
    "after a dry run": (f"{PASS}\ntrain(cut=True)", "graph-cut"),
    "after passes without an optimizer": (
        f"del optimizer\nfor _ in range(12): {PASS}\n{NEW_OPTIMIZER}\ntrain(cut=True)",
        "graph-cut",
    ),
    "with steps inside backward": (IN_HOOKS, "graph-cut"),
    "when nothing can train": (
        "body.requires_grad_(False); head.requires_grad_(False)\nwhile True: optimizer.step()",
        "no-update",
    ),
    "when the script leaves at a NaN": (
        "step()\nloss = (-head(torch.ones(4)).abs()).log().sum()\nif loss.isnan(): sys.exit()",
        "non-finite",
    ),
}


@pytest.mark.parametrize(("code", "rule"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_not_hidden(project, code, rule):
    assert project.run(code).code == 1
    assert [found for found, _, _ in project.findings] == [rule]


def test_a_file_that_is_named_like_one_of_pytorchs_is_watched(project):
    project.write({"my_gradcheck.py": PRELUDE + "train(cut=True)"})
    forked("gradproof", "run", *TO_FILE, "my_gradcheck.py", cwd=project.folder)
    assert project.findings == [("graph-cut", CUT_LINE, [])]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (f"del optimizer\nwhile True: {PASS}", "no weight was updated"),
        pytest.param(
            f"{PASS}\n_ = [torch.zeros(1, requires_grad=True) for _ in range(100_001)]\ntrain(20)",
            "more than 100,000 tensors",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["training never begins", "the trace is full"],
)
def test_training_that_was_not_seen_is_incomplete(project, code, reason):
    assert project.run(code).code == 3
    assert reason in project.report["incomplete"]


LATE = """\
late = torch.nn.Linear(4, 1)
other = torch.optim.SGD(late.parameters(), lr=0.01)
train({warm_up})
while True:
    step()
    other.zero_grad()
    (late(torch.randn(8, 4)).data + head(torch.ones(4))).sum().backward()
    other.step()
"""


def headline(project):
    return wording.headline(json_file.loads((project / "report.json").read_bytes())[0])


def test_an_optimizer_that_begins_late_is_waited_for(project):
    assert project.run(LATE.format(warm_up=40)).code == 1
    assert project.report["findings"][0]["parameters"] == ["late.weight", "late.bias"]


@pytest.mark.slow
def test_one_that_never_begins_is_named_in_the_verdict(project):
    assert project.run(LATE.format(warm_up=10**9)).code == 0
    assert "did not step" in headline(project) and "--steps" in headline(project)


def test_a_gradient_that_cannot_be_read_is_not_said_to_flow(project):
    project.run("""\
        from torch.testing._internal.two_tensor import TwoTensor
        w = torch.nn.Parameter(TwoTensor(torch.zeros(3), torch.zeros(3)))
        optimizer = torch.optim.SGD([w], lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            (w.sqrt() * 0).sum().backward()
            optimizer.step()
    """)
    assert "flows" not in headline(project)
    assert sum("can't be read" in line for line in project.report["unobserved"]) == 1


def test_each_part_that_is_out_of_sight_is_listed_once(project, jit):
    project.run("head = torch.jit.script(head); torch.vmap(torch.sin)(torch.ones(3)); train()")
    first, second, third = project.report["unobserved"]
    assert third.startswith("leaks")
    assert "torch.func" in first and "TorchScript" in second


@pytest.mark.parametrize("flags", [["--select", "broadcast"], ["--ignore", "graph-cut"]])
def test_a_second_fault_on_a_line_remains_when_the_first_is_ruled_out(project, flags):
    code = """\
        while True:
            optimizer.zero_grad()
            x, y = torch.randn(8, 4), torch.randn(8)
            ((head(x) - y).square().mean() + body(x).square().mean().item()).backward()
            optimizer.step()
    """
    project.run(code, *flags)
    assert [rule for rule, _, _ in project.findings] == ["broadcast"]


@pytest.mark.parametrize(
    ("look", "rules"),
    [
        ("assert all(p.grad is None for p in target.parameters())", []),
        ("assert all(p.grad is not None for p in target.parameters())", ["graph-cut"]),
        ("print(target.weight.grad)", ["graph-cut"]),
    ],
)
def test_a_script_may_assert_that_a_target_gets_no_gradient(look, rules):
    report, _ = scripts.run_text(f"""\
import torch
online, target = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
for x in torch.randn(12, 8, 4):
    (online(x) - target(x).detach()).square().mean().backward()
    assert all(p.grad is not None for p in online.parameters())
    {look}
""")
    assert [finding["rule"] for finding in scripts.alarms(report)] == rules


def test_accumulation_gives_each_parameter_one_norm_for_each_step(project):
    project.run(f"""\
        body = torch.nn.Linear(4, 4)  # in no optimizer
        optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
        while True:
            for _ in range(2): {PASS}
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert {len(p["gradient_norms"]) for p in project.report["parameters"] if p["reached"]} == {10}
