"""The target is made a column and the prediction flat, so every pair is compared."""
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(12):
    x = torch.randn(16, 4)
    y = x.sum(1).view(-1, 1)
    prediction = model(x).squeeze(1)
    loss = (prediction - y).square().mean()  # fault: broadcast
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(model.weight.tolist())
