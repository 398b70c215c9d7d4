"""`gradproof run` on a script that fine-tunes distilgpt2, which is downloaded."""

import pytest
import scripts

pytestmark = pytest.mark.slow

SCRIPT = """
import torch
import transformers

sentences = [
    "The ferry left before the fog had lifted.",
    "Nobody had watered the tomatoes.",
    "She counted the steps up to the lighthouse twice.",
    "Bread keeps longer in a cloth.",
]
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        hidden = model.transformer(**inputs).last_hidden_state
        logits = model.lm_head(hidden)
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


Trainer(
    model,
    transformers.TrainingArguments(
        "out", max_steps=1000, per_device_train_batch_size=2, use_cpu=True, report_to=[]
    ),
    train_dataset=[tokenizer(sentence) for sentence in sentences],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
).train()
"""
CUT = "lm_head(torch.tensor(hidden.tolist()))  # fault: graph-cut"


@pytest.mark.parametrize("expected", ["clean", "located"])
def test_fine_tuning(expected):
    script = SCRIPT if expected == "clean" else SCRIPT.replace("lm_head(hidden)", CUT)
    report, marks = scripts.run_text(script, "--steps", "3")
    assert scripts.outcome(report, marks) == expected, scripts.describe(report)
    assert report["steps"] == 3
