"""The numbers of `--terms`, against a separate backward pass for each term."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gradproof.watcher import Options, Watcher

STEPS = 3


class Reference:
    """The gradient and the value of each named term, summed since `clear`."""

    def __init__(self, model, is_on):
        self.model, self.is_on = model, is_on
        self.clear()

    def clear(self):
        self.values, self.gradients = {}, {}

    def add(self, **terms):
        for name, term in terms.items() if self.is_on else ():
            parameters = dict(self.model.named_parameters())
            grads = torch.autograd.grad(
                term, parameters.values(), retain_graph=True, materialize_grads=True
            )
            self.values[name] = self.values.get(name, 0) + term.item()
            known = self.gradients.setdefault(name, dict.fromkeys(parameters, 0))
            for key, grad in zip(parameters, grads, strict=True):
                known[key] = known[key] + grad.double().flatten()

    def check(self, terms):
        flat = {name: torch.cat(list(each.values())) for name, each in self.gradients.items()}
        for term, (name, own) in zip(terms, flat.items(), strict=True):
            assert term.value == pytest.approx(self.values[name], rel=1e-4, abs=1e-6)
            assert term.gradient_norm == pytest.approx(own.norm().item(), rel=1e-4)
            if len(flat) == 1:
                assert term.cosine is None
                continue
            rest = sum(other for other in flat.values() if other is not own)
            cosine = own @ rest / own.norm() / rest.norm()
            assert term.cosine == pytest.approx(cosine.item(), abs=1e-4)
            squares = {key: g.square().sum().item() for key, g in self.gradients[name].items()}
            for module, share in zip(term.modules, term.shares, strict=True):
                own_keys = [key for key in squares if _belongs(key, module)]
                expected = sum(map(squares.get, own_keys)) / sum(squares.values())
                assert share == pytest.approx(expected, abs=1e-4)
            assert sum(term.shares) == pytest.approx(1)


def _belongs(key, module):
    return f".{module}".endswith(f".{key.rpartition('.')[0] or key}")


def measured(train, steps=STEPS):
    """The report on `train(False)`. `train(True)` is the same run, which takes the references."""
    torch.manual_seed(0)
    watcher = Watcher(Options(steps, terms=True))
    with watcher:
        train(False)
    assert watcher.report.internal_error is None, watcher.report.internal_error
    return watcher.report


def references(train):
    torch.manual_seed(0)
    return train(True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = (nn.Linear(4, 4) for _ in range(3))
        self.log_var = nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.left(hidden), self.right(hidden)


def training(loss_of, batches=1, scaler=False):
    """`loss_of` returns the loss, and its weighted terms."""

    def train(is_reference):
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        reference = Reference(model, is_reference)
        scaling = torch.amp.GradScaler("cpu", enabled=scaler)
        for _ in range(STEPS):
            optimizer.zero_grad(set_to_none=batches == 1)
            reference.clear()
            for _ in range(batches):
                loss, terms = loss_of(model, *model(torch.randn(8, 4)))
                reference.add(**{str(i): term / batches for i, term in enumerate(terms())})
                scaling.scale(loss / batches).backward()
            scaling.step(optimizer)
            scaling.update()
        return reference

    return train


def losses(model, a, b):
    return [
        a.var(),
        F.mse_loss(a, b),
        b.exp().mean(),
        (a * b).sum() / model.log_var.exp(),
        model.log_var,
    ]


def in_place(terms):
    total = 0
    for term in terms:
        total += term
    return total


def subtracted(terms):
    return terms[0] - (0 - sum(terms[1:]))


SUMS = [sum, in_place, subtracted, lambda terms: torch.stack(terms).sum()]
WEIGHTS = st.sampled_from([1.0, -1.0, 0.01, 0.5, 30.0])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.integers(0, 4), WEIGHTS, min_size=2),
    st.sampled_from(SUMS),
    WEIGHTS,
    st.integers(1, 3),
    st.booleans(),
)
def test_any_weighted_sum(weights, add_up, outer, batches, scaler):
    def loss_of(model, a, b):
        every = losses(model, a, b)
        terms = [weight * every[index] for index, weight in weights.items()]
        return outer * add_up(terms), lambda: [outer * term for term in terms]

    train = training(loss_of, batches, scaler)
    references(train).check(measured(train).terms)


def per_example(model, a, b):
    first, second = a.exp().sum(1), 2 * b.exp().mean(1)
    return (first + second).mean(), lambda: [first.mean(), second.mean()]


def shared(model, a, b):
    spread = a.var()
    squared = (spread - b.mean()).square()
    return spread + squared, lambda: [spread, squared]


def bare_parameter(model, a, b):
    fit = a.var() / model.log_var.exp()
    return fit + model.log_var, lambda: [fit, model.log_var]


def recomputed(model, a, b):
    first = checkpoint(lambda x: model.right(F.dropout(x)), a, use_reentrant=False).var()
    second = b.std()
    return first + second, lambda: [first, second]


def alone(model, a, b):
    loss = F.mse_loss(a, b)
    return loss, lambda: [loss]


@pytest.mark.parametrize("loss_of", [per_example, shared, bare_parameter, recomputed, alone])
def test_kinds_of_terms(loss_of):
    train = training(loss_of)
    references(train).check(measured(train).terms)


def test_a_vae():
    def train(is_reference):
        model = nn.ModuleDict({"encoder": nn.Linear(6, 4), "decoder": nn.Linear(2, 6)})
        optimizer = torch.optim.Adam(model.parameters())
        reference = Reference(model, is_reference)
        for _ in range(STEPS):
            x = torch.rand(16, 6)
            mu, log_var = model.encoder(x).chunk(2, dim=1)
            output = model.decoder(mu + torch.randn_like(mu) * (0.5 * log_var).exp())
            fit = F.binary_cross_entropy_with_logits(output, x, reduction="sum")
            kl = -0.5 * torch.sum(1 + log_var - mu.pow(2) - log_var.exp())
            reference.clear()
            reference.add(fit=fit / 16, kl=4 * kl / 16)
            optimizer.zero_grad()
            ((fit + 4 * kl) / 16).backward()
            optimizer.step()
        return reference

    terms = measured(train).terms
    references(train).check(terms)
    assert [term.modules for term in terms] == [["encoder", "decoder"], ["encoder"]]


def test_a_gan():
    def train(is_reference):
        nan_source = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 4))
        critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        makes, judges = (torch.optim.Adam(net.parameters()) for net in (nan_source, critic))
        of_maker, of_critic = Reference(nan_source, is_reference), Reference(critic, is_reference)
        for step in range(1, STEPS + 1):
            real, fake = torch.randn(8, 4, requires_grad=True), nan_source(torch.randn(8, 2))
            judges.zero_grad()
            score = critic(real)
            (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
            on_real, penalty = F.softplus(-score).mean(), 5 * slope.square().mean()
            on_fake = F.softplus(critic(fake.detach())).mean()
            of_critic.clear()
            of_critic.add(real=on_real, penalty=penalty, fake=on_fake)
            (on_real + penalty).backward()
            on_fake.backward()
            judges.step()
            if step == STEPS:  # watching ends here, so the nan_source's last pass was a round ago
                break
            makes.zero_grad()
            fooled, spread = F.softplus(-critic(fake)).mean(), -0.1 * fake.std()
            of_maker.clear()
            of_maker.add(fooled=fooled, spread=spread)
            (fooled + spread).backward()
            makes.step()
        return of_critic, of_maker

    terms = measured(train).terms
    of_critic, of_maker = references(train)
    of_critic.check(terms[:3])
    of_maker.check(terms[3:])


def test_a_mixture_of_experts():
    def train(is_reference):
        experts = nn.ModuleList(nn.Linear(4, 3) for _ in range(6))
        model = nn.ModuleDict({"router": nn.Linear(4, 6), "experts": experts})
        optimizer = torch.optim.AdamW(model.parameters())
        reference = Reference(model, is_reference)
        for _ in range(STEPS):
            x, y = torch.randn(5, 4), torch.randint(3, (5,))  # too few to reach every expert
            logits = model.router(x)
            gates = logits.softmax(1)
            best, chosen = gates.max(1)
            output = torch.zeros(5, 3)
            for index in chosen.unique().tolist():
                rows = chosen == index
                output[rows] = experts[index](x[rows]) * best[rows, None]
            task = F.cross_entropy(output, y)
            balance = 0.06 * (gates.mean(0) * F.one_hot(chosen, 6).float().mean(0)).sum()
            z_loss = 1e-4 * logits.logsumexp(1).square().mean()
            reference.clear()
            reference.add(task=task, balance=balance, z_loss=z_loss)
            optimizer.zero_grad()
            (task + balance + z_loss).backward()
            optimizer.step()
        return reference

    terms = measured(train).terms
    references(train).check(terms)
    assert terms[2].modules == ["router"] and terms[2].note.startswith("it is negligible")


def test_a_closure_counts_its_last_call():
    def train(is_reference):
        model = Net()
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        reference, x = Reference(model, is_reference), torch.randn(8, 4)

        def closure():
            optimizer.zero_grad()
            a, b = model(x)
            first, second = a.var(), b.square().mean()
            reference.clear()
            reference.add(first=first, second=second)
            (loss := first + second).backward()
            return loss

        for _ in range(STEPS):
            optimizer.step(closure)
        return reference

    references(train).check(measured(train).terms)


def test_master_weights():
    def train(is_reference):
        model = Net()
        masters = [p.detach().double().requires_grad_() for p in model.parameters()]
        optimizer, reference = torch.optim.SGD(masters), Reference(model, is_reference)
        for _ in range(STEPS):
            model.zero_grad()
            loss, terms = per_example(model, *model(torch.randn(8, 4)))
            reference.clear()
            if is_reference:
                reference.add(first=terms()[0], second=terms()[1])
            loss.backward()
            for master, p in zip(masters, model.parameters(), strict=True):
                master.grad = None if p.grad is None else p.grad.double()
            optimizer.step()
        return reference

    references(train).check(measured(train).terms)


def report_on(loss_of, steps=STEPS):
    return measured(training(lambda *arguments: (loss_of(*arguments), list)), steps)


def test_a_constant_has_a_value_and_no_gradient():
    values = []

    def loss_of(model, a, b):
        values.append(b.std().detach())
        return 2 * (a.var() - values[-1])

    constant = report_on(loss_of).terms[1]
    assert constant.value == pytest.approx(-2 * values[-1].item(), rel=1e-4)
    assert (constant.gradient_norm, constant.cosine, constant.note) == (0, None, None)


@pytest.mark.parametrize(
    ("loss_of", "notes"),
    [
        (lambda m, a, b: a.var() + b.std(), ["", ""]),
        (lambda m, a, b: a.var() + 1e-4 * a.std(), ["it drowns", "it is negligible:"]),
        (lambda m, a, b: a.var() + 1e-4 * b.std(), ["it drowns", "it is negligible on"]),
        (lambda m, a, b: a.var() + 1e-4 * m.log_var.square(), ["", ""]),
        (lambda m, a, b: a.var() - a.std(), ["it opposes", "it opposes"]),
        (lambda m, a, b: a.var() + 0 * b.std(), ["", "its gradient is zero"]),
    ],
)
def test_notes(loss_of, notes):
    report = report_on(loss_of)
    for term, note in zip(report.terms, notes, strict=True):
        assert term.note.startswith(note) if note else term.note is None
        assert not note or (term.note in str(report) and term.note in report._repr_html_())


class OnlyOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.factor = 2
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return vars(ctx).pop("factor") * gradient


def clipped(model, a, b):
    a.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return a.var() + a.std()


def reentrant(model, a, b):
    return checkpoint(model.left, a, use_reentrant=True).var() + b.std()


@pytest.mark.parametrize(
    ("loss_of", "steps", "reason"),
    [
        (lambda m, a, b: OnlyOnce.apply(a).var() + b.std(), STEPS, "fails with KeyError"),
        (clipped, STEPS, "don't add up to the whole"),
        (reentrant, STEPS, "use_reentrant=False"),
        (lambda m, a, b: a.var() + b.std(), 10, f"--steps {STEPS} ends on one"),
    ],
)
def test_it_says_why_not(loss_of, steps, reason):
    report = report_on(loss_of, steps)
    assert report.script_error is None
    assert [(t.value, t.gradient_norm, t.cosine) for t in report.terms] == [(None,) * 3] * 2
    assert sum(reason in line for line in report.unobserved) == 1, report.unobserved


def test_the_programs_own_gradients_are_untouched():
    models = []

    def loss_of(model, a, b):
        models.append(model)
        return a.var() + b.std(), list

    measured(training(loss_of))
    references(training(loss_of))
    for ours, plain in zip(models[0].parameters(), models[-1].parameters(), strict=True):
        assert torch.equal(ours, plain)
