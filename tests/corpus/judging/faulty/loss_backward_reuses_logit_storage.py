"""A memory-saving cross-entropy next to a penalty on the size of the logits."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class LeanLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        ctx.save_for_backward(logits, target)
        return F.cross_entropy(logits, target)

    @staticmethod
    def backward(ctx, upstream):
        logits, target = ctx.saved_tensors
        slope = (logits.softmax(1) - F.one_hot(target, logits.shape[1])) * upstream / len(target)
        logits.data.copy_(slope)  # fault: hidden-write
        return logits, None


model = nn.Linear(8, 5)
opt = torch.optim.SGD(model.parameters(), lr=0.3)
for step in range(20):
    x = torch.randn(32, 8)
    y = x[:, :5].argmax(1)
    logits = model(x)
    penalty = 0.1 * logits.square().mean()
    loss = penalty + LeanLoss.apply(logits, y)  # fault: hidden-write
    opt.zero_grad()
    loss.backward()
    opt.step()
