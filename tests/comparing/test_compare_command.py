"""`gradproof compare`, with real runs of small programs."""

import gzip
import json
import re
import subprocess
from pathlib import Path

import pytest
from projects import Project, torchrun
from shell import forked, fresh

PAIRS = Path(__file__).parents[1] / "corpus" / "pairs"
PROGRAM = """\
import copy, os, random, sys, numpy, torch
from torch import nn
from torch.nn import functional as F
{seed}
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout({dropout}), nn.Linear(16, 3))
data, labels = torch.randn(12, 8, 6), torch.randint(3, (12, 8))
optimizer = torch.optim.{optimizer}
{before}
for step, (x, y) in enumerate(zip(data[:{steps}], labels), 1):
    optimizer.zero_grad()
    for part, wanted in zip(x.chunk({parts}), y.chunk({parts})):
        hidden = {hidden}
        (F.cross_entropy(model[3](hidden), wanted) / {divisor}).backward()
    {clip}
    optimizer.step()
    {after}
"""
DEFAULTS = {
    "seed": "torch.manual_seed(1)",
    "dropout": 0,
    "optimizer": "Adam(model.parameters(), lr=0.01)",
    "before": "",
    "steps": 12,
    "parts": 1,
    "hidden": "model[:3](part)",
    "divisor": 1,
    "clip": "",
    "after": "",
}
SGD = "SGD(model.parameters(), lr={})".format
BY_HAND = "for p in model.parameters(): p.data -= 0.1 * p.grad"
HALF = "torch.autocast('cpu', torch.bfloat16).__enter__()"


def program(**changes):
    return PROGRAM.format(**DEFAULTS | changes)


def line_of(key):
    return PROGRAM.count("\n", 0, PROGRAM.index(f"{{{key}}}")) + 1


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path.resolve())


def compare(project, *words):
    result = forked("gradproof", "compare", *words, "--output-format", "json", cwd=project.folder)
    assert result.out, result.err
    return result.json | {"code": result.code}


def compare_programs(project, a, b, *flags):
    project.write({"a.py": program(**a), "b.py": program(**a | b)})
    return compare(project, "a.py", "b.py", *flags)


def lines(found, side="b"):
    return [line["location"]["line"] for line in found["lines"] if line["side"] == side]


EQUIVALENT = {
    "the same, unseeded": ({"seed": ""}, {}, "identical"),
    "accumulation": ({}, {"parts": 4, "divisor": 4}, "round-off"),
    "the rate for the loss": (
        {"optimizer": SGD(0.1)},
        {"optimizer": SGD(0.3), "divisor": 3},
        "round-off",
    ),
    "an update by hand": (
        {"optimizer": SGD(0.1)},
        {"clip": BY_HAND + "; p.grad = None"},
        "round-off",
    ),
    "compiled": (
        {},
        {"before": "body = torch.compile(model[:3], backend='aot_eager')", "hidden": "body(part)"},
        "identical",
    ),
    "a compiled step": (
        {},
        {"before": "optimizer.step = torch.compile(optimizer.step, backend='eager')"},
        "round-off",
    ),
    "bfloat16": ({}, {"before": HALF, "after": "torch.clear_autocast_cache()"}, "round-off"),
}


@pytest.mark.parametrize(("a", "b", "verdict"), EQUIVALENT.values(), ids=EQUIVALENT)
def test_equivalent_programs_pass(project, a, b, verdict):
    found = compare_programs(project, a, b)
    assert (found["verdict"], found["code"], found["steps"]) == (verdict, 0, 10)
    assert 0 <= found["resolution"] < (1 if HALF in b.values() else 1e-3)


