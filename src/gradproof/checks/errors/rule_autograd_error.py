"""Autograd raised an error, and the line to change is another one.

This rule takes the errors of autograd that no other rule explains: a tensor from `inference_mode`
in training, an operation without a derivative, gradients that were switched off and never on
again, a custom backward that returns the wrong things, and the like. It names the line that made
the tensor or the operation, wherever that is known.

Bad:

```python
import torch

backbone, probe = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(probe.parameters(), lr=0.1)
for _ in range(3):
    with torch.inference_mode():  # <- here
        features = backbone(torch.randn(8, 4))
    optimizer.zero_grad()
    probe(features).square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch

backbone, probe = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(probe.parameters(), lr=0.1)
for _ in range(3):
    with torch.no_grad():
        features = backbone(torch.randn(8, 4))
    optimizer.zero_grad()
    probe(features).square().mean().backward()
    optimizer.step()
```

Deliberate: an error that the program catches is not reported.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Repair, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library, switch_around
from gradproof.checks.cuts.verdicts import verdicts
from gradproof.trace.records import (
    Raised,
)

TRAITS = Traits(order=160, needs_operations=False, exact_step=True, grows_with_steps=True)

_OTHER = ("backward fails", "the backward of this operation raises", "see PyTorch's message")
# A pattern in PyTorch's message, and what to say: the message, the label and the fix.
_ERRORS = {
    "[Ii]nference tensor": (
        "a tensor from inference mode is used in training",
        "what is computed under this can never take part in a backward pass",
        "use torch.no_grad() for whatever training goes on to use, or .clone() the tensor outside",
    ),
    "derivative for .*_backward'? is not implemented|marked with @once_differentiable": (
        "an operation has no second derivative",
        "a gradient that came through this is differentiated again",
        "write it out in plain operations; for attention, use sdpa_kernel(SDPBackend.MATH)",
    ),
    "derivative .*not implemented|[Bb]ackward .*not (implemented|supported)|autograd formula": (
        "an operation has no derivative",
        "backward can't go through this",
        "compute the value with differentiable operations, or detach what goes into it",
    ),
    "don't support automatic differentiation": (
        "an operation with out= is given a tensor that needs a gradient",
        "has no derivative in this form",
        "leave out the out= argument, and use the result",
    ),
    "does not require grad and does not have a grad_fn": (
        "the loss has no history",
        "nothing that requires a gradient leads to this",
        "compute the loss from the model's output, with gradients on",
    ),
    "implicitly created only for (real )?scalar": (
        "backward is called on more than one number",
        "needs a single real number",
        "reduce the loss first, with mean() or sum()",
    ),
    "differentiated Tensor.* does not require grad|not have been used in the graph": (
        "a gradient is asked for a tensor that the result does not come from",
        "one of its inputs is not in the graph",
        "call requires_grad_() on the input before the forward pass, and pass that very tensor",
    ),
    "register a hook on a tensor that doesn't|retain_grad on Tensor that has": (
        "the gradient of a tensor without a history is asked for",
        "no gradient will ever come to this tensor",
        "call requires_grad_() on an input before it is used; skip this line under no_grad",
    ),
    "Mismatch in shape: grad_output|assign a gradient (of size|with)|hook .* has changed the": (
        "a gradient does not fit its tensor",
        "the two differ in shape, type or device",
        "give each gradient the shape, the type and the device of the tensor that it belongs to",
    ),
    "on Tensor that requires grad|support the deepcopy protocol": (
        "a tensor with a history can't be handed over as it is",
        "needs a tensor without a history",
        "detach it, if no gradient should come back from there; else stay with torch operations",
    ),
    "requires_grad flags of leaf|can require gradients": (
        "requires_grad is set on a tensor that can't take it",
        "only a floating-point leaf has this flag",
        "set it on the parameters, or on a tensor of floats before it is used",
    ),
    "returned an (incorrect number of|invalid) gradient|must implement either the backward": (
        "a custom backward does not fit its forward",
        "its backward returns the wrong number or shapes of gradients",
        "return one gradient for each argument of forward, in its shape, or None",
    ),
    "during the original forward and recomputation|Recomputed values": (
        "a checkpoint computes something else in backward than it did in forward",
        "recomputes other tensors",
        "let the checkpointed function depend on its arguments alone",
    ),
    "ready twice|only once\\.|not compatible with .grad|incompatible with .grad": (
        "a parameter or a checkpoint is differentiated in a way that its wrapper can't follow",
        "runs into a reentrant checkpoint, or a parameter that is used outside the wrapper",
        "pass use_reentrant=False to checkpoint, and use parameters only inside forward",
    ),
    "modified by an inplace operation": (
        "backward needs a value that has been overwritten",
        "a tensor that this operation saved was changed afterwards",
        "make that write out of place, or run backward before it",
    ),
    "through the graph a second time": (
        "backward runs through a graph that has been freed",
        "uses a tensor from before the last backward",
        "detach what is carried from step to step, and compute the rest again",
    ),
}


def find(analysis: Analysis) -> Iterator[Claim]:
    trace = analysis.trace
    if analysis.failed_backward and any(each.starves for each in verdicts(analysis)):
        return
    for raised in trace.raised.values():
        words = next((w for text, w in _ERRORS.items() if re.search(text, raised.text)), None)
        if raised.text in trace.crash and (words or raised.cause):
            claim = Claim(Damage.SEVERE, at(raised.cause or raised.site), *words or _OTHER)
            claim.details, claim.step = [raised.text.partition("\n")[0]], raised.step
            claim.explains = EVERYTHING  # the run ended here
            _point_at_switch(analysis, raised, claim)
            claim.related += inside_library(raised.cause or raised.site)
            if claim.location != at(raised.site):
                claim.related += also("PyTorch raises", raised.site)
            yield claim


def _point_at_switch(analysis: Analysis, raised: Raised, claim: Claim) -> None:
    """Where a mode is to blame, the line to change is the one that turned it on."""
    if "nference tensor" in raised.text:
        entered = analysis.trace.inference_entered
        around = raised.cause and switch_around(raised.cause, ("inference_mode",))
        if switch := around or (entered and at(entered)):
            claim.location, claim.repair = switch, Repair("no_grad", switch)
            claim.related += also("the tensor is made", raised.cause)
    elif "does not have a grad_fn" in raised.text and raised.switch is not None:
        claim.location, claim.label = at(raised.switch), "turns gradients off, and they stay off"
        claim.fix = "use `with torch.no_grad():`, which turns them on again however it is left"
