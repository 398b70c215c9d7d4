"""Code that can't be run in float64 is judged at its own precision."""

import ctypes
import importlib.util
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numeric.kernels.catalogue import KERNELS, cases
from numeric.known_gradients import custom, mlp
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

from gradproof import compare, verify

QUICK = ["NumPy cross-entropy", "operator GeGLU", "Function layer norm", "Function flash attention"]


@pytest.mark.parametrize(("seed", "name"), list(enumerate(QUICK)))
def test_right_kernels_pass_and_planted_errors_are_found(seed, name):
    kernel = KERNELS[name]
    for check, dtype, error, kind, in_forward in cases(seed):
        inputs = kernel.inputs(dtype)
        function = kernel.planted(inputs, error, kind, in_forward=in_forward)
        if check == "verify":
            result = verify(function, *inputs)
        else:
            result = compare(kernel.formula.reference, function, *inputs)
        assert result.verdict != "inconclusive" and bool(result) != bool(error), result


@pytest.mark.slow
@pytest.mark.parametrize("name", ["C++ softmax", "Triton rotary", "Inductor SwiGLU"])
def test_kernels_that_need_a_compiler(name):
    if not (importlib.util.find_spec("triton") if "Triton" in name else shutil.which("c++")):
        pytest.skip(f"nothing here can build {name}")
    script = pathlib.Path(__file__).parents[2] / "benchmarks" / "numeric_kernels.py"
    command = [sys.executable, script, "--seeds=1", name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "inconclusive:" not in done.stdout, done.stdout + done.stderr


def refusing(function):
    def call(x):
        if x.dtype == torch.float64:
            raise TypeError("not for float64")
        return function(x)

    return call


def sine(error=0.0):
    return custom(refusing(torch.sin), lambda x: (1 + error) * x.cos())


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(power=st.integers(-4, 4), size=st.integers(1, 40), error=st.sampled_from([0, 1e-3, -1]))
def test_the_scale_of_the_inputs_does_not_decide(power, size, error):
    cube = custom(refusing(lambda x: x**3), lambda x: 3 * (1 + error) * x**2)
    assert verify(cube, randn(size) * 10.0**power).verdict == ("wrong" if error else "correct")


@pytest.mark.parametrize(
    ("dtype", "worst"), [(torch.float32, 1e-3), (torch.float16, 0.01), (torch.bfloat16, 0.05)]
)
def test_the_resolution_is_stated_and_true(dtype, worst):
    x = randn(300).to(dtype)
    result = verify(sine(), x)
    assert result.resolution <= worst and "to within" in result.reason
    assert verify(sine(result.resolution), x).verdict == "wrong"
    result = compare(torch.sin, custom(refusing(lambda x: -(-x * 3).div(3).sin()), torch.cos), x)
    assert result.resolution <= worst / 5 and "to within" in result.reason
    assert compare(torch.sin, sine(2 * result.resolution), x).verdict == "different"


def memory(tensor):
    """What a C kernel makes of `data_ptr()`."""
    kind = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}[tensor.dtype]
    return np.ctypeslib.as_array((kind * tensor.numel()).from_address(tensor.data_ptr()))


def test_a_kernel_gets_only_the_dtype_that_it_asked_for():
    seen = set()

    def square(x):
        x = x.float().contiguous()
        seen.add(x.dtype)
        result = torch.empty_like(x)
        memory(result)[:] = memory(x) ** 2
        return result

    kernel, x = custom(square, lambda x: 2 * x), randn(16)
    assert verify(kernel, x) and compare(kernel, torch.square, x)
    assert seen == {torch.float32}


@pytest.mark.parametrize("read", [memory, lambda x: x.detach().numpy()])
def test_a_kernel_that_takes_float64_and_computes_in_float32(read):
    def forward(x):
        return torch.from_numpy(np.sin(read(x).astype(np.float32))).to(x.dtype)

    for x in (randn(50), randn(50).double()):
        assert compare(custom(forward, torch.cos), torch.sin, x).verdict == "round-off"
        assert verify(custom(forward, torch.cos), x).verdict == "correct"
        assert verify(custom(forward, lambda x: 1.002 * x.cos()), x).verdict == "wrong"


