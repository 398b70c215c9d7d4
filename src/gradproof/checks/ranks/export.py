"""From one rank's trace to the `Replica` that it sends."""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.checks.non_finite.origins import origin_of
from gradproof.checks.ranks.records import Replication, Series, Wrapper
from gradproof.checks.ranks.replica import Group, Replica, Stepper, Suspect, Weight
from gradproof.source.location import Location
from gradproof.trace.records import NonFinite
from gradproof.trace.training import Leaf


def replica_of(analysis: Analysis) -> Replica | None:
    """None for a process that has not stepped as one of several."""
    trace, replication = analysis.trace, analysis.trace.run_records[Replication]
    if replication.world == 1:
        return None
    all_series = replication.series.values()
    groups = _groups(replication.wrappers, analysis.is_settled)
    owners = {leaf: n for n, wrapper in enumerate(replication.wrappers) for leaf in wrapper.names}
    stepped = {leaf: series for series in all_series for leaf in series.leaves}
    places: dict[Location, int] = {}
    weights = []
    for leaf, series in stepped.items():
        name, owner = analysis.name_of[leaf], owners.get(leaf)
        key = name if owner is None else groups[owner].key + replication.wrappers[owner].names[leaf]
        made = places.setdefault(_made(leaf, series), len(places))
        module, is_matrix = analysis.module_of(leaf), len(leaf.shape) > 1
        weights.append(Weight(f"{key}{leaf.shape}", name, module, is_matrix, owner, made))
    index = {leaf: number for number, leaf in enumerate(stepped)}
    return Replica(
        replication.rank,
        replication.world,
        groups,
        weights,
        list(places),
        [Stepper(at(s.site), [index[f] for f in s.leaves], s.samples) for s in all_series],
        list(_suspects(analysis, index)),
        replication.is_sharded,
        bool(groups) or replication.is_sharded or replication.talks,
        _nan_distance(next(iter(trace.non_finite.values()), None)),
    )


def _groups(wrappers: list[Wrapper], is_settled: bool) -> list[Group]:
    """Making a wrapper is a collective, so the ranks of a group make theirs in the same order."""
    groups = []
    for number, wrapper in enumerate(wrappers):
        earlier = sum(other.ranks == wrapper.ranks for other in wrappers[:number])
        key = f"{hash(wrapper.ranks):x}/{earlier}/"
        later = wrapper.is_paused and (wrapper.may_be_averaged or not is_settled)
        flags = wrapper.has_own_hook, wrapper.has_uneven_inputs, later
        groups.append(Group(key, at(wrapper.site), *flags))
    return groups


def _suspects(analysis: Analysis, index: dict[Leaf, int]) -> Iterator[Suspect]:
    for (kind, site), seen in analysis.trace.run_records[Replication].suspects.items():
        weights = [index[leaf] for leaf in analysis.trace.each(seen.leaves) if leaf in index]
        yield Suspect(kind, at(site), seen.first, seen.last, weights)


def _made(leaf: Leaf, series: Series) -> Location:
    return at(leaf.made or leaf.optimizers and leaf.optimizers[0].made or series.site)


def _nan_distance(found: NonFinite | None) -> int:
    origin = None if found is None else origin_of(found)
    if origin is not None:
        return int(origin.was_given)
    return 2 if found is not None and found.nan_source is None else 0
