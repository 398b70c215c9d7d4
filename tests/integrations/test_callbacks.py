"""The callbacks, inside the real trainers."""

import copy

import pytest
import torch
from shell import fresh

from gradproof import GradientError, callbacks

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.body, self.head = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)
        self.fault = fault
        self.watched = []

    def forward(self, x):
        self.watched.append(is_watched())
        hidden = self.body(x)
        if self.fault == "cut":
            hidden = torch.tensor(hidden.tolist())
        if self.fault == "crash" and len(self.watched) == 2:
            raise KeyError
        if self.fault == "late" and len(self.watched) == 5:
            hidden = hidden * 0
        hidden = hidden.abs().sqrt()
        return {"loss": self.head(hidden).square().mean()}


def is_watched():
    return bool(torch.overrides._get_current_function_mode_stack())


def lightning_fit(net, callback, data, folder, logs=False):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.net = net
    quiet = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        callbacks=callback,
        logger=logs,
        **dict.fromkeys(quiet, False),
    )
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=4))


def transformers_fit(net, callback, data, folder, logs=False):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        use_cpu=True,
        report_to=["tensorboard"] * logs,
    )
    transformers.Trainer(net, arguments, train_dataset=data, callbacks=callback).train()


@pytest.fixture(params=["LightningCallback", "TransformersCallback"])
def fit(request, tmp_path, monkeypatch):
    """Train for 6 steps, under a callback made with `options` if there are any."""
    pytest.importorskip(request.param.removesuffix("Callback").lower())
    monkeypatch.chdir(tmp_path)
    train = lightning_fit if request.param == "LightningCallback" else transformers_fit

    def call(fault=None, **options):
        torch.manual_seed(0)
        call.net, data = Net(fault), [{"x": row} for row in torch.randn(24, 3)]
        made = [getattr(callbacks, request.param)(**options)] if options else []
        call.callback = made and made[0]
        train(call.net, made, data, str(tmp_path))
        return call.net

    return call


def test_it_watches_the_first_steps_then_leaves_and_changes_nothing(fit, capsys):
    plain, net = fit(), fit(steps=3)
    assert net.watched == [True] * 3 + [False] * 3
    assert all(map(torch.equal, plain.parameters(), net.parameters()))
    assert (fit.callback.report.status, fit.callback.report.steps) == ("clean", 3)
    assert capsys.readouterr().err.count("ok: the gradient flows to all 4 parameters") == 1
    assert copy.deepcopy(fit.callback).report == fit.callback.report


def test_a_short_run_reports_its_fault_at_the_end(fit):
    fit("cut", steps=100)
    (finding,) = fit.callback.report.findings
    assert "torch.tensor(hidden.tolist())" in finding.location.source
    assert not is_watched()


def test_findings_can_end_the_run_unless_the_settings_rule_them_out(fit, tmp_path):
    with pytest.raises(GradientError, match="graph-cut"):
        fit("cut", steps=3, raise_for_findings=True)
    assert len(fit.net.watched) == 3
    (tmp_path / "pyproject.toml").write_text('[tool.gradproof]\nsteps = 2\nuntrained = ["*body"]')
    assert fit("cut", raise_for_findings=True).watched == [True] * 2 + [False] * 4


def test_a_guard_stays_on_and_says_a_late_fault_once(fit, capsys):
    plain, net = fit(), fit(steps=2, guard=True)
    assert net.watched == [True] * 2 + [False] * 4
    assert all(map(torch.equal, plain.parameters(), net.parameters()))
    assert (fit.callback.report.status, fit.callback.report.steps) == ("clean", 6)
    with pytest.raises(GradientError):
        fit("late", steps=2, guard=True, raise_for_findings=True)
    (finding,) = fit.callback.report.findings
    assert (finding.step, len(fit.net.watched)) == (5, 5) and "sqrt" in finding.location.source
    assert capsys.readouterr().err.count("error[non-finite]") == 1


def test_a_crash_ends_the_watch(fit):
    with pytest.raises(KeyError):
        fit("crash", steps=5)
    if type(fit.callback).__name__ == "TransformersCallback":
        fit.callback.stop()  # that trainer has no hook for a crash
    assert fit.callback.report.backward_calls == 1
    assert not is_watched()


def test_steps_must_be_positive():
    with pytest.raises(ValueError, match="steps: expected a whole number"):
        callbacks.LightningCallback(steps=0)


def test_importing_the_package_imports_no_trainer():
    program = "import sys, gradproof; gradproof.callbacks; print(*sys.modules)"
    loaded = set(fresh("-c", program).out.split())
    assert "gradproof.callbacks" in loaded
    assert not loaded & {"lightning", "pytorch_lightning", "transformers", "torch"}


@pytest.mark.slow
def test_lightning_under_its_other_name():
    program = (
        "import pytorch_lightning as pl; from gradproof.callbacks import LightningCallback;"
        "pl.Trainer(callbacks=[LightningCallback()], logger=False)"
    )
    result = fresh("-c", program)
    assert result.code == 0, result.err


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_a_guard_writes_to_the_trainers_tensorboard(trainer, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    net, data = Net("cut"), [{"x": row} for row in torch.randn(160, 3)]
    if trainer == "lightning":
        lightning_fit(net, [callbacks.LightningCallback(guard=True)], data, tmp_path, logs=True)
    else:
        transformers_fit(
            net, [callbacks.TransformersCallback(guard=True)], data, tmp_path, logs=True
        )
    (file,) = tmp_path.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    scalars = {
        tag.partition("gradproof/")[2]: events.Scalars(tag) for tag in events.Tags()["scalars"]
    }
    for kind in ("gradient_norm", "update_ratio"):
        (points,) = [
            each for tag, each in scalars.items() if tag.startswith(kind) and "head" in tag
        ]
        assert len(points) >= 2 and all(point.value > 0 for point in points)
    assert scalars["findings"][-1].value == 1
    (text,) = [events.Tensors(tag) for tag in events.Tags()["tensors"] if "gradproof/report" in tag]
    assert len(text) == 1 and b"graph-cut" in text[0].tensor_proto.string_val[0]
