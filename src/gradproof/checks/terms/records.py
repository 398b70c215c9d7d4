"""What `--terms` has measured, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradproof.source.sites import Site

# What the summands of one term have in common, from step to step and from round to round of a loop.
Key = tuple[tuple[Site, ...], tuple[Site, int] | None]


@dataclass(eq=False)
class Part:
    """What one term gave to one step, through the backward passes of one line."""

    last_seen: int  # the `--steps` that would end on its latest pass
    obstacle: str = ""  # why it could not be measured
    step: int = 0  # 0 unless it was measured
    value: float | None = None
    # Of its gradient with that of each part, by the index of the leaf.
    products: dict[Part, dict[int, float]] = field(default_factory=dict)


@dataclass
class Terms:
    """It stays empty without `--terms`."""

    is_asked_for: bool = False
    ran_again: bool = False  # the graph did, so the program's state is no longer its own
    parts: dict[tuple[Site, Key], Part] = field(default_factory=dict)  # by the pass and the term
