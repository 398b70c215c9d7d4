"""The check of a custom backward finds wrong ones, and leaves no trace in the program."""

import concurrent.futures
import ctypes
import importlib.util
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import scripts
import torch

import gradproof
from gradproof.checks.custom_backward import measure as derivatives
from gradproof.numeric.rerun import sealed_fork
from gradproof.numeric.verification import custom_backward

pytestmark = pytest.mark.skipif(not sealed_fork.IS_POSSIBLE, reason="needs Linux")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cube(effect=lambda x: None, factor=2):
    """The derivative's factor is 3."""

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            effect(x)
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * factor * ctx.saved_tensors[0] ** 2

    return Cube.apply


def watched(apply, *shape, dtype=torch.float32):
    with gradproof.watch() as watcher:
        apply(torch.randn(shape or 5, dtype=dtype, requires_grad=True)).sum().backward()
    assert watcher.report.internal_error is None
    return watcher.report


def errors(report):
    return [finding.rule for finding in report.findings if finding.fails]


def listed(report):
    return " ".join(note for note in report.unobserved if note.startswith("the backward of"))


def test_state_in_memory_and_output_are_as_if_it_ran_once(capfd):
    calls, total = [], torch.zeros(())

    def effect(x):
        calls.append(x.dtype)
        total.add_(1)
        os.write(1, b"called")

    torch.randn(5)
    following = torch.rand(())
    torch.manual_seed(0)
    (finding,) = watched(cube(effect)).findings
    assert "0.667 times the derivative" in finding.fix
    assert (calls, total, torch.rand(())) == ([torch.float32], 1, following)
    assert capfd.readouterr().out == "called"


def test_open_files_and_sockets_get_nothing_more(tmp_path):
    near, far = socket.socketpair()
    with near, far, open(tmp_path / "log", "w") as log:
        log.write("buffered ")

        def effect(x):
            print("called", file=log, flush=True)
            os.write(near.fileno(), b"x")

        assert errors(watched(cube(effect))) == ["wrong-backward"]
        assert far.recv(99) == b"x"
    assert (tmp_path / "log").read_text() == "buffered called\n"


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("new"),
        lambda path: torch.save(torch.ones(1), str(path)),  # opens the file in C++
        lambda path: path.unlink(),
        lambda path: subprocess.run(["rm", path]),
    ],
)
def test_files_are_not_touched(write, tmp_path):
    paths = [tmp_path / str(number) for number in range(3)]
    for path in paths:
        path.write_text("old")
    each = iter(paths)
    assert "Cube" in listed(watched(cube(lambda x: write(next(each)))))
    assert [path.read_text() for path in paths[1:]] == ["old", "old"]


def test_shared_memory_is_not_written(tmp_path):
    tensor = torch.zeros(1).share_memory_()
    array = np.memmap(tmp_path / "counts", mode="w+", shape=1)
    for effect in (lambda x: tensor.add_(1), lambda x: np.add(array, 1, out=array)):
        assert "shared memory" in listed(watched(cube(effect)))
    assert (tensor.item(), array[0]) == (1, 1)


def test_a_wait_or_an_endless_loop_in_the_fork_is_cut_short(monkeypatch):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert "waits for" in listed(watched(cube(lambda x: pool.submit(int).result())))

    def spin(x, parent=os.getpid()):  # noqa: B008
        while os.getpid() != parent:
            time.monotonic()

    monkeypatch.setattr(derivatives, "_SECONDS", 1.0)
    assert "takes more than" in listed(watched(cube(spin)))


def test_it_works_after_openmp_has_started_its_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert errors(watched(cube(), 100_000)) == ["wrong-backward"]
    finally:
        torch.set_num_threads(threads)


def test_a_random_forward_is_listed():
    report = watched(cube(lambda x: x.data.add_(torch.rand(()))))
    assert not errors(report) and "random" in listed(report)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factor", [3, 3.07])
def test_it_is_checked_in_the_dtype_that_it_was_given(dtype, factor):
    def insist(x):
        assert x.dtype == dtype

    report = watched(cube(insist, factor), 16, 32, dtype=dtype)
    assert (errors(report), listed(report)) == (["wrong-backward"] * (factor != 3), "")


