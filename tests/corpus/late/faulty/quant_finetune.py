"""Train in float, then fine-tune with quantised activations, using hand-written momentum."""
# from step: 141
import torch
import torch.nn.functional as F

torch.manual_seed(16)
rule = torch.randn(10, 4)
w1 = (0.3 * torch.randn(10, 24)).requires_grad_()
b1 = torch.zeros(24, requires_grad=True)
w2 = (0.2 * torch.randn(24, 4)).requires_grad_()
b2 = torch.zeros(4, requires_grad=True)
params = [w1, b1, w2, b2]
velocity = [torch.zeros_like(p) for p in params]


def quantise(h, levels=7):
    return torch.round(h * levels) / levels  # fault: any


for step in range(1, 281):
    x = torch.randn(48, 10)
    h = torch.tanh(x @ w1 + b1)
    if step > 140:
        h = quantise(h)  # fault: any
    loss = F.cross_entropy(h @ w2 + b2, (x @ rule).argmax(1))
    loss.backward()
    with torch.no_grad():
        for p, v in zip(params, velocity):
            v.mul_(0.9).add_(p.grad)
            p.sub_(0.03 * v)
    if step % 70 == 0:
        print(f"step {step} loss {loss.item():.4f} first-layer grad {w1.grad.norm():.4f}")
    for p in params:
        p.grad = None