DIFFERENT = {
    "no division": ({"parts": 4}, "loss", 1, "divisor"),
    "a detach": ({"hidden": "model[:3](part).detach()"}, "gradient", 1, "hidden"),
    "a clip": (
        {"clip": "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"},
        "gradient",
        1,
        "clip",
    ),
    "a rate": ({"optimizer": "Adam(model.parameters(), lr=0.011)"}, "update", 1, "optimizer"),
    "a late schedule": (
        {"after": "if step == 4: optimizer.param_groups[0]['lr'] /= 2"},
        "update",
        5,
        "after",
    ),
    "an initialisation": ({"before": "nn.init.zeros_(model[3].bias)"}, "weights", 1, "before"),
    "scaled data": ({"before": "data = data / 2"}, "data", 1, "before"),
    "other labels": ({"before": "labels = labels.clamp(max=1)"}, "data", 1, "before"),
    "an activation": ({"hidden": "model[0](part).relu()"}, "forward", 1, "hidden"),
    "dropout": ({"dropout": 0.2}, "forward", 1, "hidden"),
    "NaN": ({"hidden": "model[:3](part) / (step != 3)"}, "forward", 3, "hidden"),
}


@pytest.mark.parametrize(("b", "stage", "step", "key"), DIFFERENT.values(), ids=DIFFERENT)
def test_a_difference_gets_its_step_stage_and_line(project, b, stage, step, key):
    found = compare_programs(project, {}, b, "--steps", 6)
    assert (found["verdict"], found["code"]) == ("different", 1)
    assert (found["stage"], found["step"], lines(found)[0]) == (stage, step, line_of(key))
    if key == "divisor":
        assert (found["pattern"], found["modules"]) == ("4 times A's", ["0", "3"])


def test_a_program_that_ends_sooner_differs(project):
    found = compare_programs(project, {}, {"steps": 7})
    assert (found["verdict"], found["step"]) == ("different", 8)


@pytest.mark.slow
def test_other_dropout_masks_are_left_out_and_hide_no_bug(project):
    masks = {"hidden": "model[2](model[:2](part).T.contiguous()).T"}
    found = compare_programs(project, {"dropout": 0.3}, masks)
    assert found["code"] == 0 and "without dropout" in found["notes"][0]
    found = compare_programs(project, {"dropout": 0.3}, masks | {"divisor": 2})
    assert (found["stage"], found["pattern"]) == ("loss", "0.5 times A's")


INCONCLUSIVE = {
    "B failed in step 3": {"after": "assert step < 3, 'the reason'"},
    "B ended without updating": {"steps": 0},
    "B can't repeat itself": {
        "before": "data += torch.tensor(numpy.random.default_rng().random(6))"
    },
    "other random numbers": {"seed": "torch.manual_seed(2)"},
}


@pytest.mark.parametrize(("message", "b"), INCONCLUSIVE.items(), ids=INCONCLUSIVE)
def test_what_can_not_be_settled_is_inconclusive(project, message, b):
    found = compare_programs(project, {}, b)
    assert (found["verdict"], found["code"]) == ("inconclusive", 3)
    assert message in found["message"] and found["advice"]
    assert ("the reason" in (found["script_error"] or "")) == ("failed" in message)


def test_no_run_leaves_a_file_for_the_next_or_for_the_user(project):
    saves = {
        "before": "assert not os.path.exists('last.pt')",
        "after": "torch.save(step, 'last.pt')",
    }
    project.write({"a.py": program(**saves), "b.py": program(**saves, divisor=2)})
    before = project.contents()
    assert compare(project, "a.py", "b.py")["verdict"] == "different"
    assert project.contents() == before


def test_a_recording_stands_in_for_its_program(project):
    project.write({"a.py": program(), "same.py": program(parts=2, divisor=2)})
    project.write({"other.py": program(hidden="model[0](part).relu()")})
    assert (
        forked("gradproof", "compare", "--save", "golden.gp", "a.py", cwd=project.folder).code == 0
    )
    assert json.loads(gzip.decompress((project / "golden.gp").read_bytes()))["version"] == 1
    assert compare(project, "golden.gp", "a.py")["verdict"] == "identical"
    assert compare(project, "golden.gp", "same.py")["verdict"] == "round-off"
    found = compare(project, "golden.gp", "other.py")
    assert (found["stage"], lines(found)[0]) == ("forward", line_of("hidden"))


