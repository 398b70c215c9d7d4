"""Patterns of real programs that look like faults, in several forms, and their faulty twins."""

import loops
import pytest

OPTIONAL = """
    class Block(nn.Module):
        def __init__(self, use_norm):
            super().__init__()
            self.use_norm, self.linear = use_norm, nn.Linear(4, 4)
            self.norm = nn.LayerNorm(4){mark}
        def forward(self, x):
            x = self.linear(x)
            {line}
            return x
    model[0] = Block(False)
"""


@pytest.mark.parametrize(
    "line",
    loops.first_is_quick(
        "if self.use_norm: x = self.norm(x)",
        "x = self.norm(x) if self.use_norm else x",
        "x = (self.norm if self.use_norm else nn.Identity())(x)",
        "for layer in [self.norm] * self.use_norm: x = layer(x)",
        "if self.use_norm: x = F.layer_norm(x, [4], self.norm.weight, self.norm.bias)",
        "if self.use_norm: x = self.norm.forward(x)",
        "if self.use_norm: x = torch.utils.checkpoint.checkpoint(self.norm, x)",
        "if not self.use_norm: return x\n            x = self.norm(x)",
    ),
)
def test_a_layer_that_a_flag_switches_off(line):
    loops.check(before=OPTIONAL.format(line=line, mark=""))


def test_a_bare_parameter_that_a_flag_switches_off():
    text = OPTIONAL.format(line="if self.use_norm: x = x * self.norm", mark="")
    loops.check(before=text.replace("nn.LayerNorm(4)", "nn.Parameter(torch.ones(4))"))


@pytest.mark.parametrize("line", ["pass", "if self.use_norm: x = x.relu()", "self.norm.eps = 0.1"])
def test_a_layer_that_nothing_would_call(line):
    loops.check(before=OPTIONAL.format(line=line, mark="  # fault: unused-parameter"))


@pytest.mark.parametrize(
    "total",
    loops.first_is_quick(
        "(column + flat).mean()",
        "-(0.5 * (flat - column)).mean()",
        "(column + flat + column.abs()).mean(1).mean()",
        "torch.mean(torch.add(column, flat) / 2)",
    ),
)
def test_a_column_plus_a_flat_vector_that_is_only_averaged(total):
    loops.check(f"column, flat = (model(x) - y) ** 2, body(x).square().sum(1)\nloss = {total}")


def test_the_same_sum_when_it_is_squared():
    loops.check("both = model(x) + body(x).sum(1)  # fault: broadcast\nloss = (both**2).mean()")


@pytest.mark.parametrize(
    ("before", "zero"),
    [
        ("", "torch.zeros((), requires_grad=True)"),
        ("zero = torch.tensor(0.0, requires_grad=True)", "zero"),
        ("zero = torch.zeros(1).requires_grad_()", "0.25 * zero.sum()"),
        ("model.register_buffer('zero', torch.tensor(0.0, requires_grad=True))", "model.zero"),
        ("model.zero = torch.zeros(3, requires_grad=True)", "torch.stack([model.zero] * 2).mean()"),
    ],
)
def test_a_constant_zero_that_requires_a_gradient(before, zero):
    loops.check(f"loss = {zero} + F.mse_loss(model(x), y)", before)


@pytest.mark.parametrize(
    "slope",
    ["slope, = torch.autograd.grad(energy, proposal)", "energy.backward(); slope = proposal.grad"],
)
def test_a_nan_in_a_proposal_that_is_rejected(slope):
    forward = f"""
        proposal = (position + 2 * torch.randn(2)).requires_grad_()
        energy = (proposal - proposal.sqrt()).sum()
        {slope}
        if energy < 5:
            position = (proposal - 0.01 * slope).detach()
    """
    loops.check(forward, "position = torch.ones(2)", update="", optimizer="None")


def test_a_nan_that_is_kept():
    forward = """
        position.sqrt().sum().backward()  # fault: non-finite
        position = (position - position.grad).detach().requires_grad_()
    """
    loops.check(forward, "position = torch.ones(2, requires_grad=True)", "", "None")


def test_a_nan_in_a_line_search_that_backs_off():
    update = """
        slope, = torch.autograd.grad(energy(point), point)
        rate = 8.0
        while not energy(point - rate * slope) <= energy(point):
            rate /= 2
        with torch.no_grad():
            point -= rate * slope
    """
    before = """
        point = torch.full((2,), 9.0, requires_grad=True)
        def energy(p): return (p - p.sqrt()).sum()
    """
    loops.check("", before, update, optimizer="None", steps=5)


