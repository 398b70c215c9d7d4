"""PyTorch's own ways to train."""

import concurrent.futures
import threading

import pytest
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
    state_of,
    watched,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore")
both_checkpoints = pytest.mark.parametrize("reentrant", [True, False])


@both_checkpoints
@pytest.mark.parametrize("inside", [True, False], ids=["cut inside", "cut after"])
def test_checkpointing(reentrant, inside):
    def train(fault):
        model = nn.Sequential(nn.Linear(4, 4), Net())

        def block(x):
            return x + cut(model[1].body(x), fault and inside)

        def loss(x):
            hidden = checkpoint(block, model[0](x), use_reentrant=reentrant)
            return model[1].head(cut(hidden, fault and not inside)).square().mean()

        return fit(model, loss)

    assert_supported(train)


@both_checkpoints
def test_sequential_and_nested_checkpoints(reentrant):
    def train(fault):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), Net(fault))

        def middle(x):
            return checkpoint_sequential(model[1:3], 2, x, use_reentrant=reentrant)

        return fit(
            model, lambda x: model[3](checkpoint(middle, model[0](x), use_reentrant=reentrant))
        )

    assert_supported(train)


def test_a_reentrant_checkpoint_on_the_data_trains_nothing():
    def train():
        model = Net()

        def loss(x):
            hidden = checkpoint(model.body, x, use_reentrant=True)  # fault: graph-cut
            return model.head(hidden).square().mean()

        return fit(model, loss)

    assert "use_reentrant=False" in assert_located(assert_invisible(train)).fix


def scaled_training(model, scale, steps=STEPS, **options):
    """Trains until the scaler has let `steps` steps through, or has skipped 40."""
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    scales = [scale]
    while len(scales) - len(set(scales)) < steps and len(set(scales)) < 40:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(8, 4))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, state_of(model)


def test_autocast_with_a_scaler():
    assert_supported(lambda fault: scaled_training(Net(fault), 2.0**8))


@pytest.mark.parametrize("fused", [False, True])
def test_overflows_that_the_scaler_skips_are_no_fault(fused):
    def train(fault):
        scales, state = scaled_training(Net(fault), 2.0**20, fused=fused)
        assert scales[1] < scales[0]
        return scales, state

    assert_clean(assert_invisible(train, False))
    assert_located(assert_invisible(train, True))


def test_a_nan_that_no_scale_cures_is_found():
    class Singular(nn.Linear):
        def forward(self, x):
            return (super().forward(x) - 9).sqrt()  # fault: non-finite

    assert_located(assert_invisible(lambda: scaled_training(Net(body=Singular(4, 4)), 2.0**16)))


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_and_clipping(clip, set_to_none):
    def train(fault):
        model = Net(fault)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for index in range(1, 3 * STEPS + 1):
            (model(torch.randn(8, 4)) / 3).backward()
            if index % 3 == 0:
                clip(model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        return state_of(model)

    assert_supported(train)


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Adagrad"])
@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_fast_optimizers(kind, option):
    def train(fault):
        model = Net(fault)
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **{option: True})
        return fit(model, optimizer=optimizer)

    assert_supported(train)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.Adam])
def test_closures(kind):
    def train(fault):
        model, x = Net(fault).eval(), torch.randn(8, 4)
        optimizer = kind(model.parameters(), lr=0.1)

        def closure():
            optimizer.zero_grad()
            loss = model(x)
            loss.backward()
            return loss

        return [optimizer.step(closure), *(optimizer.step(closure=closure) for _ in "23")]

    assert_supported(train)


def test_an_optimizer_step_inside_backward():
    def train(fault):
        model = Net(fault)
        optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        for _ in range(STEPS):
            model(torch.randn(8, 4)).backward()
        return state_of(model)

    assert_clean(assert_invisible(train, False))


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        lambda body: lambda x: torch.func.vmap(torch.func.jacrev(body))(x).sum(1) + body(x),
        lambda body: lambda x: sum(torch.func.jvp(body, (x,), (torch.ones_like(x),))),
        lambda body: lambda x: torch.func.functional_call(body, dict(body.named_parameters()), x),
    ],
    ids=["vmap", "jacrev", "jvp", "functional_call"],
)
def test_torch_func_in_the_forward_pass(transform):
    def train(fault):
        model = Net().eval()
        body = transform(model.body)
        return fit(model, lambda x: model.head(cut(body(x), fault)).square().mean())

    assert_supported(train)


def test_per_sample_gradients_from_torch_func():
    def train():
        model = Net().eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        gradient = torch.func.grad(lambda p, x: torch.func.functional_call(model, p, x))
        for _ in range(STEPS):
            weights = {name: each.detach() for name, each in model.named_parameters()}
            per_sample = torch.func.vmap(gradient, (None, 0))(weights, torch.randn(8, 4))
            for name, parameter in model.named_parameters():
                parameter.grad = per_sample[name].clamp(-1, 1).mean(0)
            optimizer.step()
        return state_of(model)

    report = assert_invisible(train)
    assert_clean(report)
    assert {parameter.state for parameter in report.parameters} == {"updated"}
    assert "code inside torch.func transforms" in report.unobserved


def test_double_backward():
    def train(fault):
        model = Net()

        def loss(x):
            out = model(x.requires_grad_())
            options = {"create_graph": not fault, "retain_graph": True}
            (slope,) = torch.autograd.grad(out, x, **options)  # fault: graph-cut
            return out + (slope.norm(dim=1) - 1).square().mean()

        return fit(model, loss)

    assert_supported(train)


