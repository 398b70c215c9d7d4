import inspect
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numeric.known_gradients import CORRECT, custom, mlp
from numeric.wrong_gradients import WRONG
from torch import nn, randn

from gradproof import ops, verify

nearly_sine = custom(torch.sin, lambda x: 1.001 * x.cos())


@pytest.mark.parametrize("name", CORRECT)
def test_right_gradients_are_correct(name):
    result = verify(*CORRECT[name]())
    assert result.verdict == "correct", result


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", WRONG)
def test_wrong_gradients_are_found_with_their_line(name):
    result = verify(*WRONG[name]())
    assert result.verdict == "wrong", result
    if "# blame" in inspect.getsource(WRONG[name]):
        assert "# blame" in result.lines[0].location.source, result


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(power=st.integers(-6, 6), size=st.integers(1, 20), error=st.sampled_from([0, 1e-3, -1]))
def test_the_scale_of_the_inputs_does_not_decide(power, size, error):
    cube = custom(lambda x: x**3, lambda x: 3 * (1 + error) * x**2)
    assert verify(cube, randn(size) * 10.0**power).verdict == ("wrong" if error else "correct")


@pytest.mark.parametrize("factor", [1, 1.001])
def test_an_alias_of_a_function_with_its_own_setup_and_several_outputs(factor):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(x, by=3.0):
            return x * by, x.argmax(), "scaled"

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.by = inputs[1]

        @staticmethod
        def backward(ctx, grad, *_):
            return grad * ctx.by * factor, None

    scale, weight = Scale.apply, nn.Parameter(randn(4))

    def loss(x):
        with torch.no_grad():
            target = scale(weight)[0]
        return x * scale(scale(weight)[0], 2.0)[0] - target

    assert verify(scale, randn(4)).verdict == ("correct" if factor == 1 else "wrong")
    assert verify(loss, randn(4)).wrong == ([] if factor == 1 else ["weight"])
    assert "__getattribute__" not in vars(type(Scale))


def test_bisects_to_the_parameters_upstream_of_the_fault():
    model = mlp(nn.Linear(8, 8))
    result = verify(lambda x: model[1:](nearly_sine(model[0](x))), randn(5, 4))
    assert result.wrong == ["input", "model.0.weight", "model.0.bias"]
    assert len(result.checked) == 7
    assert "1.001 times what it should be" in str(result)
    assert "grad * backward" in result.lines[1].location.source


@pytest.mark.parametrize("width", [8, 2048])
def test_a_pass_costs_a_handful_of_evaluations(width):
    model, calls = mlp(nn.Tanh(), width=width), []
    result = verify(lambda x: (calls.append(1), model(x))[1], randn(5, 4))
    assert result.verdict == "correct"
    assert result.evaluations == len(calls) <= 10


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("vector_quantization", ["detach", "detach"]),
        ("q_learning", ["no_grad"]),
        ("transformer_with_padding", ["padding_idx"]),
    ],
)
def test_stops_are_listed_and_strict_lets_them_vary(name, kinds):
    case = CORRECT[name]()
    assert [stop.label for stop in verify(*case).stops] == kinds
    assert verify(*case, strict=True).verdict == "wrong"


def test_inputs_that_require_a_gradient_are_the_only_ones_checked():
    def fn(x, target):
        return x * target.data

    assert verify(fn, randn(3), randn(3)).wrong == ["input 1"]
    assert verify(fn, randn(3, requires_grad=True), randn(3)).checked == ["input 0"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_modules(jit):
    model = jit.trace(mlp(nn.Tanh()), randn(5, 4))
    result = verify(model, randn(5, 4))
    if hasattr(torch.Tensor, "grad_dtype"):
        assert (result.verdict, len(result.checked)) == ("correct", 5)
    else:
        assert "can't run in float64" in str(result)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_compiled_modules_and_cond():
    model = torch.compile(mlp(nn.Tanh()))
    assert verify(model, randn(5, 4))
    assert verify(
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: -x, (x,)), randn(3)
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_where_gradients_are_switched_off(mode):
    with mode():
        assert verify(nearly_sine, randn(3)).verdict == "wrong"


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (torch.log, "the output of fn is non-finite"),
        (lambda x: (x - x.detach()).square().sum().sqrt(), "gradient of input is non-finite"),
        (torch.argmax, "no floating-point numbers"),
        (lambda x: x.exp().add_(1), "backward raised"),
        (lambda x: x * np.random.default_rng().random(), "different result each time"),
        (lambda x: torch.distributions.Gamma(x.exp(), 1).rsample(), "right only on average"),
        (lambda x: 1 + 1e-14 * nearly_sine(x), "wrong on its own"),
        (lambda x: (1e12 * x).sin(), "don't settle"),
    ],
)
def test_inconclusive_comes_with_its_reason(fn, reason):
    result = verify(fn, randn(6))
    assert result.verdict == "inconclusive"
    assert reason in result.reason


def test_lazy_modules_are_refused_untouched():
    layer = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="Call the module once first"):
        verify(layer, randn(2, 4))
    assert layer.has_uninitialized_params()


@pytest.mark.slow
def test_pytorchs_own_ops():
    script = pathlib.Path(__file__).parents[2] / "benchmarks" / "numeric_op_db.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("factor", [1, 2])
def test_a_weight_that_is_used_only_inside_torch_func(factor):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            both = torch.func.grad_and_value(lambda x, w: (x @ w).tanh().sum(), argnums=(0, 1))
            gradients, loss = both(x, weight)
            ctx.save_for_backward(*gradients)
            return loss

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], factor * grad * ctx.saved_tensors[1]

    weight = nn.Parameter(randn(4, 3))
    result = verify(lambda x: Fused.apply(x, weight), randn(5, 4))
    assert (result.checked, result.wrong) == (["input", "weight"], ["weight"] * (factor != 1))


def test_a_severed_input_is_said_first_and_the_advised_fix_is_correct():
    generator, critic, z = nn.Linear(4, 5), nn.Linear(5, 1), randn(8, 4)
    severed = verify(lambda z: critic(torch.eye(5)[generator(z).argmax(-1)]), z)
    assert severed.reason.startswith("no gradient reaches input, generator.weight")
    assert "argmax" in severed.lines[0].location.source

    def mended(z):
        return critic(ops.hard_one_hot(generator(z)))

    result = verify(mended, z)
    assert result and [stop.label for stop in result.stops] == ["straight-through"]
    assert verify(mended, z, strict=True).verdict == "wrong"
