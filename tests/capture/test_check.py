"""`check()`."""

import math

import pytest
import torch
from torch import nn

import gradproof


def rules(report):
    return [finding.rule for finding in report.findings if finding.fails]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x[1:] * 2, []),
        (lambda x: x.softmax(0), []),
        (lambda x: {"out": (x.sin(), x.argmax())}, []),
        (lambda x: x + (x.round() - x).detach(), []),
        (lambda x: (x * 2, x.detach()), []),
        (lambda x: torch.distributions.Normal(x, 1), []),
        (lambda x: x.to_sparse(), []),
        (lambda x: torch.ones(3), ["unused-parameter"]),
        (lambda x: (x * 2, torch.tensor([x[0], x[1]])), ["graph-cut"]),
        (lambda x: x + torch.from_numpy(x.detach().numpy() ** 2), ["graph-cut"]),
        (lambda x: x.log().sum(), ["non-finite"]),
        (lambda x: x.detach() * 2, ["graph-cut"]),
        (lambda x: x.sum().item(), ["graph-cut"]),
        (lambda x: x.square().sum() + x.abs().sum().item(), ["graph-cut"]),
        (lambda x: x * math.exp(x[0]), ["graph-cut"]),
        (lambda x: x.argmax().float(), ["discrete-op"]),
        (lambda x: x.round(), ["zero-gradient"]),
        (lambda x: (x - x).sqrt(), ["non-finite"]),
        (lambda x: x.exp().add_(1), ["inplace-overwrite"]),
    ],
)
@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_function(fn, expected, requires_grad):
    x = torch.tensor([0.3, 1.4, -2.2], requires_grad=requires_grad)
    report = gradproof.check(fn, x)
    assert rules(report) == expected
    assert report.status == ("findings" if expected else "clean")
    assert x.grad is None and x.requires_grad == requires_grad


@pytest.mark.parametrize("through_closure", [False, True])
def test_gradients_and_buffers_stay_as_they_were(through_closure):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model[0].weight.grad = grad = torch.ones(4, 3)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    report = gradproof.check((lambda x: model(x)) if through_closure else model, torch.randn(8, 3))
    assert report.status == "clean"
    assert [p.name for p in report.parameters if p.reached] == [
        n for n, _ in model.named_parameters()
    ]
    assert model[0].weight.grad is grad and grad.eq(1).all() and model[2].weight.grad is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_function_that_runs_its_own_backward_leaves_no_gradient():
    model = nn.LazyLinear(1)
    assert gradproof.check(model, torch.ones(3)).status == "clean"
    gradproof.check(lambda x: (model(x).backward(), model(x)), torch.ones(3))
    assert model.bias.grad is None


def test_a_module_with_a_layer_that_it_never_calls():
    model = nn.Linear(3, 1)
    model.spare = nn.Linear(3, 1)
    (finding,) = gradproof.check(model, torch.ones(3)).findings
    assert (finding.rule, finding.parameters) == (
        "unused-parameter",
        ["spare.weight", "spare.bias"],
    )


def test_a_cut_in_front_of_a_captured_layer():
    first, second = nn.Linear(3, 3), nn.Linear(3, 1)
    (finding,) = gradproof.check(lambda x: second(first(x).data), x=torch.ones(3)).findings
    assert finding.parameters == ["first.weight", "first.bias"]


def test_the_callers_graph_and_data_are_left_alone():
    x = torch.ones(3, requires_grad=True)
    computed, plain = x.exp(), torch.ones(3)
    with torch.no_grad():
        assert (
            gradproof.check(lambda a, b: a.mul_(2) * b.add_(1), computed, plain).status == "clean"
        )
    computed.sum().backward()
    assert torch.equal(x.grad, x.exp()) and plain.eq(1).all()


def test_with_nothing_to_differentiate_it_is_not_clean():
    assert gradproof.check(lambda n: n + 1, torch.tensor(1)).status == "nothing-watched"


def test_errors_that_it_does_not_explain_are_raised():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gradproof.check(nn.Linear(3, 1), torch.ones(2, 2))
    with pytest.raises(TypeError, match="fn: expected a function or a module, got Tensor"):
        gradproof.check(torch.ones(3))
