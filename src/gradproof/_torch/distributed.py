"""Questions to torch.distributed that it answers without talking to another rank."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from gradproof._torch.private import local_shard, lookup

IS_AVAILABLE = dist.is_available()


def is_one_of_many() -> bool:
    return IS_AVAILABLE and dist.is_initialized() and dist.get_world_size() > 1


def placement() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()


def ranks_of(group: Any) -> tuple[int, ...]:
    """Empty for a group that this rank is not in, or that torch.distributed did not make."""
    group = dist.group.WORLD if group is None else group
    try:
        return tuple(dist.get_process_group_ranks(group))
    except KeyError:
        return ()


def is_shard(tensor: torch.Tensor) -> bool:
    """A distributed tensor, or a parameter that the first FSDP has flattened."""
    is_flattened = any(hasattr(tensor, name) for name in ("_fsdp_flattened", "_is_flat_param"))
    return is_flattened or local_shard(tensor) is not tensor


def is_whole(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and not is_shard(tensor) and not torch.nn.parameter.is_lazy(tensor)


def has_own_hook(wrapper: Any) -> bool:
    """Has it a communication hook, other than PyTorch's that compress and still average?"""
    averaging = ("default_hooks", "powerSGD_hook", "quantization_hooks", "mixed_precision_hooks")
    hooks = lookup("_comm_hooks", wrapper) or ()
    return any(not getattr(hook, "__module__", "").endswith(averaging) for hook, _ in hooks)


def is_joined(wrapper: Any) -> bool:
    return bool(lookup("_join_config.enable", wrapper))


def is_sum(op: Any) -> bool:
    return op is None or bool(op == dist.ReduceOp.SUM)


def calls_so_far(group: Any) -> int | None:
    """The collectives of this group and of the default one. None if a backend does not count."""
    try:
        groups = (group or dist.group.WORLD, dist.group.WORLD)
        return sum(each._get_sequence_number_for_group() for each in groups)  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return None
