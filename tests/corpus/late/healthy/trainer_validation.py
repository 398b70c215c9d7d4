"""Train a 1-D convolutional classifier with validation and best-score tracking."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Trainer:
    def __init__(self):
        self.net = nn.Sequential(nn.Conv1d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(60, 2))
        self.opt = torch.optim.SGD(self.net.parameters(), lr=0.05, momentum=0.9)
        self.best = 0.0

    def fit_epoch(self, x, y):
        self.net.train()
        for rows in torch.randperm(len(x)).split(16):
            loss = F.cross_entropy(self.net(x[rows]), y[rows])
            self.opt.zero_grad()
            if loss.requires_grad:
                loss.backward()
            self.opt.step()

    def validate(self, x, y):
        self.net.eval()
        torch.set_grad_enabled(False)
        accuracy = (self.net(x).argmax(1) == y).float().mean().item()
        if accuracy < self.best + 0.05:
            torch.set_grad_enabled(True)
            return self.best
        self.best = accuracy
        torch.set_grad_enabled(True)
        return accuracy


x = torch.randn(1160, 1, 12)
y = (x[:, 0, :6].sum(1) > x[:, 0, 6:].sum(1)).long()
trainer = Trainer()
for epoch in range(4):
    trainer.fit_epoch(x[:960], y[:960])
    print(f"epoch {epoch} best {trainer.validate(x[960:], y[960:]):.3f}")
