"""A log of changes to memory, to be compared with what a graph has saved for backward."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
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

    def culprit(self, owners: dict[Any, Value]) -> tuple[Write, Value | None] | None:
        """The write behind PyTorch's in-place error, and the value that needed the old numbers."""
        for node, value in sorted(owners.items(), key=lambda pair: -pair[1].serial):
            for name, saved in private.saved_tensors(node):
                for write in self._after(value, saved):
                    if write.versioned and private.is_outdated(node, name):
                        return write, value
        # An in-place operation on a view hides its saved tensors; take the last such write.
        oldest = min((value.serial for value in owners.values()), default=0)
        writes = (write for history in self.by_storage.values() for write in history)
        tracked = [w for w in writes if w.versioned and w.tracked and w.serial >= oldest]
        return (max(tracked, key=lambda write: write.serial), None) if tracked else None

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
