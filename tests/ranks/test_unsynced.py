"""Replicas that drift are blamed on the right line, and those that may differ are left alone."""

import pytest
from rank_programs import check, run

# Each with a word from the label that tells its cause.
FAULTY = {
    "a method of the inner module": (
        "go through",
        """
        net = Net()
        model = DDP(net)
        optimizer = sgd(model)
        for _ in range(12):
            print(sum(p.norm() for p in model.parameters()).item())
            loss = net.loss(batch())  # fault: unsynced-ranks
            update(optimizer, loss)
        """,
    ),
    "the wrapper is thrown away": (
        "go through",
        """
        model = Net()
        DDP(model)
        optimizer = sgd(model)
        for _ in range(12):
            out = model(batch())  # fault: unsynced-ranks
            update(optimizer, error(out))
        """,
    ),
    "no_sync on the short last group of an epoch": (
        "last backward",
        """
        model = DDP(Net())
        optimizer = sgd(model)
        for epoch in range(5):
            for i in range(7):
                quiet = model.no_sync if i % 2 == 0 else contextlib.nullcontext
                with quiet():  # fault: unsynced-ranks
                    error(model(batch())).backward()
                if i % 2 or i == 6:
                    optimizer.step()
                    optimizer.zero_grad()
        """,
    ),
    "the flag is never set again": (
        "last backward",
        """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(40):
            for micro in range(2):
                model.require_backward_grad_sync = micro == 2  # fault: unsynced-ranks
                error(model(batch())).backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    ),
    "two backward passes for one forward": (
        "only the first",
        """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            out = model(batch())
            optimizer.zero_grad()
            error(out).backward(retain_graph=True)
            out.square().mean().backward()  # fault: unsynced-ranks
            optimizer.step()
        """,
    ),
    "gradients from autograd.grad": (
        "did not come",
        """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            grads = torch.autograd.grad(error(model(batch())), list(model.parameters()))
            for p, grad in zip(model.parameters(), grads):
                p.grad = grad
            optimizer.step()  # fault: unsynced-ranks
        """,
    ),
    "unfrozen after wrapping": (
        "was trainable",
        """
        net = Net()
        net.body.requires_grad_(False)
        model = DDP(net)
        optimizer = sgd(model)
        train(model, optimizer, 3)
        net.body.requires_grad_(True)  # fault: unsynced-ranks
        train(model, optimizer)
        """,
    ),
    "a layer is added after wrapping": (
        "was trainable",
        """
        model = DDP(nn.Sequential(Net()))
        model.module.append(nn.Linear(4, 4))  # fault: unsynced-ranks
        train(model, sgd(model))
        """,
    ),
    "cast after wrapping": (
        "hooks",
        """
        model = DDP(Net())
        model.double()  # fault: unsynced-ranks
        optimizer = sgd(model)
        for _ in range(12):
            update(optimizer, error(model(batch().double())))
        """,
    ),
    "only rank 0 resumes": (
        "starting weights",
        """
        model, saved = DDP(Net()), Net().state_dict()
        if rank == 0:
            model.module.load_state_dict(saved)  # fault: unsynced-ranks
        train(model, sgd(model))
        """,
    ),
    "initialised after wrapping": (
        "starting weights",
        """
        torch.manual_seed(rank)
        model = DDP(Net())
        nn.init.xavier_uniform_(model.module.head.weight)  # fault: unsynced-ranks
        train(model, sgd(model))
        """,
    ),
    "averaged by hand from unequal starts": (
        "starting weights",
        """
        torch.manual_seed(rank)
        model = nn.Linear(8, 4)  # fault: unsynced-ranks
        optimizer = sgd(model)
        for _ in range(12):
            optimizer.zero_grad()
            error(model(batch())).backward()
            average(p.grad for p in model.parameters())
            optimizer.step()
        """,
    ),
    "only rank 0 reloads its best weights": (
        "changes the weights",
        """
        model = DDP(Net())
        optimizer, best = sgd(model), copy.deepcopy(model.state_dict())
        train(model, optimizer, 4)
        if rank == 0:
            model.load_state_dict(best)  # fault: unsynced-ranks
        train(model, optimizer)
        """,
    ),
    "only rank 0 steps the scheduler": (
        "learning rate",
        """
        model = DDP(Net())
        optimizer = sgd(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for _ in range(12):
            optimizer.zero_grad()
            error(model(batch())).backward()
            optimizer.step()  # fault: unsynced-ranks
            if rank == 0:
                scheduler.step()
        """,
    ),
    "gradients are divided by a local count": (
        "other gradients",
        """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            optimizer.zero_grad()
            error(model(batch())).backward()
            for p in model.parameters():
                p.grad /= 5 + rank  # fault: unsynced-ranks
            optimizer.step()
        """,
    ),
    "a private head is clipped together with the trunk": (
        "other gradients",
        """
        trunk, head = DDP(Net()), nn.Linear(4, 4)
        optimizer, both = sgd(trunk, head), [*trunk.parameters(), *head.parameters()]
        for _ in range(12):
            optimizer.zero_grad()
            error(head(trunk(batch()))).backward()
            nn.utils.clip_grad_norm_(both, 0.1)  # fault: unsynced-ranks
            optimizer.step()
        """,
    ),
}

CORRECT = {
    "accumulation, clipping and evaluation on the inner module": """
        torch.manual_seed(rank)
        model = DDP(Net(), gradient_as_bucket_view=True)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(12):
            with model.no_sync():
                error(model(batch())).backward()
            model.module.loss(batch()).backward()
            error(model(batch())).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                model.module.loss(batch()).item()
        """,
    "round the wrapper, and averaged by hand": """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            optimizer.zero_grad()
            model.module.loss(batch()).backward()
            average(p.grad for p in model.parameters())
            optimizer.step()
        """,
    "local steps under no_sync, averaged late": """
        model = DDP(Net())
        optimizer = sgd(model)
        with model.no_sync():
            for _ in range(3):
                train(model, optimizer, 25)
                average(model.parameters())
        """,
    "post-local SGD": """
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        model = DDP(Net())
        alone, _ = dist.new_subgroups(1)
        model.register_comm_hook(hooks.PostLocalSGDState(None, alone, 3), hooks.post_localSGD_hook)
        optimizer, averager = sgd(model), PeriodicModelAverager(period=20, warmup_steps=3)
        for _ in range(30):
            train(model, optimizer, 1)
            averager.average_parameters(model.parameters())
        """,
    "a sharded optimizer": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = DDP(Net())
        train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))
        """,
    "FSDP2 with accumulation": """
        from torch.distributed.fsdp import fully_shard
        model = Net()
        for module in (model.body, model.head, model):
            fully_shard(module)
        optimizer = sgd(model)
        for _ in range(12):
            for micro in range(3):
                model.set_requires_gradient_sync(micro == 2)
                error(model(batch())).backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    "experts that the wrapper ignores": """
        torch.manual_seed(rank)
        net = Net()
        DDP._set_params_and_buffers_to_ignore_for_model(net, ["head.weight", "head.bias"])
        model = DDP(net)
        train(model, sgd(model))
        """,
    "pipeline stages of the same shape": """
        stage = nn.Linear(8, 8)
        optimizer = sgd(stage)
        for _ in range(12):
            optimizer.zero_grad()
            if rank == 0:
                out, grad = stage(batch()), torch.empty(8, 8)
                dist.send(out, 1)
                dist.recv(grad, 1)
                out.backward(grad)
            else:
                x = torch.empty(8, 8)
                dist.recv(x, 0)
                error(stage(x.requires_grad_())).backward()
                dist.send(x.grad, 0)
            optimizer.step()
        """,
    "a layer split by rows": """
        torch.manual_seed(rank)
        data.manual_seed(0)
        part = nn.Linear(4, 4)
        optimizer = sgd(part)
        for _ in range(12):
            out = part(batch().chunk(2, 1)[rank])
            dist.all_reduce(out)
            update(optimizer, error(out))
        """,
    "independent runs": """
        model = Net()
        train(model, torch.optim.SGD(model.parameters(), lr=0.1 * (1 + rank)))
        """,
    "independent runs on the same data": """
        data.manual_seed(0)
        model = Net()
        train(model, torch.optim.SGD(model.parameters(), lr=1e-3 * (1 + rank)))
        """,
    "uneven inputs": """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(2):
            with model.join():
                train(model, optimizer, 3 + rank)
        """,
    "a probe that only rank 0 trains": """
        model, probe = DDP(Net()), nn.Linear(8, 4)
        optimizer, own = sgd(model), sgd(probe)
        for _ in range(12):
            train(model, optimizer, 1)
            if rank == 0:
                train(probe, own, 1)
        """,
    "rank 0 tries some steps before wrapping": """
        net = Net()
        if rank == 0:
            train(net, sgd(net), 2)
        model = DDP(net)
        train(model, sgd(model))
        """,
    "sharpness-aware steps, climbing each rank's own gradient": """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            optimizer.zero_grad()
            with model.no_sync():
                error(model(batch())).backward()
            climbs = [(p, 0.05 * p.grad) for p in model.parameters()]
            with torch.no_grad():
                for p, climb in climbs:
                    p.add_(climb)
            optimizer.zero_grad()
            error(model(batch())).backward()
            with torch.no_grad():
                for p, climb in climbs:
                    p.sub_(climb)
            optimizer.step()
        """,
    "a head that each rank uses on its own steps": """
        class Routed(Net):
            def forward(self, x, uses_head):
                hidden = self.body(x)
                return self.head(hidden) if uses_head else hidden
        model = DDP(Routed(), find_unused_parameters=True)
        optimizer = sgd(model)
        for step in range(12):
            update(optimizer, error(model(batch(), step % 3 == rank)))
        """,
}
QUICK = ("a method", "no_sync on", "only rank 0 resumes", "accumulation", "experts")


def names(cases):
    return [pytest.param(n, marks=[] if n.startswith(QUICK) else pytest.mark.slow) for n in cases]


@pytest.mark.parametrize("name", names(FAULTY))
def test_the_cause_is_named(name):
    word, code = FAULTY[name]
    assert word in check(code)["findings"][0]["label"]


@pytest.mark.parametrize("name", names(CORRECT))
def test_what_is_meant_is_clean(name):
    check(CORRECT[name])


def test_a_parameter_outside_the_wrapper_is_a_note():
    report = check("""
        model, scale = DDP(Net()), nn.Linear(4, 4)
        train(lambda x: scale(model(x)), sgd(model, scale))
        """)
    (note,) = report["findings"]
    assert (note["rule"], note["parameters"]) == ("unsynced-ranks", ["scale.weight", "scale.bias"])


def test_a_comment_or_a_flag_silences_it():
    code = FAULTY["a method of the inner module"][1]
    comment = code.replace("# fault: unsynced-ranks", "# gradproof: ignore[unsynced-ranks]")
    assert run(comment)[0]["findings"] == []
    assert run(code, "--ignore", "unsynced-ranks")[0]["findings"] == []


def test_the_report_counts_only_what_was_compared():
    assert check("model = DDP(Net()); train(model, sgd(model))")["replicated"] == 4
    by_hand = check("""
        model = DDP(Net())
        for _ in range(12):
            model.zero_grad()
            error(model(batch())).backward()
            for p in model.parameters():
                p.data -= 0.1 * p.grad
        """)
    assert by_hand["replicated"] == 0
    assert by_hand["unobserved"] == ["whether the ranks agree: no optimizer was seen to step"]
