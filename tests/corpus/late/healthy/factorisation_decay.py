"""Factorise a rating matrix with warm-up and linear rate decay."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
EPOCHS, BATCH, WARMUP = 4, 50, 10
users, items = torch.randint(40, (4000,)), torch.randint(30, (4000,))
ratings = (torch.randn(40, 3)[users] * torch.randn(30, 3)[items]).sum(1)
user_vectors, item_vectors = nn.Embedding(40, 6), nn.Embedding(30, 6)
opt = torch.optim.Adagrad([user_vectors.weight, item_vectors.weight], lr=0.4)
total = EPOCHS * (len(ratings) // BATCH) - 1


def factor(step):
    if step < WARMUP:
        return (step + 1) / WARMUP
    return max(0.0, (total - step) / (total - WARMUP))


schedule = torch.optim.lr_scheduler.LambdaLR(opt, factor)
for epoch in range(EPOCHS):
    for rows in torch.randperm(len(ratings)).split(BATCH):
        pred = (user_vectors(users[rows]) * item_vectors(items[rows])).sum(1)
        loss = F.mse_loss(pred, ratings[rows])
        opt.zero_grad()
        loss.backward()
        opt.step()
        schedule.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
