"""A bigram language model whose input and output embeddings are tied."""
import torch
from torch import nn

torch.manual_seed(39)
VOCAB = 20


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        self.mix = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
        self.decode = nn.Linear(16, VOCAB, bias=False)
        self.decode.weight = self.embed.weight

    def forward(self, tokens):
        return self.decode(self.mix(self.embed(tokens)))


model = Bigram()
pretrained = 0.5 * torch.randn(VOCAB, 16)
model.embed.weight = nn.Parameter(pretrained)  # fault: any
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
for step in range(1, 21):
    tokens = torch.randint(0, VOCAB, (64,))
    loss = nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % VOCAB)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step} loss {loss.item():.4f}")
