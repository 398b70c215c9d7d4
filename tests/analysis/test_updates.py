"""Losses that go nowhere and clipping that does nothing, beside their correct twins."""

import loops
import pytest

LOSS = "out = model(x)\nloss = F.mse_loss(out, y)\n"
DROPPED = "  # fault: dropped-loss"
CLIP = "nn.utils.clip_grad_norm_({}.parameters(), 0.1)"
SLOPE = """
    head.bias.requires_grad_(False)
    def slope(u, x): return torch.autograd.grad(u.sum(), x, create_graph=True)[0]
"""


@pytest.mark.parametrize(
    "line",
    loops.first_is_quick(
        "perplexity = loss.exp()",
        "total += loss * len(x)",
        "print(F.l1_loss(out, y).item())",
        "full = loss + F.l1_loss(out, y)\nloss = loss if step < 50 else full",
    ),
)
def test_a_number_beside_the_loss(line):
    loops.check(LOSS + line, "total = 0")


@pytest.mark.parametrize(
    "line",
    loops.first_is_quick(
        f"loss + F.l1_loss(out, y){DROPPED}",
        f"penalty = body.weight.abs().sum(){DROPPED}",
        f"full = loss + F.l1_loss(out, y){DROPPED}\nprint(full.item())",
        f"loss = loss + F.l1_loss(out, y){DROPPED}\nloss = F.huber_loss(out, y)",
    ),
)
def test_a_term_that_is_lost(line):
    loops.check(LOSS + line)


def test_the_sum_of_two_losses_that_each_have_their_backward():
    update = "optimizer.zero_grad()\nloss.backward(), other.backward()\noptimizer.step()"
    loops.check(LOSS + "other = model(-x).abs().mean()\nboth = loss + other", update=update)


@pytest.mark.parametrize(
    ("residual", "mark"),
    [
        ("slope(u, x) - x.cos()", ""),
        ("slope(slope(u, x)[:, 0], x)", ""),
        ("slope(u, x).norm(dim=1) - 1", DROPPED),
    ],
)
def test_an_equation_is_a_loss_and_a_gradient_penalty_is_not(residual, mark):
    forward = f"""
        u = model(x.requires_grad_())
        print(F.mse_loss(u, y).item()){mark}
        loss = ({residual}).square().mean()
    """
    loops.check(forward, SLOPE)


@pytest.mark.parametrize(("also", "mark"), [("model", ""), ("head", "  # fault: misplaced-clip")])
def test_clipping_a_frozen_network(also, mark):
    clips = f"{CLIP.format('teacher')}{mark}\n{CLIP.format(also)}\noptimizer.step()"
    update = loops.UPDATE.replace("optimizer.step()", clips)
    loops.check(before="teacher = nn.Linear(4, 1).requires_grad_(False)", update=update)


@pytest.mark.parametrize(
    "clip",
    [
        "nn.utils.clip_grad_norm_(once, 0.1)  # fault: misplaced-clip",
        "nn.utils.clip_grad_norm_(model.parameters(), 0)  # fault: misplaced-clip",
        "nn.utils.clip_grad_norm_(model.parameters(), -1)  # fault: misplaced-clip",
        "for p in model.parameters(): p.grad.clamp(-0.1, 0.1)  # fault: misplaced-clip",
        "for p in model.parameters(): p.grad.data.clamp(max=0.1)  # fault: misplaced-clip",
        "for p in model.parameters(): p.grad.data.clamp_(-0.1, 0.1)",
        "for p in model.parameters(): p.grad = p.grad.clamp(-0.1, 0.1)",
        "for p in model.parameters(): torch.clamp(p.grad, -0.1, 0.1, out=p.grad)",
        "for group in (model.parameters(), []): nn.utils.clip_grad_norm_(group, 0.1)",
    ],
)
def test_clipping_between_backward_and_the_step(clip):
    update = loops.UPDATE.replace("optimizer.step()", f"{clip}\noptimizer.step()")
    loops.check(before="once = model.parameters()", update=update)


@pytest.mark.parametrize("other", ["x", "x + 0.01 * torch.randn(8, 4)"])
@pytest.mark.parametrize(
    "distance",
    loops.first_is_quick(
        "F.mse_loss(h, target)",
        "(target - h).square().mean()",
        "F.kl_div(h.log_softmax(1), target.softmax(1), reduction='batchmean')",
    ),
)
def test_a_network_that_is_its_own_teacher(distance, other):
    forward = f"""
        h = body(x)
        with torch.no_grad():
            target = body({other})
        term = {distance}{"  # fault: zero-gradient" * (other == "x")}
        loss = F.mse_loss(head(h), y) + term
    """
    loops.check(forward)


def test_a_ratio_to_itself_has_a_gradient():
    loops.check("out = model(x)\nloss = ((out - out.detach()).exp() * y).mean()")


@pytest.mark.parametrize(("zeroed", "mark"), [("model", "  # fault: zero-gradient"), ("head", "")])
def test_weights_that_start_at_zero(zeroed, mark):
    before = f"for p in {zeroed}.parameters(): nn.init.zeros_(p)"
    loops.check(f"loss = F.mse_loss(model(x), y){mark}", before)


@pytest.mark.parametrize(
    "line", [f"norm = {CLIP}  # fault: misplaced-clip", f"norm = {CLIP}\nprint(norm)"]
)
def test_clipping_after_the_step_measures_only_if_its_result_is_read(line):
    loops.check(update=f"{loops.UPDATE}\n{line.format('model')}")


@pytest.mark.parametrize(("copy", "mark"), [(".clone()", ""), ("", "  # fault: zero-gradient")])
def test_the_distance_from_the_first_weights(copy, mark):
    before = f"first = [weight.detach(){copy} for weight in model.parameters()]"
    distances = "(p - q).square().sum() for p, q in zip(model.parameters(), first)"
    loops.check(f"{LOSS}loss = loss + sum({distances}){mark}", before)


@pytest.mark.parametrize(
    "term",
    loops.first_is_quick(
        "(h - h.clamp(-50, 50)).square().mean()",
        "F.mse_loss(h, h.detach().clamp(-50, 50))",
        "F.mse_loss(h, h.clamp(-50, 50).detach())",
        "max(0, step - 50) * F.mse_loss(h, body(x).detach())",
    ),
)
def test_a_term_that_is_idle_so_far(term):
    loops.check(f"h = body(x)\nloss = F.mse_loss(head(h), y) + {term}")


@pytest.mark.parametrize(
    "body",
    [
        f"loss = F.mse_loss(model(x + k), y){DROPPED}",
        "loss += F.mse_loss(model(x + k), y)",
        "loss = loss + F.mse_loss(model(x + k), y)",
        "loss = F.mse_loss(model(x + k), y); print(loss.item())",
        "parts.append(F.mse_loss(model(x + k), y)); loss = sum(parts) / len(parts)",
    ],
)
@pytest.mark.parametrize("rounds", loops.first_is_quick(2, 5))
def test_a_loss_in_an_inner_loop(body, rounds):
    loops.check(f"loss, parts = 0, []\nfor k in range({rounds}):\n    {body}")
