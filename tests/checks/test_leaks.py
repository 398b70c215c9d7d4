"""What the probes claim, where they run, and that they cost the program nothing."""

import json

import pytest
import scripts
from projects import Project
from shell import forked

PROGRAM = """\
import torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
embed, norm, head = nn.Embedding(30, 8), nn.BatchNorm1d(8), nn.Linear(8, 30)
body = nn.GRU(8, 8{layout})
model = nn.ModuleList([embed, norm, body, head])
optimizer = torch.optim.Adam(model.parameters())
for step in range({steps}):
    tokens = torch.randint(30, (5, 12))
    h = norm(embed(tokens[:, :-1]).mT).mT
    {change}
    loss = F.cross_entropy(head(body(h)[0]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
import atexit
atexit.register(lambda: torch.save([model.state_dict(), torch.rand(3)], "end.pt"))
"""


def program(layout=", batch_first=True", change="", steps=12):
    return PROGRAM.format(layout=layout, change=change, steps=steps)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path.resolve())


def test_a_clean_report_says_what_was_shown():
    report, _ = scripts.run_text(program())
    assert report["dependence"]["shown"] == [
        "samples are independent",
        "no position sees its future",
    ]


@pytest.mark.parametrize(
    ("changes", "rule", "line", "unit"),
    [
        ({"layout": ""}, "sample-leak", 6, "sample"),
        ({"change": "h = h.mT.transpose(0, 2).reshape(5, 11, 8)"}, "sample-leak", 12, "sample"),
        ({"change": "h = h + h.roll(-1, 1)"}, "future-leak", 12, "position"),
    ],
)
def test_a_leak_has_its_line_and_a_map(changes, rule, line, unit):
    report, _ = scripts.run_text(program(**changes))
    (finding,), (found,) = scripts.alarms(report), report["dependence"]["maps"]
    assert (finding["rule"], finding["location"]["line"], found["unit"]) == (rule, line, unit)
    cells = found["cells"]
    assert any(cells[i][j] for i in range(len(cells)) for j in range(len(cells)) if i != j)


@pytest.mark.parametrize("flag", ["--guard", "--keep-going"])
def test_a_run_that_goes_on_is_not_probed_and_says_so(flag):
    report, _ = scripts.run_text(program(layout=""), flag)
    assert (report["status"], report["dependence"]) == ("clean", None)
    assert any("leaks" in line for line in report["unobserved"])


def test_ignoring_the_rules_switches_the_work_off():
    rules = "sample-leak,future-leak,padding-leak,ignored-input"
    assert scripts.run_text(program(), "--ignore", rules)[0]["dependence"] is None


@pytest.mark.parametrize(
    "update", ["optimizer.step()", "[p.data.sub_(p.grad) for p in model.parameters()]"]
)
def test_what_an_exit_handler_saves_is_not_changed_by_the_probes(project, update):
    import torch

    project.write(
        {
            "train.py": program(steps=5)
            .replace("optimizer.step()", update)
            .replace("optimizer.zero_grad", "model.zero_grad")
        }
    )
    saved = []
    for flags in ([], ["--keep-going"]):
        assert forked("gradproof", "run", *flags, "train.py", cwd=project.folder).code == 0
        saved.append(torch.load(project / "end.pt"))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def test_the_edit_is_made_and_the_map_is_drawn(project, command):
    project.write({"train.py": program(layout="")})
    forked("gradproof", "run", "-o", "report.json", "train.py", cwd=project.folder)
    assert "What depends on what" in command("show", "report.json", "--output-format", "html").out
    assert forked("gradproof", "run", "--fix", "train.py", cwd=project.folder).code == 0
    assert (project / "train.py").read_text() == program()
    assert json.loads((project / "report.json").read_text())["status"] == "findings"
