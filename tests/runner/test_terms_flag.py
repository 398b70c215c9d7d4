"""`--terms` runs the graph again, so only in a program whose results are not kept."""

import sys

import pytest
from projects import torchrun

TWO_TERMS = """
    passes = []
    body.weight.register_hook(passes.append)
    {prepare}
    for _ in range({steps}):
        optimizer.zero_grad()
        hidden = body(torch.randn(8, 4))
        (head(hidden).var() + 0.1 * hidden.std()).backward()
        optimizer.step()
    open("result.txt", "w").write(str(len(passes)))
"""


def run(project, steps, *flags, prepare=""):
    project.write({"result.txt": "older"})
    result = project.run(TWO_TERMS.format(steps=steps, prepare=prepare), "--terms", *flags)
    assert result.code == 0, result
    norms = [term["gradient_norm"] for term in project.report["terms"]]
    return norms, " ".join(project.report["unobserved"]), (project / "result.txt").read_text()


def test_the_last_watched_step_is_measured(project):
    norms, why_not, result = run(project, 50)
    assert len(norms) == 2 and all(norms) and (why_not, result) == ("", "older")


@pytest.mark.parametrize(
    ("steps", "flags", "reason"), [(50, ["--keep-going"], "goes on"), (9, [], "--steps 9")]
)
def test_a_program_that_goes_on_is_left_alone(project, steps, flags, reason):
    norms, why_not, result = run(project, steps, *flags)
    assert (norms, result) == ([None, None], str(steps)) and reason in why_not


def test_a_program_that_ends_after_it_was_measured_counts_as_cut_short(project):
    awaited = "late = torch.nn.Linear(4, 4); other = torch.optim.SGD(late.parameters())"
    norms, _, result = run(project, 12, "--ignore", "ALL", prepare=awaited)
    assert all(norms) and result == "older"


@pytest.mark.slow
def test_compiled_code_is_measured_only_with_eager(project):
    compiles = "head = torch.compile(head, backend='aot_eager')"
    norms, why_not, _ = run(project, 50, prepare=compiles)
    assert norms == [None, None] and "add --eager" in why_not
    assert all(run(project, 50, "--eager", prepare=compiles)[0])


@pytest.mark.slow
def test_under_data_parallelism(project):
    wraps = (
        "torch.distributed.init_process_group('gloo'); "
        "head = torch.nn.parallel.DistributedDataParallel(head); "
        "body = torch.nn.parallel.DistributedDataParallel(body)"
    )
    project.script(TWO_TERMS.format(steps=50, prepare=wraps))
    result = project.command("--terms", "--", sys.executable, *torchrun(), "train.py")
    assert result.code == 0, result
    assert [bool(term["gradient_norm"]) for term in project.report["terms"]] == [True, True]