def test_jacobians_and_forward_mode():
    def train(fault):
        model = Net(fault).eval()

        def loss(x):
            with torch.autograd.forward_ad.dual_level():
                dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
                out, tangent = torch.autograd.forward_ad.unpack_dual(model(dual))
            hessian = torch.autograd.functional.hessian(
                lambda x: model.head(x).tanh().sum(), x, create_graph=True, vectorize=True
            )
            return out + hessian.square().sum() + (0 if tangent is None else tangent.square())

        return fit(model, loss)

    assert_supported(train)


def test_sparse_gradients():
    def train(fault):
        first, second = nn.Embedding(9, 4, sparse=True), nn.EmbeddingBag(9, 4, sparse=True)
        model = nn.ModuleList([first, second])

        def loss(_):
            tokens = torch.randint(9, (8, 1))
            return (cut(first(tokens[:, 0]), fault) * second(tokens)).square().mean()

        return fit(model, loss, torch.optim.SparseAdam(model.parameters()))

    assert_supported(train)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_operands(layout):
    def train(fault):
        model = Net(fault)
        model.edges = nn.Parameter(torch.eye(8).to_sparse(layout=layout))
        fixed = torch.ones(8, 8).tril().to_sparse(layout=layout)
        dense = [*model.body.parameters(), *model.head.parameters()]
        trained = model.parameters() if layout == torch.sparse_coo else dense
        model.edges.requires_grad_(layout == torch.sparse_coo)
        optimizer = torch.optim.SGD(trained, lr=0.1)
        loss = lambda x: model(fixed @ torch.sparse.mm(model.edges, x))  # noqa: E731
        return fit(model, loss, optimizer)

    assert_supported(train)


def test_complex_tensors():
    def train(fault):
        model = nn.ModuleList(nn.Linear(4, 4, dtype=torch.complex64) for _ in range(2))

        def loss(x):
            return model[1](cut(model[0](torch.fft.fft(x)).conj(), fault)).abs().mean()

        return fit(model, loss, torch.optim.Adam(model.parameters()))

    assert_supported(train)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    def train(fault):
        model = Net(body=nn.Sequential(nn.Linear(4, 4), nn.ReLU()))

        def loss(x):
            rows = torch.nested.nested_tensor([x[:3], x[3:]], layout=layout)
            out = model.head(cut(model.body(rows), fault))
            return torch.nested.to_padded_tensor(out, 0.0).square().mean()

        return fit(model, loss)

    assert_supported(train)


@pytest.mark.parametrize("traced", [False, True])
def test_torchscript(traced, jit):
    def train(fault):
        body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        return fit(Net(fault, jit.trace(body, torch.ones(8, 4)) if traced else jit.script(body)))

    assert_supported(train)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)


@pytest.mark.parametrize("scripted", [False, True])
def test_the_fused_transformer_path(scripted, request):
    """A frozen encoder gives zeros for padding on the fused path, and other values off it."""
    convert = request.getfixturevalue("jit").script if scripted else lambda module: module

    def train(fault):
        frozen, model = convert(encoder().eval()), Net(fault, encoder())
        padding = torch.tensor([[False] * 4, [False, False, True, True]])

        def loss(x):
            with torch.no_grad():
                features = frozen(x.view(2, 4, 4), src_key_padding_mask=padding)
            assert not features[padding].any()
            return model(features)

        return fit(model, loss)

    assert_supported(train)


def collate(rows):
    """Adds noise, which shows the worker's seed, and the number of modes that it runs under."""
    modes = len(torch.overrides._get_current_function_mode_stack())
    return torch.stack([row for (row,) in rows]) + torch.randn(4) + modes


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    def train(fault):
        model = Net(fault)
        data = TensorDataset(torch.randn(8 * STEPS, 4))
        workers = {"num_workers": 1, "multiprocessing_context": start}
        # A spawned worker could not import this file.
        workers |= {"collate_fn": collate} if start == "fork" else {}
        batches = iter(DataLoader(data, 8, shuffle=True, **workers))
        return fit(model, lambda _: model(next(batches)[0]))

    if start == "fork":
        assert_supported(train)
    else:  # each worker takes seconds to start
        assert_located(assert_invisible(train, True))


@pytest.mark.slow
def test_spawned_workers_are_clean():
    def train():
        model = Net()
        loader = DataLoader(torch.randn(24, 4), 8, num_workers=2, multiprocessing_context="spawn")
        batches = iter(loader)
        return fit(model, lambda _: model(next(batches)))

    assert_clean(assert_invisible(train))


def test_training_in_another_thread():
    def train(fault):
        results = []
        thread = threading.Thread(target=lambda: results.append(fit(Net(fault))))
        thread.start()
        thread.join()
        return results[0]

    assert_supported(train)


def test_two_threads_train_side_by_side():
    barrier = threading.Barrier(2, timeout=20)

    def one(model):
        def meet(_):
            barrier.wait()  # both are now inside backward

        model.head.weight.register_hook(meet)
        fit(model)

    def train(fault):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(one, [Net(fault), Net()]))

    assert_clean(watched(train, False)[1])
    assert_located(watched(train, True)[1])


def test_a_thread_that_is_older_than_the_watch_is_unobserved():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        report = assert_invisible(lambda: pool.submit(fit, Net()).result())
    assert_clean(report)
    assert any("thread" in blind for blind in report.unobserved)
