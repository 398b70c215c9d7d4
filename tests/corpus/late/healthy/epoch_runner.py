"""One runner class for the training and validation passes of a tabular classifier."""
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(8)
x = torch.randn(400, 9)
y = (x[:, 0] * x[:, 1] + x[:, 2] > 0).long()
train_loader = DataLoader(TensorDataset(x[:320], y[:320]), batch_size=16, shuffle=True)
valid_loader = DataLoader(TensorDataset(x[320:], y[320:]), batch_size=40)


class Runner:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(9, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=4e-3)

    def run(self, loader, training):
        self.model.train(training)
        torch.set_grad_enabled(training)
        total = 0.0
        for inputs, labels in loader:
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(inputs), labels)
            if loss.requires_grad:
                loss.backward()
            if training:
                self.optimizer.step()
            total += loss.item()
        return total / len(loader)


runner = Runner()
for epoch in range(1, 10):
    train_loss = runner.run(train_loader, training=True)
    if epoch % 3 == 0:
        valid_loss = runner.run(valid_loader, training=False)
        print(f"epoch {epoch} train {train_loss:.4f} valid {valid_loss:.4f}")
