"""A training loop in which one of many faults can be planted, at any step."""

import inspect
import math

import torch
import torch.nn.functional as F
from torch import nn


class Run:
    """Each line that a fault should be blamed on ends in a comment with that fault's name."""

    def __init__(self, fault=None, at=0, lengths=(3,)):
        torch.manual_seed(0)
        self.fault, self.at, self.lengths, self.step = fault, at, lengths, 0
        self.cell, self.head = nn.RNNCell(4, 8), nn.Linear(8, 3)
        self.parameters = [*self.cell.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, lr=1e-3)

    def once(self, fault, bad, good):
        return bad if self.fault == fault and self.step == self.at else good

    def has_begun(self, fault):
        return self.fault == fault and self.step >= self.at

    def loss(self):
        frames = torch.randn(self.lengths[self.step % len(self.lengths)], 6, 4)
        frames[0, 0, 0] = self.once("data", math.nan, 0.0)
        state = None
        for frame in frames:
            state = self.cell(frame, state)  # data
        if self.has_begun("cut"):
            state = torch.tensor(state.tolist())  # cut
        if self.has_begun("rounding"):
            state = (4 * state).round()  # rounding
        out = self.head(state)
        labels = torch.full((6,), self.once("no labels", -100, 1))
        loss = F.cross_entropy(out, labels)  # no labels
        size = out.square().sum(1) * self.once("backward", 0.0, 1.0)
        loss = loss + size.sqrt().mean()  # backward
        loss = loss + (out.sigmoid() + self.once("log", -2.0, 1.0)).log().mean()  # log
        loss = loss + out.abs().sum() / torch.tensor(self.once("division", 0.0, 99.0))  # division
        loss = loss + out[: self.once("empty", 0, 2)].mean()  # empty
        loss = loss + (out.abs() * self.once("overflow", 1e9, 0.1)).exp().mean()  # overflow
        if self.has_begun("new term"):
            loss = loss + (out * 0).square().sum().sqrt()  # new term
        if self.has_begun("item"):
            loss = loss + out.square().mean().item()  # item
        if self.has_begun("broadcast"):
            loss = loss + (out[:, :1] - out[:, 1].detach().flip(0)).square().mean()  # broadcast
        if self.has_begun("dropped"):
            out.abs().sub(1).square().mean()  # dropped
        squashed = out.tanh()
        loss = loss + squashed.mean()
        if self.has_begun("hidden write"):
            squashed.data.mul_(2)  # hidden write
        return loss

    def train(self, steps):
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            group = self.optimizer.param_groups[0]
            group["eps"] = self.once("optimizer", math.nan, 1e-8)
            group["lr"] = 0.0 if self.has_begun("rate") else 1e-3
            if self.once("replaced", True, False):
                self.head = nn.Linear(8, 3)  # replaced
            if self.once("grad mode", True, False):
                torch.set_grad_enabled(False)  # grad mode
            if not self.has_begun("uncleared"):
                self.optimizer.zero_grad()
            self.loss().backward()  # uncleared
            if self.has_begun("cleared"):
                self.optimizer.zero_grad()  # cleared
            if self.once("frozen", True, False):
                self.cell.requires_grad_(False)  # frozen
            self.optimizer.step()  # optimizer, rate
            if self.has_begun("late clip"):
                nn.utils.clip_grad_norm_(self.parameters, 1.0)  # late clip


def _lines():
    source, first = inspect.getsourcelines(Run)
    comments = (
        (number, text.partition("  # ")[2].strip()) for number, text in enumerate(source, first)
    )
    return {
        name: n
        for n, comment in comments
        if "noqa" not in comment
        for name in comment.split(", ")
        if name
    }


LINES = _lines()
# These change neither the graph of the loss nor whether a gradient flows.
UNSEEN = {"dropped", "hidden write", "late clip"}
