"""Each error of autograd is explained at the line to change."""

import loops
import pytest
import scripts

NO_DERIVATIVE = [
    "torch.igamma(h.abs() + 1, torch.ones(4))",
    "h // 0.3",
    "torch.unique(h).mean() + h",
    "torch.special.zeta(h.abs() + 2, 2.0)",
    "torch.heaviside(h, torch.zeros(1))",
    "torch.geqrf(h)[0]",
    "torch.aminmax(h.detach())[0] + torch.nextafter(h, h + 1).floor_divide(2)",
]


@pytest.mark.parametrize("expression", loops.first_is_quick(*NO_DERIVATIVE))
def test_an_operation_without_a_derivative(expression):
    report = loops.check(f"""
        h = body(x)
        h = {expression}  # fault: autograd-error
        loss = F.mse_loss(head(h.tanh()), y)
    """)
    assert scripts.alarms(report)[0]["message"] == "an operation has no derivative"


@pytest.mark.parametrize(
    "expression",
    loops.first_is_quick(
        "F.scaled_dot_product_attention(*[h[None, None]] * 3)[0, 0]",
        "F.hardsigmoid(h)",
        "F.embedding_bag(torch.eye(8).long(), h)",
    ),
)
def test_an_operation_without_a_second_derivative(expression):
    loops.check(f"""
        h = body(x.requires_grad_())
        h = {expression}  # fault: autograd-error
        slope, = torch.autograd.grad(head(h.tanh()).sum(), x, create_graph=True)
        loss = slope.square().mean() + head(x).mean()
    """)


OTHERS = {
    "out": "h = body(x)\ntorch.tanh(h, out=x)  # fault: autograd-error\nloss = head(x).mean()",
    "not scalar": "loss = model(x)\nloss.backward()  # fault: autograd-error",
    "numpy": "loss = model(x).mean()\nloss.numpy()  # fault: autograd-error",
    "flag": "h = body(x)\nh.requires_grad = False  # fault: autograd-error",
    "unused input": """
        other = x.clone().requires_grad_()
        loss, = torch.autograd.grad(model(x).sum(), other)  # fault: autograd-error
    """,
    "leaf in place": "body.weight -= 0.1  # fault: inplace-overwrite|autograd-error",
    "view in place": """
        a, b = body(x).chunk(2, 1)
        a += 1  # fault: inplace-overwrite|autograd-error
    """,
    "deepcopy": """
        import copy
        body.kept = body(x)
        copy.deepcopy(model)  # fault: autograd-error
    """,
    "complex": "loss = torch.fft.fft(body(x)).sum()\nloss.backward()  # fault: autograd-error",
    "gradient's shape": "model(x).backward(torch.ones(8))  # fault: autograd-error",
    "hook on a constant": "x.register_hook(print)  # fault: autograd-error",
    "retain_grad of a constant": "x.retain_grad()  # fault: autograd-error",
    "hook changes the shape": """
        h = body(x)
        h.register_hook(lambda grad: grad.sum(0))  # fault: autograd-error
        loss = head(h).mean()
        loss.backward()  # fault: autograd-error
    """,
    "grad of another shape": "body.weight.grad = torch.ones(3)  # fault: autograd-error",
}


@pytest.mark.parametrize("name", loops.first_is_quick(*OTHERS))
def test_another_error(name):
    loops.check(OTHERS[name])


def test_inference_mode_is_blamed_however_far_inside_the_tensor_is_made():
    before = """
        def inner(x):
            return body(x)
        @torch.inference_mode()  # fault: autograd-error
        def features(x):
            return inner(x)
    """
    loops.check("loss = F.mse_loss(head(features(x)), y)", before)


def test_an_error_that_the_program_catches_is_no_finding():
    loops.check("""
        try:
            torch.igamma(body(x).abs() + 1, torch.ones(4)).sum().backward()
        except RuntimeError:
            pass
        loss = F.mse_loss(model(x), y)
    """)


def test_a_crash_before_training_gets_no_advice_to_watch_for_longer():
    report, _ = scripts.run_text(loops.script("loss = misspelt(x)"))
    assert report["status"] == "script-failed"
    assert "--steps" not in str(report)


FREED = "  # fault: freed-graph"


@pytest.mark.parametrize(
    "lines",
    loops.first_is_quick(
        f"@functools.cache{FREED}\ndef table():\n return scale.sin()",
        f"def table():\n if not kept:\n  t = scale.sin()\n  kept[0] = t{FREED}\n return kept[0]",
        f"def table():\n global kept\n if not len(kept): kept = scale.sin(){FREED}\n return kept",
        f"def table():\n return kept[0] if kept else kept.setdefault(0, scale.sin()){FREED}",
    ),
)
def test_the_cache_that_keeps_a_graph(lines):
    before = "import functools\nkept = {}\nscale = body.scale = nn.Parameter(torch.ones(4))\n"
    loops.check("loss = F.mse_loss(model(x * table()), y)", before + lines)
