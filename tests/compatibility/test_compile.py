"""`torch.compile` runs as it is and is listed as unobserved; `--eager` looks inside."""

import subprocess
import sys

import pytest
import scripts
import torch
from compatibility.harness import (
    STEPS,
    Net,
    assert_clean,
    assert_invisible,
    assert_located,
    assert_supported,
    cut,
    fit,
    seeded,
    state_of,
    watched,
)
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore")
# Inductor needs a C++ compiler and many seconds; `aot_eager` traces in the same way.
backends = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
both_ways = pytest.mark.parametrize("eager", [False, True], ids=["compiled", "eager"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def says(report, words):
    return any(words in blind for blind in report.unobserved)


def starved(report):
    return {name for finding in report.findings if finding.fails for name in finding.parameters}


@backends
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_cut_outside_compiled_code_is_found_at_its_line(backend, fullgraph):
    def train(fault):
        model = Net(fault)
        model.body = torch.compile(model.body, backend=backend, fullgraph=fullgraph)
        return fit(model)

    assert says(assert_supported(train), "--eager looks inside")


@backends
def test_a_cut_inside_compiled_code_shows_on_the_parameters(backend):
    def train(fault):
        return fit(torch.compile(Net(fault), backend=backend))

    assert_clean(assert_invisible(train, False))
    report = assert_invisible(train, True)
    assert starved(report) == {"body.0.weight", "body.0.bias"}, report
    assert "--eager" in report.findings[0].fix, report


@pytest.mark.parametrize("fullgraph", [False, True])
def test_eager_finds_the_line_and_says_that_it_looked(fullgraph):
    def train(fault):
        model = Net(fault)
        return fit(model, torch.compile(model, backend="eager", fullgraph=fullgraph))

    report = assert_supported(train, eager=True)
    assert says(report, "--eager ran") and not says(report, "--eager looks inside")


def test_the_compiler_sees_the_same_program():
    """The same graphs, compiled as often: before, during and after the watch."""

    def graphs_of(run):
        torch.compiler.reset()
        graphs = []

        def backend(graph, _):
            graphs.append(graph.code)
            return graph

        model = torch.compile(Net(), backend=backend)
        run(fit, model)
        fit(model)
        return graphs

    assert graphs_of(watched) == graphs_of(seeded) != []


@pytest.mark.slow
def test_the_compiler_does_not_learn_our_stand_ins():
    """It fills its tables as it is imported, so this takes a new process."""
    program = (
        "import torch, gradproof\n"
        "def add(x, array):\n"
        "    return x + torch.from_numpy(array) + from_numpy(array) + has_torch_function((x,))\n"
        "with gradproof.watch():\n"
        "    from torch import from_numpy\n"
        "    from torch.overrides import has_torch_function\n"
        "    compiled = torch.compile(add, backend='eager', fullgraph=True)\n"
        "    print(compiled(torch.ones(2), torch.ones(2).numpy()).tolist())\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[3.0, 3.0]\n", done.stderr


def test_an_alias_of_a_custom_function_compiles():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    def train(fault):
        model, double = Net(fault), Double.apply
        scale = torch.compile(lambda loss: double(loss), backend="eager", fullgraph=True)
        return fit(model, lambda x: scale(model(x)))

    assert_supported(train)


@both_ways
def test_a_graph_break(eager):
    def train(fault):
        model = Net()

        @torch.compile(backend="aot_eager")
        def body(x):
            hidden = model.body(x)
            torch.compiler.disable(torch.from_numpy)(x.numpy())
            return hidden * 2

        return fit(model, lambda x: model.head(cut(body(x), fault)).square().mean())

    assert_supported(train, eager=eager)


@both_ways
@pytest.mark.parametrize("compiled", [False, True], ids=["bare", "in compiled code"])
def test_cond(eager, compiled):
    def train(fault):
        model = Net()

        def body(x):
            return torch.cond(x.sum() > 0, torch.sin, lambda h: h.cos(), (model.body(x),))

        body = torch.compile(body, backend="eager", fullgraph=True) if compiled else body
        return fit(model, lambda x: model.head(cut(body(x), fault)).square().mean())

    assert_supported(train, eager=eager)


@both_ways
def test_flex_attention(eager):
    """It has no backward on a CPU, so it supplies frozen features."""

    def train(fault):
        model = Net(fault)
        causal = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 8, 8, device="cpu")

        def loss(x):
            x = x[None, None]
            return model(flex_attention(x, x, x, lambda s, b, h, q, k: s + (q - k), causal))

        return fit(model, loss)

    assert_supported(train, eager=eager)


@backends
@both_ways
def test_a_compiled_optimizer_step(backend, eager):
    def train(fault):
        model = Net(fault)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
        step = torch.compile(lambda: optimizer.step(), backend=backend)
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).backward()
            step()
        return state_of(model)

    assert_supported(train, eager=eager)


@pytest.mark.parametrize("with_step", [False, True])
def test_a_backward_inside_compiled_code(with_step):
    def train(fault):
        model = Net(fault)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.125)

        @torch.compile(backend="eager")
        def step(x):
            model(x).backward()
            if with_step:
                optimizer.step()

        for _ in range(STEPS):
            step(torch.randn(8, 4))
            if not with_step:
                optimizer.step()
            optimizer.zero_grad()
        return state_of(model)

    healthy = assert_invisible(train, False)
    assert_clean(healthy)
    assert healthy.steps == STEPS
    assert starved(assert_invisible(train, True)) == {"body.0.weight", "body.0.bias"}
    assert_located(watched(train, True, eager=True)[1])


def test_a_nan_from_compiled_code_is_reported():
    def train():
        model = Net()
        return fit(model, torch.compile(lambda x: (model(x) * 0).sqrt(), backend="aot_eager"))

    assert [f.rule for f in assert_invisible(train).findings if f.fails] == ["non-finite"]


@pytest.mark.parametrize("mishap", ["raises", "is exported", "is traced by fx"])
def test_watching_goes_on_after_compiled_code_that(mishap):
    if mishap == "is exported" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch may fail to export a compiled function")

    class Outer(torch.nn.Module):
        def forward(self, x):
            return double(x)

    double = torch.compile(lambda x: x @ x, backend="eager")

    def train(fault):
        if mishap == "is exported":
            torch.export.export(Outer(), (torch.ones(2, 2),))
        else:
            with pytest.raises(RuntimeError):
                double(torch.ones(2, 3)) if mishap == "raises" else torch.fx.symbolic_trace(Outer())
        return fit(Net(fault))

    assert_supported(train)


def test_the_eager_option_of_the_command():
    script = (
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "@torch.compile(fullgraph=True)\n"
        "def loss(x):\n"
        "    return model[1](model[0](x).detach()).square().mean()  # fault: graph-cut\n"
        "while True:\n"
        "    optimizer.zero_grad()\n"
        "    loss(torch.randn(8, 4)).backward()\n"
        "    optimizer.step()\n"
    )
    report, marks = scripts.run_text(script, "--eager")
    assert scripts.outcome(report, marks) == "located", scripts.describe(report)
    assert any("--eager ran" in blind for blind in report["unobserved"])
