import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(4)
voices = torch.randn(6, 20)


def sample(n):
    who = torch.randint(6, (n,))
    return voices[who] + 0.7 * torch.randn(n, 20), who


class CosineClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(20, 32), nn.PReLU(), nn.Linear(32, 16))
        self.centres = nn.Parameter(torch.randn(16, 6))

    def forward(self, x):
        w = F.normalize(self.centres, dim=0)
        e = F.normalize(self.trunk(x), dim=0)  # fault: any
        return 10.0 * e @ w


model = CosineClassifier()
opt = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
for step in range(18):
    x, who = sample(24)
    logits = model(x)
    loss = F.cross_entropy(logits, who)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"accuracy {(logits.argmax(1) == who).float().mean():.2f}")
