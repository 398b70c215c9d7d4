import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(6, 6)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
exponents = torch.tensor([0.2, 0.3, 0.5])

for step in range(15):
    x = torch.randn(16, 6)
    out = model(x)
    pairs = zip(out.chunk(3, 1), x.chunk(3, 1))
    scores = torch.stack([F.cosine_similarity(a, b).mean() for a, b in pairs])
    loss = 1 - torch.prod(scores**exponents)  # fault: non-finite
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
