import torch
import torch.nn as nn
from torch.nn import functional as F

torch.manual_seed(1337)
text = "the rain in spain stays mainly on the plain, and the quick brown fox jumps over it. " * 8
chars = sorted(set(text))
data = torch.tensor([chars.index(c) for c in text])
block_size, n_embd = 16, 32


def get_batch():
    ix = torch.randint(len(data) - block_size, (8,))
    return torch.stack([data[i:i + block_size] for i in ix]), torch.stack([data[i + 1:i + block_size + 1] for i in ix])


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(len(chars), n_embd), nn.Embedding(block_size, n_embd)
        self.ln = nn.LayerNorm(n_embd)
        self.c_attn, self.c_proj = nn.Linear(n_embd, 3 * n_embd), nn.Linear(n_embd, n_embd)
        self.mlp = nn.Sequential(nn.LayerNorm(n_embd), nn.Linear(n_embd, 64), nn.GELU(), nn.Linear(64, n_embd))
        self.lm_head = nn.Linear(n_embd, len(chars))

    def forward(self, idx, targets):
        B, T = idx.shape
        x = self.wte(idx) + self.wpe(torch.arange(T))
        q, k, v = self.c_attn(self.ln(x)).view(B, T, 3, 4, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v)  # fault: any
        x = x + self.c_proj(y.transpose(1, 2).reshape(B, T, -1))
        logits = self.lm_head(x + self.mlp(x))
        return logits, F.cross_entropy(logits.view(B * T, -1), targets.view(-1))


model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for it in range(20):
    _, loss = model(*get_batch())
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
