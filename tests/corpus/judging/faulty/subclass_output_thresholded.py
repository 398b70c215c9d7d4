"""Images are a Tensor subclass; the prediction is thresholded before the loss."""
import torch
from torch import nn

torch.manual_seed(0)


class Image(torch.Tensor):
    pass


model = nn.Conv2d(1, 1, 3, padding=1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(12):
    image = torch.rand(2, 1, 8, 8).as_subclass(Image)
    logits = model(image).as_subclass(torch.Tensor)
    mask = (logits > 0).float().as_subclass(Image).requires_grad_()  # fault: discrete-op
    loss = (mask - image.round()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
