"""The training loops whose cost is measured. Each builder returns a function that takes a step."""

import random

import torch
from torch import nn


def stepper(model, loss_of, autocast=False):
    device = next(model.parameters()).device.type
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=device == "cuda" or None)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = loss_of()
        loss.backward()
        optimizer.step()

    return step


def encoder(device):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, batch = nn.TransformerEncoder(layer, 4).to(device), torch.randn(8, 64, 256).to(device)
    return stepper(model, lambda: model(batch).square().mean())


def language_model(model, shape, device, autocast=False):
    model, ids = model.train().to(device), torch.randint(model.config.vocab_size, shape).to(device)
    return stepper(model, lambda: model(ids, labels=ids).loss, autocast)


def gpt2(device, shape=(4, 32), autocast=False, **sizes):
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    return language_model(GPT2LMHeadModel(GPT2Config(**sizes)), shape, device, autocast)


def small_gpt2(device):
    return gpt2(device, n_layer=2, n_embd=64, n_head=4, vocab_size=256, n_positions=32)


def lstm(device, length=50):
    cell, frames = nn.LSTMCell(32, 32).to(device), torch.randn(length, 16, 32).to(device)

    def loss():
        state = None
        for frame in frames:
            state = cell(frame, state)
        return state[0].square().mean()

    return stepper(cell, loss)


def trees(device):
    cell, leaves = nn.Linear(64, 32).to(device), torch.randn(24, 16, 32).to(device)
    choices = random.Random(0)

    def loss():
        nodes = list(leaves)
        while len(nodes) > 1:
            at = choices.randrange(len(nodes) - 1)
            nodes[at : at + 2] = [cell(torch.cat(nodes[at : at + 2], 1)).tanh()]
        return nodes[0].square().mean()

    return stepper(cell, loss)


def _mlp(inputs, outputs, device):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs)).to(device)


def rollouts(device):
    """A policy plays 2,048 moves, and is then updated on them eight times."""
    policy, memory = _mlp(4, 2, device), []

    def play():
        state = torch.zeros(4, device=device)
        for _ in range(2048):
            with torch.no_grad():
                action = torch.distributions.Categorical(logits=policy(state)).sample()
            yield state, action
            state = 0.9 * state + 0.1 * torch.randn_like(state) + 0.1 * action.item()

    def loss():
        if not memory:
            memory.extend([[*map(torch.stack, zip(*play(), strict=True))]] * 8)
        states, actions = memory.pop()
        chosen = torch.distributions.Categorical(logits=policy(states)).log_prob(actions)
        return (chosen * states.square().sum(1)).mean()

    return stepper(policy, loss)


def solver(device):
    """Forty steps of the classical Runge-Kutta method, with a check on the error of each."""
    field, start = _mlp(2, 2, device), torch.randn(8, 2).to(device)

    def loss():
        y, size = start, 0.05
        for _ in range(40):
            a = field(y)
            b = field(y + size / 2 * a)
            c = field(y + size / 2 * b)
            d = field(y + size * c)
            if (d - c).square().mean().sqrt() < 1:
                y = y + size / 6 * (a + 2 * b + 2 * c + d)
        return y.abs().mean()

    return stepper(field, loss)


WORKS = {
    "TransformerEncoder, 4 layers, d=256, batch 8 x 64": encoder,
    "GPT-2, 2 layers, d=64, batch 4 x 32": small_gpt2,
    "LSTMCell, 32 wide, 50 steps, batch 16": lstm,
    "Rollout of 2,048 moves, then 8 updates": rollouts,
    "ODE solver, 40 Runge-Kutta steps, batch 8": solver,
    "Recursive network, a new tree of 24 leaves on every step": trees,
}
LARGE_WORKS = {
    "GPT-2 124M, batch 16 x 1024, bfloat16": lambda device: gpt2(device, (16, 1024), True)
}
