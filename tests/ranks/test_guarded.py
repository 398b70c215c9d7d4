"""Under `--guard` the ranks are compared now and then, long after the recorded steps."""

import pytest
from rank_programs import check

LOOP = """
        net = Net()
        {before}
        model = forward = DDP(net)
        optimizer, saved = sgd(model), copy.deepcopy(net.state_dict())
        for step in range(1, 320):
            {each}
            out = forward(batch())  {bypass}
            optimizer.zero_grad()
            error(out).backward()
            optimizer.step()  {step}
"""
MARK = "  # fault: unsynced-ranks"


def loop(each="", before="", bypass="", step=""):
    return LOOP.format(each=each, before=before, bypass=bypass, step=step)


FAULTY = {
    "bypassed": loop("if step == 150: forward = net", bypass=MARK),
    "one step without averaging": loop("model.require_backward_grad_sync = step != 150" + MARK),
    "unfrozen": loop(
        "if step == 150: net.body.requires_grad_(True)" + MARK, "net.body.requires_grad_(False)"
    ),
    "reloaded": loop("if (step, rank) == (150, 0): net.load_state_dict(saved)" + MARK),
    "another rate": loop(
        "if (step, rank) == (150, 0): optimizer.param_groups[0]['lr'] /= 2", step=MARK
    ),
}
CORRECT = {
    "plain": loop(),
    "local steps from mid-run on": loop(
        "model.require_backward_grad_sync = step < 150; step % 30 or average(net.parameters())"
    ),
    "reloaded everywhere": loop("if step == 150: net.load_state_dict(saved)"),
}


def names(cases):
    return [pytest.param(n, marks=[pytest.mark.slow] * bool(i)) for i, n in enumerate(cases)]


@pytest.mark.parametrize("name", names(FAULTY))
def test_a_late_fault_is_found(name):
    (finding,) = check(FAULTY[name], "--guard")["findings"]
    assert finding["step"] == (200 if name == "another rate" else 150)  # the look that showed it


@pytest.mark.parametrize("name", names(CORRECT))
def test_what_is_meant_is_clean(name):
    assert check(CORRECT[name], "--guard")["steps"] == 319


@pytest.mark.slow
def test_it_is_said_while_the_run_goes_on():
    """The script trains until the report on disk has the finding."""
    code = """
        import pathlib, time
        model = DDP(Net())
        optimizer, report, heard = sgd(model), pathlib.Path("report.json"), torch.zeros(1)
        train(model, optimizer, 50)
        with model.no_sync():  # fault: unsynced-ranks
            train(model, optimizer, 1)
        deadline = time.monotonic() + 90
        while not heard:
            assert time.monotonic() < deadline
            train(model, optimizer, 20)
            heard += report.exists() and "unsynced-ranks" in report.read_text()
            dist.all_reduce(heard)
        """
    assert check(code, "--guard")["script_error"] is None