def test_code_that_branches_on_the_dtype_is_judged_by_the_branch_that_it_takes():
    def halving(x):
        return x if x.dtype == torch.float64 else x / 2

    assert compare(lambda x: x, halving, randn(9)).verdict == "different"
    wrong = custom(torch.sin, lambda x: x.cos() * (1 if x.dtype == torch.float64 else 1.01))
    assert verify(wrong, randn(9)).verdict == "wrong"


@pytest.mark.parametrize("error", [0, 0.002])
def test_a_kernel_in_a_model_with_dropout_a_stop_and_a_checkpoint(error):
    model, kernel = mlp(nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8)), sine(error)

    def stopped(x):
        return kernel(model(x)) / x.norm().detach()  # blame

    def checkpointed(x):
        return kernel(checkpoint(model, x, use_reentrant=True))  # blame

    for function in (stopped, checkpointed):
        result = verify(function, randn(5, 4))
        assert result.verdict == ("wrong" if error else "correct"), result
        assert not error or "# blame" in result.lines[0].location.source


def test_one_16_bit_number_is_too_little_and_the_advice_works():
    x, labels = randn(16, 64).bfloat16(), torch.randint(64, (16,))
    result = verify(refusing(lambda x: (F.cross_entropy(x.float(), labels) + 30).to(x.dtype)), x)
    assert result.verdict == "inconclusive" and "return the loss in float32" in str(result)
    assert verify(refusing(lambda x: F.cross_entropy(x.float(), labels) + 30), x)


def test_a_write_on_a_branch_that_only_the_check_takes_is_undone():
    overflows, x = torch.zeros(()), torch.linspace(-1, 1, 9)

    def counting(x):
        if x.abs().max() > 1:
            overflows.add_(1)
        return sine()(x)

    assert verify(counting, x)
    assert overflows == 0


def miscompiling(graph, _):
    return lambda *args: [1.001 * result for result in graph(*args)]


@pytest.mark.filterwarnings("error::UserWarning")
def test_compiled_code_is_run_as_it_is():
    model, x = mlp(nn.BatchNorm1d(8, affine=False), nn.GELU()), randn(8, 4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    result = compare(model, torch.compile(model, backend=miscompiling), x)
    assert result.verdict == "different" and "g is 1.001 times f" in str(result)
    assert compare(model, torch.compile(model, backend="aot_eager"), x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_compiled_backward_is_verified():
    def backend(graph, _):
        return lambda *args: [1.002 * y - 0.002 * y.detach() for y in graph(*args)]

    layer, x = nn.Linear(4, 3), randn(8, 4)
    assert verify(torch.compile(lambda x: layer(x).tanh(), backend="aot_eager"), x)
    assert verify(torch.compile(lambda x: layer(x).sin(), backend=backend), x).verdict == "wrong"
    stopped = torch.compile(lambda x: layer(x) / x.norm().detach(), backend=backend)
    assert "not checked: the compiled code" in str(verify(stopped, x))


def test_a_kernel_that_truncates_to_tf32_is_not_wrong():
    def tf32(x):
        return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)

    def product(factor):
        class Product(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: tf32(x) @ weight)
            backward = staticmethod(lambda ctx, grad: factor * tf32(grad) @ weight.T)

        return Product.apply

    weight, x = tf32(randn(32, 32)), randn(32, 32)
    assert verify(product(1), x).verdict == "correct"
    assert verify(product(1.01), x).verdict == "wrong"


def test_kinks_in_16_bits_are_not_taken_for_a_wrong_factor():
    torch.manual_seed(0)
    layers = [nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)]
    model, x = nn.Sequential(*layers).bfloat16().requires_grad_(False), randn(8, 16).bfloat16()
    model[0].weight.requires_grad_()
    assert verify(lambda: refusing(F.silu)(model(x))).verdict != "wrong"


def test_integers_beside_a_kernel_are_compared_exactly():
    ids, x = torch.arange(1000), randn(3).bfloat16()
    result = compare(lambda x: (ids, x.sin()), lambda x: (ids + (ids == 500), sine()(x)), x)
    assert result.verdict == "different" and result.differences[0].index == (500,)
