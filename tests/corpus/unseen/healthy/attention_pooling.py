"""Classify bags of instances with learned attention pooling."""
import torch
from torch import nn

torch.manual_seed(43)


class BagClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.score = nn.Linear(16, 1, bias=False)
        self.out = nn.Linear(16, 1)

    def forward(self, bags):
        h = self.features(bags)
        weights = self.score(h).softmax(dim=-2)
        return self.out((weights * h).sum(1)).squeeze(1)


model = BagClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
for step in range(1, 25):
    labels = torch.randint(0, 2, (32,)).float()
    bags = torch.randn(32, 5, 6)
    bags[:, 0] += 2 * labels[:, None]
    loss = nn.functional.binary_cross_entropy_with_logits(model(bags), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
