"""Train with a hand-written Adam whose moments restart periodically."""
# from step: 90
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class RestartAdam(torch.optim.Optimizer):
    def __init__(self, params, lr, period):
        super().__init__(params, dict(lr=lr, period=period))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                s = self.state[p]
                if not s:
                    s.update(t=0, m=torch.zeros_like(p), v=torch.zeros_like(p))
                s["t"] += 1
                if s["t"] == group["period"]:
                    s.update(t=0, m=torch.zeros_like(p), v=torch.zeros_like(p))  # fault: any
                s["m"].lerp_(p.grad, 0.1)
                s["v"].lerp_(p.grad.square(), 0.01)
                m_hat = s["m"] / (1 - 0.9 ** s["t"])  # fault: any
                v_hat = s["v"] / (1 - 0.99 ** s["t"])  # fault: any
                p.addcdiv_(m_hat, v_hat.sqrt() + 1e-8, value=-group["lr"])  # fault: any


x = torch.randn(512, 10)
y = (x @ torch.randn(10, 4)).argmax(1)
net = nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 4))
opt = RestartAdam(net.parameters(), lr=5e-3, period=90)
for step in range(240):
    rows = torch.randint(512, (48,))
    loss = F.cross_entropy(net(x[rows]), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()  # fault: any
print(f"loss {loss.item():.4f}")
