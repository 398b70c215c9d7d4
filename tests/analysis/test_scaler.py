"""A GradScaler leaves the unscaling to a fused optimizer. The report is the same either way."""

import loops
import pytest
import scripts

SCALED = """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    {clip}
    scaler.step(optimizer)
    scaler.update()
"""
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 100.0)"
OPTIMIZERS = [
    f"torch.optim.{kind}(model.parameters(), lr=0.01, fused={fused})"
    for kind in ("AdamW", "SGD")
    for fused in (True, False)
]
each_optimizer = pytest.mark.parametrize("optimizer", loops.first_is_quick(*OPTIMIZERS))


def scaled(optimizer, *forward, clip="", scale="2.0**16", **named):
    before = f"scaler = torch.amp.GradScaler('cpu', init_scale={scale})"
    update = SCALED.format(clip=clip)
    return loops.check(*forward, before=before, update=update, optimizer=optimizer, **named)


@each_optimizer
@pytest.mark.parametrize("clip", ["", f"scaler.unscale_(optimizer); {CLIP}"])
def test_norms_are_unscaled(optimizer, clip):
    plain, report = loops.check(optimizer=optimizer), scaled(optimizer, clip=clip)
    for one, other in zip(report["parameters"], plain["parameters"], strict=True):
        assert one["gradient_norms"] == pytest.approx(other["gradient_norms"], rel=1e-3)


@each_optimizer
def test_early_overflows_are_no_finding(optimizer):
    forward = "loss = F.mse_loss(model(x).half().float(), y)"
    assert scaled(optimizer, forward, scale="2.0**22", steps=30)["steps"] == 10


@each_optimizer
@pytest.mark.parametrize("scale", ["2.0**10", "2.0**20"])
def test_a_later_nan_is_found_behind_the_skipped_steps(optimizer, scale):
    forward = """
        out = model(x).half().float()
        spread = (out - out.detach() + (step < 7)).abs().sqrt()  # fault: non-finite
        loss = F.mse_loss(out, y) + 0.01 * spread.mean()
    """
    assert scripts.alarms(scaled(optimizer, forward, scale=scale, steps=80))[0]["step"] > 1


@each_optimizer
def test_clipping_before_the_unscaling(optimizer):
    scaled(optimizer, clip=f"{CLIP}  # fault: misplaced-clip")


@each_optimizer
def test_every_step_is_skipped(optimizer):
    update = SCALED.format(clip="").replace("(optimizer)", "(optimizer)  # fault: no-update")
    loops.check(
        "loss = F.mse_loss(model(x).half().float(), y)",
        "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**30)",
        update.replace("update()", "update(2.0**30)"),
        optimizer,
        steps=60,
    )


@each_optimizer
def test_a_step_that_goes_round_the_scaler(optimizer):
    update = loops.UPDATE.replace("loss.", "scaler.scale(loss).") + "  # fault: step-order"
    scaler = "scaler = torch.amp.GradScaler('cpu', init_scale=2.0)"
    loops.check(before=scaler, update=update, optimizer=optimizer)


@each_optimizer
@pytest.mark.parametrize(
    "second",
    loops.first_is_quick(
        "model(-x).abs().mean().backward()  # fault: step-order",
        "scaler.scale(model(-x).abs().mean()).backward()",
        "(scaler.get_scale() * model(-x).abs().mean()).backward()",
        "model(-x).abs().mean().backward(scaler.scale(torch.ones(())))",
        "scaler.unscale_(optimizer); body.weight.abs().sum().backward()",
    ),
)
def test_a_second_backward(optimizer, second):
    scaled(optimizer, clip=second)


@each_optimizer
@pytest.mark.parametrize("rest", ["h.backward(cut.grad)", "(h * cut.grad).sum().backward()"])
def test_a_scaled_gradient_that_is_handed_on(optimizer, rest):
    forward = "h = body(x)\ncut = h.detach().requires_grad_()\nloss = F.mse_loss(head(cut), y)"
    scaled(optimizer, forward, clip=rest)
