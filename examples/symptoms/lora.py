"""A LoRA fine-tune whose labels are shifted, although the model shifts them itself."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
base = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes))
model = get_peft_model(base, LoraConfig(target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW(model.parameters())
for text in torch.randint(100, (100, 4, 17)):
    loss = model(input_ids=text[:, :-1], labels=text[:, 1:]).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
