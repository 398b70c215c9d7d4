import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encode, decode = model = nn.ModuleList([nn.Linear(6, 4), nn.Linear(2, 6)])
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(20):
    x = torch.randn(16, 6)
    mean, log_std = encode(x).chunk(2, 1)
    z = mean + log_std.exp() * torch.randn_like(mean)
    loss = 0.1 * (mean.square() + (2 * log_std).exp() - 2 * log_std).mean()
    loss = loss + F.mse_loss(decode(z.detach()), x)  # fault: graph-cut
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