def test_a_revision_is_compared_and_the_checkout_is_only_read(project):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *words], cwd=project.folder, check=True)

    reads = "from sizes import scale; data *= scale * float(open('untracked.txt').read())"
    project.write({"a.py": program(before=reads), "sizes.py": "scale = 1"})
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    project.write({"untracked.txt": "2"})
    assert compare(project, "--rev", "HEAD", "a.py")["verdict"] == "identical"
    project.write({"sizes.py": "scale = 3.0"})
    before = project.contents()
    found = compare(project, "--rev", "HEAD", "a.py")
    assert (found["stage"], project.contents()) == ("data", before)
    assert {line["location"]["file"] for line in found["lines"]} == {str(project / "a.py")}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["a.py"], "expected two programs"),
        (["a.py", "gone.py"], "B: there is no file gone.py"),
        (["a.py", "a.py 'x"], "B: .* can't be split"),
        (["a.py", "cut.gp"], "it goes first"),
        (["cut.gp", "a.py"], "A: cut.gp is not a whole recording"),
        (["new.gp", "a.py"], "newer format"),
        (["--save", "a.py", "b.py"], "would overwrite a.py"),
        (["a.py", "b.py", "-o", "b.py"], "would overwrite b.py"),
        (["--rev", "main", "a.py"], "--rev: "),
    ],
)
def test_wrong_usage_is_refused_and_costs_no_file(project, command, words, complaint):
    newer = gzip.compress(json.dumps({"format": "gradproof recording", "version": 2}).encode())
    project.write({"a.py": "x = 1", "b.py": "x = 2"})
    (project / "new.gp").write_bytes(newer), (project / "cut.gp").write_bytes(newer[:20])
    before = project.contents()
    result = command("compare", *words)
    assert (result.code, project.contents()) == (2, before)
    assert re.search(complaint, result.err)


def test_show_renders_every_format_and_source_stays_text(project, command):
    found = compare_programs(project, {}, {"hidden": "model[0](part).relu()  # <script>"})
    (project / "saved.json").write_text(json.dumps(found))
    formats = ("full", "concise", "html", "sarif", "github", "json")
    shown = {name: command("show", "saved.json", "--output-format", name) for name in formats}
    for result in shown.values():
        assert result.code == 1 and "the forward passes differ in step 1" in result.out
    assert f"b.py:{line_of('hidden')}:" in shown["concise"].out
    assert "<script>" not in shown["html"].out and "against the noise" in shown["html"].out
    assert "::error title=gradproof (different),file=b.py," in shown["github"].out
    assert command("show", "saved.json", "--exit-zero").code == 0


@pytest.mark.slow
def test_one_process_against_torchrun(project):
    ranks = (
        "dist = torch.distributed; dist.init_process_group('gloo'); rank = dist.get_rank()\n"
        "data, labels = data[:, rank::2], labels[:, rank::2]"
    )
    average = "for p in model.parameters(): dist.all_reduce(p.grad); p.grad /= 2"
    project.write({"a.py": program(), "b.py": program(before=ranks, clip=average)})
    b = " ".join(["python", *torchrun(), "b.py"])
    result = fresh("-m", "gradproof", "compare", "a.py", b, cwd=project.folder)
    assert (result.code, result.out.split(":")[0]) == (0, "round-off")


QUICK = ("hard_fused_qkv", "hard_relu_kinks", "ddp_token_mean", "accum_ema_each_micro")
QUICK += ("port_batchnorm_momentum", "resume_optimizer_rebuilt", "checkpoint_redraws_dropout")
NO_LINE = ("compile_prefix_skips_ema",)  # the line that should have run is never reached


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, marks=() if pair.name in QUICK else pytest.mark.slow)
        for pair in sorted(PAIRS.glob("*/*"))
    ],
    ids=lambda pair: f"{pair.parent.name}/{pair.name}",
)
def test_the_corpus_of_pairs(project, pair):
    project.write({name: (pair / name).read_text() for name in ("a.py", "b.py")})
    found, source = compare(project, "a.py", "b.py"), (pair / "b.py").read_text()
    if pair.parent.name == "same":
        assert found["verdict"] in ("identical", "round-off")
        return
    stages, step = re.match(r"# stage: (\S+), step: (\d+)", source).groups()
    assert (found["verdict"], found["step"]) == ("different", int(step))
    assert found["stage"] in stages.split("|")
    marked = {number for number, text in enumerate(source.split("\n"), 1) if "# fault" in text}
    assert bool(marked & set(lines(found))) == (pair.name not in NO_LINE)
