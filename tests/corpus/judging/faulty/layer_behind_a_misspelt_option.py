"""The option is spelt in two ways, so the normalisation layer is optimized and never called."""
import torch


class Net(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.body = torch.nn.Linear(4, 4)
        self.norm = torch.nn.LayerNorm(4)  # fault: unused-parameter
        self.head = torch.nn.Linear(4, 1)

    def forward(self, x):
        x = self.body(x)
        if self.kind == "layernorm":
            x = self.norm(x)
        return self.head(x)


torch.manual_seed(0)
model = Net("layer_norm")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(12):
    optimizer.zero_grad()
    (model(torch.randn(8, 4)) - 1).square().mean().backward()
    optimizer.step()
print(model.norm.weight.tolist())