@pytest.mark.parametrize(
    "assignment",
    loops.first_is_quick(
        "model.mean.data = 0.9 * model.mean.data + 0.1 * h.mean(0).data",
        "model.mean.data.lerp_(h.mean(0).detach(), 0.1)",
        "with torch.no_grad(): model.mean.copy_(0.9 * model.mean + 0.1 * h.mean(0))",
    ),
)
@pytest.mark.parametrize("use", loops.first_is_quick("model.mean", "model.mean.detach()"))
@pytest.mark.parametrize("held", loops.first_is_quick("model", "nn.Sequential(body, head)"))
def test_a_running_average_that_is_a_parameter(assignment, use, held):
    loops.check(
        f"h = body(x)\n{assignment}\nloss = F.mse_loss(head(h - {use}), y)",
        "model.mean = nn.Parameter(torch.zeros(4))",
        optimizer=f"torch.optim.SGD({held}.parameters(), lr=0.05)",
    )


@pytest.mark.parametrize("value", ["error.item()", "error.detach()", "float(error.detach())"])
def test_a_running_average_of_the_loss_as_its_baseline(value):
    forward = f"""
        error = F.mse_loss(model(x), y)
        average = 0.9 * average + 0.1 * {value}
        loss = error - average
    """
    loops.check(forward, "average = 0.0")


@pytest.mark.parametrize(
    "start",
    loops.first_is_quick(
        "torch.zeros(8, 4, requires_grad=True)", "torch.zeros(8, 4).requires_grad_()"
    ),
)
@pytest.mark.parametrize(
    "state", ["{}", "first", "state.detach()", "state.detach().requires_grad_()", "first.clone()"]
)
def test_a_recurrent_state_that_starts_with_a_gradient(start, state):
    loops.check(
        f"state = model[0](x, {state.format(start)})\nloss = F.mse_loss(head(state), y)",
        f"model[0] = nn.GRUCell(4, 4)\nstate = first = {start}",
    )


TWO_OPTIMIZERS = """
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    other = torch.optim.SGD(first.parameters(), lr=0.01)
"""
TWO_LOSSES = """
    optimizer.zero_grad(), other.zero_grad()
    ({one}).backward()
    other.step()
    ({two}).backward(){mark}
    optimizer.step()
"""
OF_SECOND = "torch.optim.SGD(second.parameters(), lr=0.01)"


def test_a_decoder_that_learns_from_its_encoder_s_loss_and_from_its_own():
    one = "F.l1_loss(second(first(x)), x) + second(x).square().mean()"
    update = TWO_LOSSES.format(one=one, two="F.l1_loss(first(second(x)), x)", mark="")
    loops.check("", TWO_OPTIMIZERS, update, OF_SECOND)


def test_a_generator_that_learns_from_its_critic_s_loss():
    one, two = "(first(second(x)) - first(x)).mean()", "-first(second(x)).mean()"
    update = TWO_LOSSES.format(one=one, two=two, mark="  # fault: step-order")
    loops.check("", TWO_OPTIMIZERS, update, OF_SECOND)


def test_a_flat_prior_is_no_dead_term():
    prior = "torch.distributions.Uniform(-9.0, 9.0).log_prob(head.weight).sum()"
    loops.check(f"loss = F.mse_loss(model(x), y) - {prior}")


LOG_RATIO = """
    with torch.no_grad():
        old = body(x + 1).log_softmax(1)
    loss = F.mse_loss(model(x), y) + (body(x).log_softmax(1) - old).mean()
"""
SCORED_SAMPLE = """
    policy = torch.distributions.Normal(body(x), 1.0)
    action = policy.sample()
    value = head(action)
    loss = F.mse_loss(value, y) - (policy.log_prob(action) * y).mean()
"""
ATTACK = """
    slope, = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    loss = F.mse_loss(model(x + 0.1 * slope), y)
"""
CARRIED = """
    h = body(x).tanh()
    loss = F.mse_loss(head(h), y) + (h.mean() - last)
    last = h.mean().detach()
"""


@pytest.mark.parametrize("forward", [LOG_RATIO, SCORED_SAMPLE, ATTACK, CARRIED])
def test_a_constant_that_is_meant(forward):
    loops.check(forward, "last = 0")


def test_a_new_leaf_whose_gradient_nobody_reads():
    loops.check("""
        h = body(x)
        again = h.detach().requires_grad_()  # fault: graph-cut
        loss = F.mse_loss(head(h * again), y)
    """)


def test_a_backbone_that_is_frozen_by_leaving_it_out():
    loops.check(optimizer="torch.optim.SGD(head.parameters(), lr=0.05)")


def test_a_gradient_in_a_dry_run_is_no_excuse():
    forward = "loss = F.mse_loss(head(body(x).detach()), y)  # fault: graph-cut"
    loops.check(forward, "model(torch.randn(2, 4)).sum().backward()")


def test_a_cut_that_begins_in_mid_run_may_be_a_schedule():
    loops.check("h = body(x)\nloss = F.mse_loss(head(h.detach() if step >= 3 else h), y)")
