import torch

torch.manual_seed(0)
position, accepted = torch.zeros(2), 0
for step_size in [0.1] * 7 + [1e3]:
    proposal = (position + step_size * torch.rand(2)).requires_grad_()
    energy = (proposal.exp() - proposal).sum()
    (slope,) = torch.autograd.grad(energy, proposal)
    if energy.isfinite():
        position, accepted = (proposal - 0.1 * slope).detach(), accepted + 1
print(accepted)
