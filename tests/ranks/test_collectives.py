"""Collectives inside the loss, and a NaN that travels between ranks."""

import pytest
from rank_programs import check

CONTRAST = """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            queries, keys = model(torch.cat([batch(), batch()])).chunk(2)
            scores = queries @ gather(keys).T
            update(optimizer, F.cross_entropy(scores, torch.arange(8) + 8 * rank))
"""
GATHER = """
        class Gather(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                pieces = [torch.empty_like(x) for _ in range(world)]
                dist.all_gather(pieces, x)
                return tuple(pieces)

            @staticmethod
            def backward(ctx, *grads):
                {backward}

        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            everything = torch.cat(Gather.apply(model(batch())))  {mark}
            update(optimizer, {scale}(everything.std(0) - 1).square().mean())
"""
SUM = """
        class Sum(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                total = x.clone()
                dist.all_reduce(total)
                return {result}

            @staticmethod
            def backward(ctx, grad):
                return grad

        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            mean = Sum.apply(model(batch()).mean(0))  {mark}
            update(optimizer, (mean - 1).square().sum())
"""
REDUCE = """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(12):
            optimizer.zero_grad()
            out = model(batch())
            {}
            optimizer.step()
"""


def gathering(*lines):
    return (
        "\n        def gather(x):" + "".join(f"\n            {line}" for line in lines) + CONTRAST
    )


def reducing(*lines):
    return REDUCE.format("\n            ".join(lines))


