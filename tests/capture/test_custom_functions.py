"""The check of a custom backward must leave no trace in the program."""

import pytest
import torch

import gradproof

calls = []
running_sum = torch.zeros(())


def function(in_forward):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(in_forward)

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad

    return Doubled


def pure(ctx, x):
    print("called")
    return 2 * x


def appends(ctx, x):
    calls.append(1)
    return 2 * x


def writes(ctx, x):
    running_sum.add_(1)
    return 2 * x


def draws(ctx, x):
    return 2 * x + torch.rand(())


def run(forward):
    torch.manual_seed(0)
    calls.clear()
    running_sum.zero_()
    function(forward).apply(torch.ones(3, requires_grad=True)).sum().backward()
    return len(calls), running_sum.item(), torch.rand(()).item()


@pytest.mark.parametrize("forward", [pure, appends, writes, draws])
def test_it_is_checked_or_listed_and_never_noticed(forward, capsys):
    plain = run(forward), capsys.readouterr().out
    with gradproof.watch() as watched:
        assert (run(forward), capsys.readouterr().out) == plain
    if forward is pure:
        (finding,) = watched.report.findings
        assert "1.5 times the derivative" in finding.fix
    else:
        assert watched.report.findings == []
        assert any("the backward of" in note for note in watched.report.unobserved)
