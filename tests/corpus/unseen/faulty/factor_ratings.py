"""Factorise a ratings matrix with hand-written gradient descent."""
import torch

torch.manual_seed(45)
ratings = torch.randn(30, 3) @ torch.randn(3, 20) + torch.randn(20)
seen = torch.rand(30, 20) < 0.6
users = (0.3 * torch.randn(30, 4)).requires_grad_()
items = (0.3 * torch.randn(20, 4)).requires_grad_()
item_bias = torch.zeros(20, requires_grad=True)


def objective():
    error = (users @ items.T + item_bias - ratings)[seen]
    return error.pow(2).mean() + 1e-4 * (users.pow(2).sum() + items.pow(2).sum())


@torch.no_grad()
def descend(rate):
    for p in (users, items, item_bias):
        p -= rate * p.grad  # fault: any
    for p in (users, items):  # fault: any
        p.grad.zero_()  # fault: any


for step in range(1, 25):
    loss = objective()
    loss.backward()  # fault: any
    descend(2.0)
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