PIECES, WHOLE = "out = [torch.empty(8, 4) for _ in range(world)]", "out = torch.empty(8 * world, 4)"
CUT, WRONG = "  # fault: graph-cut", "  # fault: wrong-backward"
SLICE = "return grads[rank]"
CASES = {
    "gathered keys": gathering(PIECES, "dist.all_gather(out, x)" + CUT, "return torch.cat(out)"),
    "the put-back slice goes to the wrong list": gathering(
        PIECES, "dist.all_gather(out, x)" + CUT, "list(out)[rank] = x", "return torch.cat(out)"
    ),
    "own slot replaced": gathering(
        PIECES, "dist.all_gather(out, x)", "out[rank] = x", "return torch.cat(out)"
    ),
    "own rows assigned": gathering(
        PIECES,
        "dist.all_gather(out, x)",
        "out = torch.cat(out)",
        "out[8 * rank : 8 * rank + 8] = x",
        "return out",
    ),
    "own rows joined in": gathering(
        WHOLE,
        "dist.all_gather_into_tensor(out, x.detach())",
        "return torch.cat([out[: 8 * rank], x, out[8 * rank + 8 :]])",
    ),
    "own rows assigned in one tensor": gathering(
        WHOLE,
        "dist.all_gather_into_tensor(out, x.detach())",
        "out[8 * rank : 8 * rank + 8] = x",
        "return out",
    ),
    "keys are detached": gathering(
        PIECES, "dist.all_gather(out, x)", "return torch.cat(out).detach()"
    ),
    "PyTorch's differentiable gather": gathering(
        "import torch.distributed.nn", "return torch.cat(torch.distributed.nn.all_gather(x))"
    ),
    "a backward that takes its slice": GATHER.format(backward=SLICE, mark=WRONG, scale=""),
    "a slice, and a scaled loss": GATHER.format(backward=SLICE, mark="", scale="world * "),
    "a slice that is scaled": GATHER.format(backward=SLICE + " * world", mark="", scale=""),
    "a backward that sums": GATHER.format(
        backward="grads = torch.stack(grads); dist.all_reduce(grads); " + SLICE, mark="", scale=""
    ),
    "a split layer's gather": GATHER.format(backward=SLICE, mark="", scale="").replace(
        "DDP(Net())", "Net()"
    ),
    "summed statistics": reducing(
        "mean = out.mean(0)",
        "dist.all_reduce(mean)" + WRONG,
        "error(out - mean / world).backward()",
    ),
    "the loss is averaged before backward": reducing(
        "loss = error(out)", "dist.all_reduce(loss)" + WRONG, "(loss / world).backward()"
    ),
    "a summed loss over a summed count": reducing(
        "loss, count = out.square().sum(), torch.tensor(8.0)",
        "dist.all_reduce(loss)" + WRONG,
        "dist.all_reduce(count)",
        "(loss / count).backward()",
    ),
    "only the count is summed": reducing(
        "count = (out > 0).sum()",
        "dist.all_reduce(count)",
        "(out.square().sum() * world / count).backward()",
    ),
    "the loss is summed for the log": reducing(
        "loss = error(out)",
        "loss.backward()",
        "dist.all_reduce(loss)",
        "print(loss.item() / world)",
    ),
    "a term is summed for the log": reducing(
        "term = error(out)",
        "loss = term / 2 + out.mean()",
        "dist.all_reduce(term)",
        "loss.backward()",
    ),
    "the loss is only summed": reducing(
        "loss = error(out)", "dist.all_reduce(loss)", "loss.backward()"
    ),
    "summed statistics, and a scaled loss": reducing(
        "mean = out.mean(0)", "dist.all_reduce(mean)", "(mean.square().sum() * world).backward()"
    ),
    "predictions are gathered for a metric": reducing(
        PIECES.replace("out", "seen"),
        "dist.all_gather(seen, out)",
        "print(torch.cat(seen).argmax(1).tolist())",
        "error(out).backward()",
    ),
    "statistics are summed through .data": reducing(
        "mean = out.mean(0)",
        "dist.all_reduce(mean.data)" + WRONG,
        "error(out - mean / world).backward()",
    ),
    "a copy of the statistics is summed": reducing(
        "mean = out.mean(0)",
        "dist.all_reduce(mean.detach().clone())",
        "error(out - mean).backward()",
    ),
    "a Function sums, and its backward does not": SUM.format(result="total", mark=WRONG),
    "a Function averages": SUM.format(result="total.div_(world)", mark=""),
    "gathered outputs make the targets": reducing(
        PIECES.replace("out", "seen"),
        "dist.all_gather(seen, out)",
        "F.cross_entropy(out, (out.detach() - torch.cat(seen).mean(0)).softmax(1)).backward()",
    ),
    "similarity to gathered outputs": reducing(
        PIECES.replace("out", "seen"),
        "dist.all_gather(seen, out)" + CUT,
        "error(F.cosine_similarity(out[:, None], torch.cat(seen)[None], dim=2)).backward()",
    ),
    "gradients are summed after the step": """
        model = Net()
        optimizer = sgd(model)
        for _ in range(12):
            train(model, optimizer, 1)
            for p in model.parameters():
                dist.all_reduce(p.grad)  # fault: unsynced-ranks
        """,
    "gradients are summed in one bucket": """
        model = Net()
        optimizer = sgd(model)
        for _ in range(12):
            optimizer.zero_grad()
            error(model(batch())).backward()
            grads = [p.grad for p in model.parameters()]
            bucket = torch.cat([grad.flatten() for grad in grads])
            dist.all_reduce(bucket, async_op=True).wait()
            for grad, part in zip(grads, bucket.split([grad.numel() for grad in grads])):
                grad.copy_(part.view_as(grad) / world)
            optimizer.step()
        """,
    "each rank updates its own rows": """
        model = nn.Linear(8, 4, bias=False)
        rows = nn.Parameter(model.weight.detach().chunk(world)[rank].clone())
        optimizer = torch.optim.Adam([rows])
        for _ in range(12):
            model.zero_grad()
            error(model(batch())).backward()
            rows.grad = torch.empty_like(rows)
            dist.reduce_scatter_tensor(rows.grad, model.weight.grad)
            optimizer.step()
            dist.all_gather_into_tensor(model.weight.data, rows.data)
        """,
    "an outer optimizer over local steps": """
        model = Net()
        shared = copy.deepcopy(model)
        inner, outer = torch.optim.AdamW(model.parameters()), sgd(shared)
        for _ in range(6):
            train(model, inner, 4)
            for old, new in zip(shared.parameters(), model.parameters()):
                old.grad = old.data - new.data
            average(p.grad for p in shared.parameters())
            outer.step()
            model.load_state_dict(shared.state_dict())
        """,
    "weights are gathered in each forward pass": """
        import torch.distributed.nn
        torch.manual_seed(rank)
        shard = nn.Parameter(torch.randn(2, 8))
        optimizer = torch.optim.SGD([shard], lr=0.1)
        for _ in range(12):
            update(optimizer, error(batch() @ torch.cat(dist.nn.all_gather(shard)).T))
        """,
    "the head is replaced after wrapping": """
        model = DDP(Net(), find_unused_parameters=True)
        model.module.head = nn.Linear(16, 4)  # fault: unsynced-ranks
        train(model, sgd(model))
        """,
    "tokens are sent to experts": """
        torch.manual_seed(rank)
        embed = nn.Linear(8, 8)
        expert = nn.Linear(8, 4)
        optimizer = sgd(embed, expert)
        for _ in range(12):
            tokens = torch.empty(8, 8)
            dist.all_to_all_single(tokens, embed(batch()))  # fault: graph-cut
            update(optimizer, error(expert(tokens)))
        """,
    "copies of the gradients are summed": """
        model = Net()
        optimizer = sgd(model)
        for _ in range(12):
            optimizer.zero_grad()
            error(model(batch())).backward()
            for p in model.parameters():
                dist.all_reduce(p.grad / world)  # fault: unsynced-ranks
            optimizer.step()
        """,
}
QUICK = ("gathered keys", "own slot", "a backward that takes", "summed statistics")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n.startswith(QUICK) else pytest.mark.slow) for n in CASES]
)
def test_the_verdict(name):
    check(CASES[name])


SPOILED = """
        model = {wrap}(Net())
        optimizer = sgd(model)
        for step in range(12):
            optimizer.zero_grad()
            out = model(batch())
            size = out.square() * (step != 3 or rank != 1)
            root = size.sqrt()  # fault: non-finite
            (error(out) + root.mean()).backward()
            {average}
            optimizer.step()
"""
DATA = """
        model = DDP(nn.Linear(8, 4))
        optimizer = sgd(model)
        for step in range(12):
            x = batch() * (float("nan") if (step, rank) == (3, 1) else 1)
            out = model(x)  # fault: non-finite
            update(optimizer, error(out))
"""
BY_HAND = SPOILED.format(wrap="", average="average(p.grad for p in model.parameters())")


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(SPOILED.format(wrap="DDP", average=""), id="wrapped"),
        pytest.param(BY_HAND, id="by hand", marks=pytest.mark.slow),
        pytest.param(DATA, id="in the data", marks=pytest.mark.slow),
    ],
)
def test_a_nan_is_told_once_by_the_rank_that_made_it(code):
    (finding,) = check(code)["findings"]
    assert (finding["ranks"], finding["step"]) == ([1], 4)
