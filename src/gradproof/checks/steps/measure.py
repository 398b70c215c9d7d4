"""Counts the backward passes that no step follows."""

from __future__ import annotations

from gradproof.capture.check import BackwardCall, Check
from gradproof.capture.state.steps import RunningStep
from gradproof.checks.steps.rule_steps_stop import Wait


class PassesWithoutStep(Check):
    subject = "whether the steps go on"
    rules = ("steps-stop",)

    def after_backward(self, call: BackwardCall) -> None:
        wait = self.trace.run_records[Wait]
        if call.accumulates and (call.site is wait.backward or not wait.passes):
            wait.backward, wait.passes = call.site, wait.passes + 1
            self.context.needs_analysis |= wait.passes == wait.too_many

    def after_step(self, step: RunningStep) -> None:
        wait = self.trace.run_records[Wait]
        wait.longest, wait.passes = max(wait.longest, wait.passes), 0
        wait.applied, wait.step = wait.backward, step.step


CHECKS = [PassesWithoutStep]
