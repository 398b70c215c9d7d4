"""Of two optimizers on one loss, the one for hyperparameters lacks the noise level."""
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
log_prior_scale = nn.Parameter(torch.zeros(()))
log_noise = nn.Parameter(torch.zeros(()))  # fault: not-optimized
weights = torch.optim.SGD(model.parameters(), 0.1)
hyper = torch.optim.Adam([log_prior_scale], 1e-2)  # fault: not-optimized
for _ in range(12):
    x = torch.randn(16, 3)
    fit = (model(x) - x[:, :1]).square().mean() * (-2 * log_noise).exp() / 2 + log_noise
    prior = model.weight.square().mean() * (-2 * log_prior_scale).exp() / 2 + log_prior_scale
    weights.zero_grad()
    hyper.zero_grad()
    (fit + prior).backward()
    weights.step()
    hyper.step()
