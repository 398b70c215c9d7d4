"""Train a ReLU RNN on the adding problem with gradient clipping."""
import torch
from torch import nn

SEED = 35

torch.manual_seed(SEED)


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(1, 16, nonlinearity="relu", batch_first=True)
        self.out = nn.Linear(16, 1)

    def forward(self, x):
        return self.out(self.rnn(x)[0][:, -1])


model = Adder()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 25):
    x = torch.rand(32, 10, 1)
    loss = nn.functional.mse_loss(model(x), x.sum(1))
    optimizer.zero_grad(set_to_none=False)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # fault: any
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        print(f"step {step} loss {loss.item():.4f} norm {norm:.3f}")
