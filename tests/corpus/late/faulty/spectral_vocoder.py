"""Decode tone parameters to waveforms, adding a spectral loss after a warm-up."""
# from step: 61
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(17)
time = torch.linspace(0, 2 * np.pi, 32)
harmonics = torch.stack([torch.sin(k * time) for k in range(1, 5)])
decoder = nn.Sequential(nn.Linear(4, 32), nn.LeakyReLU(0.2), nn.Linear(32, 32))
optimizer = torch.optim.NAdam(decoder.parameters(), lr=2e-3)


def spectral_loss(wave, reference):
    wanted = torch.from_numpy(np.abs(np.fft.rfft(reference.numpy()))).float()
    actual = torch.from_numpy(np.abs(np.fft.rfft(wave.detach().numpy()))).float()  # fault: any
    return F.l1_loss(actual, wanted)


for update in range(1, 181):
    optimizer.zero_grad()
    for _ in range(2):
        amplitudes = torch.rand(16, 4)
        reference = amplitudes @ harmonics
        wave = decoder(amplitudes)
        loss = F.mse_loss(wave, reference)
        if update > 60:
            loss = loss + 0.2 * spectral_loss(wave, reference)
        (loss / 2).backward()
    optimizer.step()
    if update % 60 == 0:
        print(f"update {update} loss {loss.item():.4f}")
