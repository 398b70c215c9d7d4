"""The comparison through the libraries that people train with, on two real ranks."""

import pytest
from rank_programs import check

pytestmark = pytest.mark.slow

LIGHTNING = """
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Net()
                self.net.body.requires_grad_({trainable})

            def on_train_epoch_start(self):
                if self.current_epoch == 1:
                    self.net.body.requires_grad_(True)  {mark}

            def training_step(self, x):
                loss = self.net.loss(x)
                self.log("loss", loss, sync_dist=True)
                return loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        os.environ["TORCHELASTIC_RUN_ID"] = "test"
        lightning.Trainer(
            accelerator="cpu", devices=world, strategy="ddp", max_epochs=6, logger=False,
            accumulate_grad_batches=2, gradient_clip_val=0.5, enable_checkpointing=False,
        ).fit(Module(), torch.utils.data.DataLoader(torch.randn(40, 8), batch_size=4))
"""
ACCELERATE = """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        net = Net()
        model, optimizer = accelerator.prepare(net, sgd(net))
        for _ in range(30):
            with accelerator.accumulate(model):
                out = {}
                accelerator.backward(error(out))
                accelerator.gather_for_metrics(out.detach())
                optimizer.step()
                optimizer.zero_grad()
"""
TRAINER = """
        import transformers
        config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
        rows = torch.randint(16, (200, 6))
        arguments = transformers.TrainingArguments(
            "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2,
            gradient_accumulation_steps=2, save_strategy="no", report_to=[], warmup_steps=2,
        )
        transformers.Trainer(
            transformers.GPT2LMHeadModel(config), arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        ).train()
"""
MARK = "# fault: unsynced-ranks"
LIBRARIES = {
    "lightning": LIGHTNING.format(trainable=True, mark=""),
    "lightning unfreezes late": LIGHTNING.format(trainable=False, mark=MARK),
    "accelerate": ACCELERATE.format("model(batch())"),
    "accelerate unwrapped": ACCELERATE.format(f"accelerator.unwrap_model(model)(batch())  {MARK}"),
    "transformers": TRAINER,
}
PYTORCH = {
    "compiled around the wrapper": """
        model = torch.compile(DDP(Net()), backend="aot_eager", fullgraph=False)
        train(model, sgd(model))
        """,
    "compiled inside, and bypassed": """
        net = torch.compile(Net(), backend="eager")
        model = DDP(net)
        optimizer = sgd(model)
        for _ in range(12):
            optimizer.zero_grad()
            error(net(batch())).backward()  # fault: unsynced-ranks
            optimizer.step()  # fault: unsynced-ranks
        """,
    "a static graph, checkpoints and a scaler": """
        from torch.utils.checkpoint import checkpoint
        class Checkpointed(Net):
            def forward(self, x):
                return checkpoint(self.head, self.body(x), use_reentrant=True)
        model = DDP(Checkpointed(), static_graph=True)
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for _ in range(24):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = error(model(batch()))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        """,
    "a GAN with spectral norm and a moving average": """
        G = DDP(nn.Linear(8, 8))
        D = DDP(nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 1)))
        for_g, for_d, slow = sgd(G), sgd(D), copy.deepcopy(G.module).requires_grad_(False)
        for _ in range(12):
            fake = G(batch())
            scores = D(torch.cat([batch(), fake.detach()]))
            update(for_d, F.softplus(-scores[:8]).mean() + F.softplus(scores[8:]).mean())
            update(for_g, F.softplus(-D.module(fake)).mean())
            if rank == 0:
                for mean, p in zip(slow.parameters(), G.parameters()):
                    mean.lerp_(p.detach(), 0.1)
        """,
    "tensor parallelism": """
        from torch.distributed.tensor import parallel
        data.manual_seed(0)
        mesh = dist.init_device_mesh("cpu", (world,))
        plan = {"body": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(Net(), mesh, plan)
        train(model, sgd(model))
        """,
    "sparse embeddings in bfloat16": """
        model = DDP(nn.Sequential(nn.Embedding(99, 8, sparse=True), Net().bfloat16()))
        model.module[0].register_forward_hook(lambda _, __, out: out.bfloat16())
        optimizer = sgd(model)
        for _ in range(12):
            update(optimizer, error(model(torch.randint(99, (8,), generator=data))))
        """,
    "compressed gradients": """
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        model = DDP(Net())
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        train(model, sgd(model))
        """,
    "a new wrapper for each stage of training": """
        net = Net()
        net.body.requires_grad_(False)
        model, optimizer = DDP(net), sgd(net)
        train(model, optimizer, 4)
        del model
        net.body.requires_grad_(True)
        train(DDP(net), optimizer)
        """,
    "weights that are loaded on rank 0, and then sent": """
        model = DDP(Net())
        optimizer = sgd(model)
        for _ in range(4):
            if rank == 0:
                model.module.load_state_dict(Net().state_dict())
            for p in model.parameters():
                dist.broadcast(p.data, 0)
            train(model, optimizer, 3)
        """,
    "an optimizer that averages inside its step": """
        class Averaging(torch.optim.SGD):
            def step(self):
                super().step()
                average(self.param_groups[0]["params"])
        model = Net()
        train(model, Averaging(model.parameters(), lr=0.1))
        """,
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library(name):
    pytest.importorskip(name.split()[0])
    assert check(LIBRARIES[name])["steps"] >= 10


@pytest.mark.parametrize("name", PYTORCH)
def test_pytorch(name):
    assert check(PYTORCH[name])["steps"] >= 10
