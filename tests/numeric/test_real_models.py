"""Pretrained models, from the Hugging Face hub."""

import pytest

from gradproof import verify
from gradproof.testing import assert_causal, assert_padding_ignored

pytestmark = pytest.mark.slow

TEXT = "The gradient flows through every layer."


def load(name, kind):
    transformers = pytest.importorskip("transformers")
    try:
        model = getattr(transformers, kind).from_pretrained(name)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")


def test_distilgpt2_is_causal_and_its_gradient_is_correct():
    model, tokenizer = load("distilbert/distilgpt2", "AutoModelForCausalLM")
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    assert_causal(model, ids)
    result = verify(model, ids)
    assert (result.verdict, len(result.checked)) == ("correct", 76), result


def test_bert_ignores_padding_but_is_not_causal():
    model, tokenizer = load("google-bert/bert-base-uncased", "AutoModel")
    batch = tokenizer([TEXT, "It does."], padding=True, return_tensors="pt")
    ids, mask = batch.input_ids, batch.attention_mask
    assert_padding_ignored(lambda ids: model(ids, mask), ids, mask)
    with pytest.raises(AssertionError, match="output 0 depends on input 1"):
        assert_causal(model, ids[:1])
