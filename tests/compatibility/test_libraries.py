"""Hugging Face and Lightning, with the real libraries."""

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
    state_of,
)
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")


def language_model():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def plant(module, fault):
    module.register_forward_hook(lambda _, __, output: cut(output, fault))


def run_trainer(model, folder, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **{"save_strategy": "no", **options},
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 6))]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2])
    return trainer.train().training_loss, state_of(model)


@pytest.mark.parametrize(
    "options",
    [
        {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 2},
        {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "warmup_steps": 1},
        {"bf16": True, "optim": "adafactor", "label_smoothing_factor": 0.1},
    ],
    ids=["evaluate and save", "accumulate and checkpoint", "bfloat16"],
)
def test_trainer(options, tmp_path):
    def train(fault):
        model = language_model()
        plant(model.model.norm, fault)
        return run_trainer(model, tmp_path, **options)

    assert_supported(train)


def test_accelerate():
    import accelerate

    def train(fault):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16"
        )
        model = Net(fault)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = DataLoader(torch.randn(8 * STEPS, 4), batch_size=4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.state._reset_state(reset_partial_state=True)
        return state_of(model)

    assert_supported(train)


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], **options)
    )


@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
def test_peft(use_dora, tmp_path):
    def train(fault):
        model = language_model()
        plant(model.model.layers[0], fault)
        return run_trainer(with_lora(model, lora_dropout=0.1, use_dora=use_dora), tmp_path)

    report = assert_supported(train)
    for parameter in report.parameters:
        assert parameter.state == ("updated" if "lora" in parameter.name else "frozen")


@pytest.mark.parametrize("with_head", [True, False], ids=["silent", "backward raises"])
def test_lora_under_reentrant_checkpointing(with_head):
    """With frozen embeddings no input of a block needs a gradient, so its backward never runs."""

    def train(fault):
        model = with_lora(language_model(), modules_to_save=["lm_head"] if with_head else None)
        model.gradient_checkpointing_enable({"use_reentrant": True})
        if fault:
            model.disable_input_require_grads()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for tokens in torch.randint(32, (STEPS, 2, 6)):
            loss = model.train()(tokens, labels=tokens).loss  # fault: graph-cut
            try:
                loss.backward()
            except RuntimeError:
                break
            optimizer.step()
            optimizer.zero_grad()
        return state_of(model)

    assert_clean(assert_invisible(train, False))
    finding = assert_located(assert_invisible(train, True))
    assert len(finding.parameters) == 8 and all("lora" in name for name in finding.parameters)
    assert "use_reentrant=False" in finding.fix


def run_lightning(module, **options):
    import lightning

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar")
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", **dict.fromkeys(quiet, False), **options
    )
    batches = STEPS * options.get("accumulate_grad_batches", 1)
    loader = DataLoader(torch.randn(4 * batches, 4), batch_size=4, shuffle=True)
    trainer.fit(module, loader, DataLoader(torch.randn(4, 4), batch_size=4))
    return module.state_dict()


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "precision": "bf16-mixed"}],
    ids=["plain", "accumulate, clip and autocast"],
)
def test_lightning_automatic(options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, fault):
            super().__init__()
            self.net = Net(fault)

        def training_step(self, batch):
            loss = self.net(batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("validation", self.net(batch))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    assert_supported(lambda fault: run_lightning(Module(fault), **options))


def test_lightning_manual():
    import lightning

    class Adversarial(lightning.LightningModule):
        def __init__(self, fault):
            super().__init__()
            self.generator, self.critic = torch.nn.Linear(4, 4), Net()
            self.fault = fault
            self.automatic_optimization = False

        def training_step(self, real):
            for_generator, for_critic = self.optimizers()
            fake = self.generator(torch.randn_like(real))
            self.toggle_optimizer(for_critic)
            for_critic.zero_grad()
            self.manual_backward(self.critic(fake.detach()) - self.critic(real))
            for_critic.step()
            self.untoggle_optimizer(for_critic)
            for_generator.zero_grad()
            self.manual_backward(-self.critic(cut(fake, self.fault)))
            for_generator.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters()) for each in (self.generator, self.critic)]

    assert_supported(lambda fault: run_lightning(Adversarial(fault)))
