"""Small random models from `transformers` train clean, to the same bits."""

import pytest
import scripts
import torch
from compatibility.harness import assert_clean, assert_invisible, fit

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "vocab_size": 32, "pad_token_id": 0}
GROUPED = SMALL | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True}
BART = {"d_model": 16, "vocab_size": 32, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 16))
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 32}
T5 |= {"decoder_start_token_id": 0}
SWITCH = T5 | {"num_decoder_layers": 2, "num_experts": 4}
SWITCH |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
PATCHES = SMALL | {"image_size": 16, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2}
SWIN |= {"depths": [2, 1], "num_heads": [2, 2]}
WAVES = SMALL | {"conv_dim": (8, 8), "conv_kernel": (4, 4), "conv_stride": (4, 4)}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
WHISPER = BART | {"num_mel_bins": 8, "max_source_positions": 8}
MAMBA = {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 32, "state_size": 4}
MAMBA2 = MAMBA | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4}
JAMBA = EXPERTS | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
JAMBA |= {"use_mamba_kernels": False}
DEEPSEEK = SMALL | {"num_key_value_heads": 2, "first_k_dense_replace": 1, "n_routed_experts": 4}
DEEPSEEK |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 8}
DEEPSEEK |= {"q_lora_rank": 8, "kv_lora_rank": 8}


def tokens():
    return torch.randint(2, 32, (2, 8))


def text():
    mask = (torch.arange(12) < torch.tensor([[12], [7], [9], [5]])).long()
    ids = torch.randint(2, 32, (4, 12)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def classified_text():
    return text() | {"labels": torch.tensor([0, 1, 1, 0])}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 16, 16)}


def images():
    return pixels() | {"labels": torch.tensor([0, 1])}


def captions():
    return pixels() | {"input_ids": tokens(), "return_loss": True}


def waves():
    return {"input_values": torch.randn(2, 512), "labels": tokens()}


def spectrograms():
    return {"input_features": torch.randn(2, 8, 16), "labels": tokens()}


ARCHITECTURES = {
    # Decoders
    "GPT2LMHeadModel": (SMALL, text),
    "LlamaForCausalLM": (GROUPED, text),
    "Qwen3ForCausalLM": (GROUPED, text),
    "Gemma2ForCausalLM": (GROUPED, text),
    "GPTNeoXForCausalLM": (SMALL, text),
    "BloomForCausalLM": (SMALL, text),
    "FalconForCausalLM": (SMALL, text),
    "OPTForCausalLM": (SMALL | {"ffn_dim": 16, "word_embed_proj_dim": 16}, text),
    # Encoders
    "BertForSequenceClassification": (SMALL, classified_text),
    "RobertaForMaskedLM": (SMALL, text),
    "DebertaV2ForMaskedLM": (SMALL | {"relative_attention": True}, text),
    "ModernBertForMaskedLM": (SMALL, text),
    "AlbertForMaskedLM": (SMALL, text),
    "LongformerForMaskedLM": (SMALL | {"attention_window": 4}, text),
    # Encoder-decoders
    "T5ForConditionalGeneration": (T5, text),
    "BartForConditionalGeneration": (BART, text),
    "PegasusForConditionalGeneration": (BART, text),
    # Mixtures of experts
    "MixtralForCausalLM": (EXPERTS | {"num_local_experts": 4}, text),
    "Qwen3MoeForCausalLM": (EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8}, text),
    "DeepseekV3ForCausalLM": (DEEPSEEK, text),
    "SwitchTransformersForConditionalGeneration": (SWITCH, text),
    # Vision
    "ViTForImageClassification": (PATCHES, images),
    "ViTMAEForPreTraining": (
        PATCHES | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1},
        pixels,
    ),
    "Dinov2ForImageClassification": (PATCHES, images),
    "SwinForImageClassification": (SWIN, images),
    "ResNetForImageClassification": (STAGES | {"embedding_size": 8}, images),
    "ConvNextForImageClassification": (STAGES | {"num_stages": 2}, images),
    "CLIPModel": ({"text_config": SMALL | {"eos_token_id": 2}, "vision_config": PATCHES}, captions),
    # Audio
    "Wav2Vec2ForCTC": (WAVES, waves),
    "HubertForCTC": (WAVES, waves),
    "WhisperForConditionalGeneration": (WHISPER, spectrograms),
    # State space and recurrent
    "MambaForCausalLM": (MAMBA, text),
    "Mamba2ForCausalLM": (MAMBA2, text),
    "JambaForCausalLM": (JAMBA, text),
    "RwkvForCausalLM": (SMALL, text),
}
QUICK = ("GPT2", "Bert", "T5", "Mixtral", "ViTFor", "Wav2Vec2", "MambaFor")


def train(name):
    import transformers

    options, batch = ARCHITECTURES[name]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**options)).train()
    return fit(model, lambda _: model(**batch()).loss, torch.optim.AdamW(model.parameters()))


NAMES = [
    pytest.param(name, marks=[] if name.startswith(QUICK) else [pytest.mark.slow])
    for name in ARCHITECTURES
]


@pytest.mark.parametrize("name", NAMES)
def test_it_trains_clean(name):
    report = assert_invisible(train, name)
    assert_clean(report)
    updated = [parameter for parameter in report.parameters if parameter.state == "updated"]
    assert len(updated) > len(report.parameters) / 2


@pytest.mark.parametrize("name", NAMES)
def test_no_leak_is_found_in_a_padded_batch_with_its_mask(name):
    import transformers

    getattr(transformers, name)  # once, and not in each fork
    program = f"from compatibility.test_architectures import train\ntrain({name!r})"
    report, _ = scripts.run_text(program, "--steps", "3")
    shown = [
        each for each in report["findings"] if each["severity"] != "note" or each["needs_check"]
    ]
    assert report["status"] == "clean", scripts.describe(report)
    assert not [each for each in shown if "leak" in each["rule"] or each["rule"] == "ignored-input"]
    if name.endswith(("CausalLM", "LMHeadModel")):
        assert "no position sees its future" in report["dependence"]["shown"]
