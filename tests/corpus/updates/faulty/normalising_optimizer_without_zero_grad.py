"""The optimizer rescales .grad in place, as schedule-free and LARS ones do; zero_grad() is missing."""
import torch
from torch import nn

torch.manual_seed(0)


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad.div_(p.grad.norm() + 1e-8)
            p.sub_(p.grad, alpha=self.defaults["lr"])


model = nn.Linear(6, 2)
optimizer = Normalised(model.parameters(), 0.05)
for _ in range(12):
    x = torch.randn(16, 6)
    (model(x) - x[:, :2]).square().mean().backward()  # fault: step-order
    optimizer.step()  # fault: step-order
