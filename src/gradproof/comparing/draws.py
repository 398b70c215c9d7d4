"""Is a difference only that the two programs draw other random numbers?"""

from __future__ import annotations

from gradproof.comparing.agreement import Graph
from gradproof.comparing.blame import Blame


def other_draw(ours: Graph, theirs: Graph, blame: Blame) -> int | None:
    """A cause that is drawn from a distribution that the other program draws from too."""
    suspects = list(blame.causes)
    if blame.stage == "data":  # a sampler's order reaches the data as Python numbers
        seeds = {value.totals for value in theirs.values if value.draw}
        samplers = (i for i, at in enumerate(ours.origins) if at.within("data/sampler.py"))
        suspects += [i for i in samplers if ours.values[i].totals not in seeds]
    kinds = {value.draw for value in theirs.values if value.draw and not value.in_backward}
    for index in suspects:
        value = ours.values[index]
        if value.dropout and _rates(ours) == _rates(theirs):
            return index
        if value.draw in kinds and not value.dropout:
            return index
    return None


def _rates(graph: Graph) -> set[float]:
    return {round(value.dropout, 6) for value in graph.values if value.dropout}
