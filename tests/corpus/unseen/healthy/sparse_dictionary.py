"""Train an overcomplete autoencoder with an L1 penalty on its codes."""
import torch
from torch import nn

SEED = 40

torch.manual_seed(SEED)
data = (torch.randn(256, 6) * (torch.rand(256, 6) < 0.4)) @ torch.randn(6, 12)
encoder = nn.Sequential(nn.Linear(12, 32), nn.ReLU())
decoder = nn.Linear(32, 12)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-2)


def losses(x):
    codes = encoder(x)
    return {
        "reconstruction": (decoder(codes) - x).pow(2).mean(),
        "sparsity": 0.5 * codes.abs().mean(),
    }


for epoch in range(3):
    for x in data[torch.randperm(256)].split(32):
        terms = losses(x)
        optimizer.zero_grad()
        torch.autograd.backward(list(terms.values()))
        optimizer.step()
    report = " ".join(f"{name} {value.item():.4f}" for name, value in terms.items())
    total = sum(value.item() for value in terms.values())
    print(f"epoch {epoch} total {total:.4f} {report}")