@pytest.mark.parametrize("factor", [2, 1])
def test_a_kernel_that_takes_raw_pointers(factor):
    def memory(t):
        return np.ctypeslib.as_array((ctypes.c_float * t.numel()).from_address(t.data_ptr()))

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            memory(out := torch.empty_like(x))[:] = memory(x) ** 2
            return out

        @staticmethod
        def backward(ctx, grad):
            return factor * grad * ctx.saved_tensors[0]

    report = gradproof.check(Square.apply, torch.randn(5, requires_grad=True))
    assert (errors(report), listed(report)) == (["wrong-backward"] * (factor != 2), "")


@pytest.mark.parametrize("sign", [1, -1])
def test_the_backward_of_a_library_operator(sign):
    def backward(ctx, grad):
        return sign * 3 * grad * ctx.saved_tensors[0] ** 2

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    space = f"watched{sign + 1}"
    library = torch.library.Library(space, "DEF")
    library.define("cube(Tensor x) -> Tensor")
    library.impl("cube", lambda x: x**3, "CPU")
    torch.library.register_autograd(f"{space}::cube", backward, setup_context=save, lib=library)
    report = watched(getattr(torch.ops, space).cube)
    assert listed(report) == ""
    found = [(f.label, "return sign" in f.location.source) for f in report.findings]
    assert found == [("the gradient for x is off", True)] * (sign < 0)


@pytest.mark.parametrize("uses_mean", [False, True])
def test_an_output_that_the_backward_ignores_matters_only_if_the_loss_uses_it(uses_mean):
    class Centre(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x - x.mean(), x.mean()

        @staticmethod
        def backward(ctx, grad, _):
            return grad - grad.mean()

    def loss(x):
        centred, mean = Centre.apply(x)
        return centred.exp() + (mean if uses_mean else 0)

    assert errors(watched(loss)) == ["wrong-backward"] * uses_mean


@pytest.mark.parametrize("rows", [64, 32])
def test_a_large_call_is_not_blamed_for_being_cut_short(rows, monkeypatch):
    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.rows = len(x)
            return x.mean(0)

        @staticmethod
        def backward(ctx, grad):
            return grad.expand(ctx.rows, -1) / rows

    monkeypatch.setattr(custom_backward, "_SMALL", 32)
    assert errors(watched(Mean.apply, 64, 8)) == ["wrong-backward"] * (rows != 64)


LIBRARY = """
import torch

class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_quantized):
        ctx.save_for_backward(x)
        scale = x.abs().max() / 127
        return (x / scale).round() * scale if is_quantized else x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2), None
"""


@pytest.mark.parametrize("is_quantized", [False, True])
def test_in_a_library_it_is_found_at_the_users_call_unless_it_may_be_meant(is_quantized, tmp_path):
    path = tmp_path / "site-packages" / "layers.py"
    path.parent.mkdir()
    path.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("layers", path)
    spec.loader.exec_module(layers := importlib.util.module_from_spec(spec))
    report = watched(lambda x: layers.Layer.apply(x, is_quantized), 32, 32)
    assert errors(report) == ["wrong-backward"] * (not is_quantized)
    for finding in report.findings:
        assert "layers.Layer.apply" in finding.location.source
        assert "return grad" in finding.related[0].location.source


def test_without_a_fork_it_is_listed_and_not_run(monkeypatch):
    monkeypatch.setattr(sealed_fork, "IS_POSSIBLE", False)
    calls = []
    report = watched(cube(calls.append))
    assert (len(calls), errors(report)) == (1, []) and "gradproof run" in listed(report)


NO_FORK = """
import torch
from gradproof.numeric.rerun import sealed_fork

sealed_fork.IS_POSSIBLE = False

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)

weight = torch.ones(3, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(20):
    optimizer.zero_grad()
    Double.apply(weight).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("flags", [[], ["--keep-going"]])
def test_without_a_fork_it_is_checked_only_if_the_script_is_stopped(flags, tmp_path):
    (tmp_path / "train.py").write_text(NO_FORK)
    report = scripts.run_folder(tmp_path, *flags)
    assert [finding["rule"] for finding in report["findings"]] == ["wrong-backward"] * (not flags)
    assert any("the backward of Double" in note for note in report["unobserved"]) == bool(flags)


COLLECTIVE = """
import sys, torch, torch.distributed as dist, gradproof

class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad

dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=0, world_size=1)
print(gradproof.check(Total.apply, torch.ones(3, requires_grad=True)).unobserved)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_collective_is_listed(tmp_path):
    command = [sys.executable, "-c", COLLECTIVE, tmp_path / "store"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "Total: it talks to other processes" in done.stdout, done.stderr
