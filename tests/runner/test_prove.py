"""`--prove`, with real second runs."""

import scripts

SCRIPT = """\
import json, torch
{seed}
model = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(2):
    out = model(torch.randn(5, 3))
    with open("penalty.json", "w") as file:
        json.dump(out.var().item(), file)  # fault: graph-cut
    with open("penalty.json") as file:
        penalty = json.load(file)
    loss = out.square().mean() / out.abs().sum().detach() + penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def test_a_value_that_returns_out_of_sight_is_proved_to_be_a_dead_term():
    text = SCRIPT.format(seed="torch.manual_seed(0)")
    assert scripts.run_text(text)[0]["status"] == "clean"
    report, marks = scripts.run_text(text, "--prove")
    assert scripts.outcome(report, marks) == "located", scripts.describe(report)
    dead, weight = report["findings"]
    assert dead["details"] == ["changing this value moves the loss and no gradient"]
    assert weight["severity"] == "note" and "moves the gradients too" in weight["details"][0]


def test_a_value_that_only_seemed_to_return_is_dropped():
    text = SCRIPT.format(seed="torch.manual_seed(0)").replace(" / out.abs().sum().detach()", "")
    text = text.replace("+ penalty", "+ min(_ / 9, 1 + out.abs().max().item())").replace(
        "out.var().item()", "1"
    )
    assert scripts.run_text(text)[0]["status"] == "findings"
    report, _ = scripts.run_text(text, "--prove")
    assert (report["status"], report["findings"]) == ("clean", [])


def test_an_unseeded_script_is_inconclusive():
    report, _ = scripts.run_text(SCRIPT.format(seed="torch.seed()"), "--prove")
    assert report["status"] == "clean"
    assert "inconclusive" in report["findings"][0]["details"][0]
    assert any("two plain runs already differ" in note for note in report["unobserved"])
