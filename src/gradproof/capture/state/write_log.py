"""A log of changes to memory, to be compared with what a graph has saved for backward."""

from __future__ import annotations

import math
import re
import weakref
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Overwrite, Trace, Value, Write

_MOST_STORAGES = 8192
_MOST_WRITES_EACH = 16
_MOST_SNAPSHOTS = 256
_UNUSED_IN_TRAINING = ("running_mean", "running_var")
_SIZE_AND_VERSION = re.compile(r"\[([\d, ]*)\]\].*expected version (\d+)")

Region = tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass
class _Snapshot:
    """The checksum of memory that NumPy can write to unseen."""

    storage: weakref.ref[torch.UntypedStorage]
    dtype: torch.dtype
    region: Region
    checksum: int | None
    site: Site


class WriteLog:
    """The latest writes to each storage."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.by_storage: dict[int, deque[Write]] = {}
        self.shared: dict[int, Site] = {}  # storages that NumPy holds too, and since where
        self.last_unversioned = 0
        self._snapshots: dict[int, dict[Region, _Snapshot]] = {}

    def log(self, storage: int, write: Write) -> None:
        write.step = write.step or self.trace.step
        if not storage:
            return
        history = self.by_storage.pop(storage, None) or deque(maxlen=_MOST_WRITES_EACH)
        history.append(write)
        self.by_storage[storage] = history
        _trim(self.by_storage, _MOST_STORAGES)
        if not write.versioned:
            self.last_unversioned = write.serial
        if write.op != optable.NUMPY:
            self._snapshots.pop(storage, None)

    def of(self, tensor: torch.Tensor) -> list[Write]:
        """The latest writes to the tensor's memory, oldest first."""
        return list(self.by_storage.get(private.storage_id(tensor), ()))

    def share(self, tensor: torch.Tensor, site: Site) -> None:
        self.shared[private.storage_id(tensor)] = site
        _trim(self.shared, _MOST_STORAGES)

    def snapshot(self, tensor: torch.Tensor) -> None:
        """Remember the contents of a tensor that NumPy shares, after looking for a change."""
        if private.is_being_traced():
            return
        storage = private.storage_id(tensor)
        region = region_of(tensor)
        if region is None or not tensor.is_cpu or tensor.untyped_storage().resizable():
            self.shared.pop(storage, None)  # the address now belongs to another storage
            return
        snapshots = self._snapshots.setdefault(storage, {})
        if region in snapshots and snapshots[region].storage() is not None:
            self._poll(storage, snapshots[region])
            return
        memory = weakref.ref(tensor.untyped_storage())
        checksum = stats.checksum(tensor)
        snapshots[region] = _Snapshot(memory, tensor.dtype, region, checksum, self.shared[storage])
        _trim(snapshots, _MOST_SNAPSHOTS)
        _trim(self._snapshots, _MOST_SNAPSHOTS)

    def poll_all(self) -> None:
        snapshots, self._snapshots = self._snapshots, {}
        for storage, regions in snapshots.items():
            for snapshot in regions.values():
                self._poll(storage, snapshot)

    def _poll(self, storage: int, snapshot: _Snapshot) -> None:
        memory = snapshot.storage()
        if memory is None or snapshot.checksum is None:
            return
        size, stride, offset = snapshot.region
        tensor = torch.empty(0, dtype=snapshot.dtype, device="cpu")
        checksum = stats.checksum(tensor.set_(memory, offset, size, stride))
        if checksum != snapshot.checksum:
            snapshot.checksum = checksum
            write = Write(self.trace.tick(), snapshot.site, optable.NUMPY, versioned=False)
            write.region = snapshot.region
            self.log(storage, write)

    def find_silent(self, owners: dict[Any, Value]) -> None:
        """Record saved tensors that changed in a way that PyTorch will not notice."""
        for node, value in owners.items():
            if value.serial > self.last_unversioned:
                continue
            for name, saved in private.saved_tensors(node):
                for write in self._after(value, saved):
                    unused = name in _UNUSED_IN_TRAINING and private.is_training(node)
                    if not (write.versioned or unused) and _overlaps(write.region, saved):
                        self.spoils(write, value)

    def spoils(self, write: Write, needed_by: Value) -> None:
        """Keep one for each line, and prefer one that has changed something."""
        known = self.trace.overwrites.get(write.site)
        if known is None or (known.write is not None and not known.write.changed):
            self.trace.overwrites[write.site] = Overwrite(
                write, write.site, needed_by, "", write.step
            )

    def explain(self, error: str, owners: dict[Any, Value], backward: Site) -> None:
        """Record the write behind PyTorch's in-place error."""
        found = Overwrite(None, backward, error=error)
        for node, value in sorted(owners.items(), key=lambda pair: -pair[1].serial):
            culprits = [
                write
                for name, saved in private.saved_tensors(node)
                for write in self._after(value, saved)
                if write.versioned and private.is_outdated(node, name)
            ]
            if not culprits and private.hides_outdated(node):
                culprits = self._described_by(error, value)
            if culprits:
                found = Overwrite(culprits[0], culprits[0].site, value, error)
                break
        else:
            # An in-place operation on a view hides its saved tensors; take the last such write.
            # So do hooks on an old PyTorch, for which the write may as well be an optimizer's step.
            tracked = [w for w in self._versioned() if w.tracked or w.op == optable.STEP]
            oldest = min((value.serial for value in owners.values()), default=0)
            if tracked and (last := max(tracked, key=lambda w: w.serial)).serial >= oldest:
                found = Overwrite(last, last.site, error=error)
        self.trace.overwrites[found.site] = replace(found, step=self.trace.step)

    def _versioned(self) -> list[Write]:
        return [w for history in self.by_storage.values() for w in history if w.versioned]

    def _described_by(self, error: str, value: Value) -> list[Write]:
        """The writes since `value` that fit the size and version in the error, best first."""
        if not (match := _SIZE_AND_VERSION.search(error)):
            return []
        size, version = math.prod(map(int, re.findall(r"\d+", match[1]))), int(match[2]) + 1
        later = [write for write in self._versioned() if write.serial > value.serial]
        fitting = [write for write in later if write.version == version or write.op == optable.STEP]
        return sorted(fitting, key=lambda w: (w.size != size, w.op != optable.STEP, w.serial))

    def _after(self, value: Value, saved: torch.Tensor) -> list[Write]:
        """The writes to a saved tensor since `value` saved it. It has kept its address since."""
        return [
            write
            for write in self.by_storage.get(private.storage_id(saved), ())
            if write.serial > value.serial and write.only in (None, private.identity(saved))
        ]


def region_of(tensor: torch.Tensor) -> Region | None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _overlaps(written: Region | None, saved: torch.Tensor) -> bool:
    """Do they share an element? Two columns of one matrix don't."""
    read = region_of(saved)
    if written is None or read is None:
        return True
    ends = [offset + sum((n - 1) * s for n, s in zip(*shape, strict=True)) + 1
            for *shape, offset in (written, read)]  # fmt: skip
    marks = torch.zeros(max(*ends, 0), dtype=torch.bool, device="cpu")
    marks.as_strided(*written).fill_(True)
    return bool(marks.as_strided(*read).any())


def _trim(mapping: dict[Any, Any], most: int) -> None:
    if len(mapping) > most:
        for key in list(mapping)[: most // 2]:
            del mapping[key]
