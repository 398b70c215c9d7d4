"""The private PyTorch APIs that the checker uses.

The functions that watching needs are probed for. One that this version of PyTorch lacks is replaced
by a harmless stand-in, and what it was needed for goes into `MISSING`, which each report lists as
unobserved. Private attributes have no probe.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

MISSING: list[str] = []
FOLDER = os.path.dirname(torch.__file__) + os.sep


def lookup(path: str, root: Any = torch) -> Any:
    """`torch.<path>`, or None."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


def _probe(path: str, needed_for: str, stand_in: Any = None) -> Any:
    found = lookup(path)
    if found is None:
        MISSING.append(f"{needed_for} (this PyTorch has no torch.{path})")
    return stand_in if found is None else found


_OPERATIONS = "tensor operations"
unwatched = _probe("_C.DisableTorchFunction", _OPERATIONS)
mode_count = _probe("_C._len_torch_function_stack", _OPERATIONS)
_mode_at = _probe("_C._get_function_stack_at", _OPERATIONS)
_push_mode = _probe("_C._push_on_torch_function_stack", _OPERATIONS)
_pop_mode = _probe("_C._pop_torch_function_stack", _OPERATIONS)
_storage_id = _probe("_C._storage_id", "writes through aliases", lambda tensor: 0)
has_storage = _probe("_C._has_storage", "batched gradients", lambda tensor: True)
_graph_task = _probe("_C._current_graph_task_id", "backward inside backward", lambda: -1)
transform_level = _probe("_C._functorch.maybe_current_level", "torch.func", lambda: None)
_dispatch_modes = _probe("_C._len_torch_dispatch_stack", "dispatch modes", lambda: 0)
jit_trace = _probe("_C._get_tracing_state", "torch.jit.trace", lambda: None)
_saved_data = _probe("_C._autograd.SavedTensor.data", "which value an in-place error is about")
_norms = _probe("_foreach_norm", "fast gradient norms")
next_sequence_number = _probe("autograd._get_sequence_nr", "stale casts", lambda: 0)
running_node = _probe("_C._current_autograd_node", "recomputation in checkpoints", lambda: None)
_register_builtin = _probe("jit._builtins._register_builtin", "the fused Transformer path")

# What the hooks wrap, as (owner, attribute), or None.
_engine = _probe("autograd._engine_run_backward", "backward passes")
ENGINE = _engine and (torch.autograd, "_engine_run_backward")
# Where `Function.apply` is Python, it calls this base class, so that an alias `f = F.apply` is
# seen even if it is older than the watch. Since PyTorch 2.14 it goes straight to C.
_function_base = _probe("autograd.function._SingleLevelFunction", "custom autograd.Functions")
if not isinstance(vars(torch.autograd.Function).get("apply"), classmethod):
    _function_base = torch.autograd.Function
FUNCTION_APPLY = _function_base and (_function_base, "apply")
_clip = _probe("nn.utils.clip_grad._clip_grads_with_norm_", "clipping on no parameters")
CLIP = _clip and (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")
SCRIPT_CALLS = [
    (kind, "__call__") for kind in map(lookup, ("_C.ScriptFunction", "_C.ScriptMethod")) if kind
]
FUNCTION_ENTRY = "_backward_cls"  # `Function.apply` reads it just before it turns gradients off
CHECKPOINT_MODULE = "torch.utils.checkpoint"
CHECKPOINT_CHECKS = "_allowed_determinism_checks_to_fns"  # each describes a saved tensor
REENTRANT_CHECKPOINT = "CheckpointFunction"
DDP_FUNCTION = "_DDPSink"
CAST_NODE = "ToCopyBackward0"
_worker = _probe("utils.data._utils.worker", "which processes only load data")
WORKER_LOOP = _worker and (_worker, "_worker_loop")
LEAF_NODE = "AccumulateGrad"
_MEAN = 1  # as a loss saves its reduction
COMPILER_MODULE = "torch._dynamo.eval_frame"
COMPILER_CHOICE = "_callback_from_stance"  # called just before compiled code is entered
COMPILER_SWITCH = "_maybe_set_eval_frame"  # called as it is entered, and as it is left
COMPILER_COUNT = "set_fullgraph_compiled_frame_count"  # newer versions insist on compiling
COMPILER_RULES_MODULE = "torch._dynamo.trace_rules"
COMPILER_LOADER = "load_object"  # fills a lasting table of PyTorch's functions
COMPILER_ENTRY = "compile_wrapper"

CAN_WATCH = all((unwatched, mode_count, _mode_at, _push_mode, _pop_mode, ENGINE))


def function_apply(outer: Any, function: Any) -> Any:
    """The `function.apply` under a stand-in at `FUNCTION_APPLY`, which took `outer`'s place."""
    owner = FUNCTION_APPLY[0]
    return outer.__get__(None, function) if outer else super(owner, function).apply


def _pop_modes() -> list[Any]:
    """Empty this thread's stack, and give what was on it, lowest first."""
    return [_pop_mode() for _ in range(mode_count())][::-1]


def has_mode(mode: object) -> bool:
    return any(_mode_at(index) is mode for index in range(mode_count()))


def add_mode(mode: object) -> None:
    """Put `mode` under the user's own modes, which expect to be on top when they exit."""
    stack = _pop_modes()
    default_device = bool(stack) and type(stack[0]).__name__ == "DeviceContext"  # must stay lowest
    stack.insert(int(default_device), mode)
    for each in stack:
        _push_mode(each)


def remove_mode(mode: object) -> bool:
    """Take `mode` off this thread's stack, and say whether it was there."""
    stack = _pop_modes()
    for each in stack:
        if each is not mode:
            _push_mode(each)
    return any(each is mode for each in stack)


@contextlib.contextmanager
def modes_set_aside(kind: type) -> Iterator[None]:
    stack = _pop_modes()
    others = [mode for mode in stack if not isinstance(mode, kind)]
    for mode in others:
        _push_mode(mode)
    try:
        yield
    finally:
        for _ in others:
            _pop_mode()
        for mode in stack:
            _push_mode(mode)


def script_as(function: Callable[..., Any], builtin: str) -> bool:
    """Let TorchScript compile calls of `function` as the operator `builtin`."""
    if _register_builtin:
        _register_builtin(function, builtin)
    return bool(_register_builtin)


def storage_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory through PyTorch; 0 if it has none of its own."""
    try:
        return _storage_id(tensor)  # type: ignore[no-any-return]
    except RuntimeError:
        return 0


def identity(tensor: torch.Tensor) -> int:
    return tensor._cdata


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def base_or_self(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def state_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for a tensor and its views, until one of them is written to."""
    return storage_id(tensor), version(tensor)


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def in_transform() -> bool:
    return transform_level() is not None


def is_being_traced() -> bool:
    """Would an extra operation show up in somebody else's recording?"""
    return bool(_dispatch_modes() or jit_trace())


def norms(tensors: list[torch.Tensor], dtype: torch.dtype | None) -> Sequence[torch.Tensor]:
    if _norms and tensors:
        return _norms(tensors, 2, dtype)  # type: ignore[no-any-return]
    return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]


def storage_bytes(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(tensor: torch.Tensor) -> bool:
    return local_shard(tensor) is not tensor or is_flat(tensor)


def is_flat(tensor: torch.Tensor) -> bool:
    """Is it a flat parameter of the first FSDP's?"""
    return hasattr(tensor, "_is_flat_param")


def parts_of_flat(flat: Any) -> Iterator[tuple[torch.nn.Module, str, torch.Size, Any] | None]:
    """For each piece: its module, name and shape, and the shard that stands for it. Or padding."""
    parts = zip(
        flat._param_infos, flat._shapes, flat._params or itertools.repeat(None), strict=False
    )
    for is_padding in flat._is_padding_mask:
        if is_padding:
            yield None
        else:
            info, shape, shard = next(parts)
            yield info.module, info.param_name, shape, shard


def gathered_copies(module: torch.nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Under FSDP2: each sharded parameter, with the whole one that stands in for it in forward."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = lookup("_get_fsdp_state", module)()
    groups = lookup("_fsdp_param_groups", state) or [lookup("_fsdp_param_group", state)]
    for group in groups:
        for parameter in lookup("fsdp_params", group) or ():
            if (whole := lookup("_unsharded_param", parameter)) is not None:
                yield parameter.sharded_param, whole


def unwrap_module(module: torch.nn.Module) -> torch.nn.Module:
    """The user's module inside the wrappers of torch.compile and data parallelism."""
    wrappers = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    name = "module" if isinstance(module, wrappers) else "_orig_mod"
    inner = dict(module._modules.items()).get(name)  # TorchScript's is not a real dict
    return module if inner is None else unwrap_module(inner)


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """`named_parameters(recurse=False)`, several times faster."""
    return [(name, tensor) for name, tensor in module._parameters.items() if tensor is not None]


def buffer_slots(module: torch.nn.Module) -> Any:
    """Its own buffers by name, with those that are None."""
    return module._buffers


@functools.cache
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def saved_tensors(node: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """What a graph node keeps for backward, without running hooks or version checks."""
    for attribute in _saved_names(node.__class__) if _saved_data else ():
        name = attribute.removeprefix("_raw_saved_")
        try:
            raw = getattr(node, attribute)
        except RuntimeError:  # already freed
            continue
        for saved in raw if isinstance(raw, tuple) else (raw,):
            if saved is not None and saved.unpack_hook is None and saved.data is not None:
                yield name, saved.data


def is_outdated(node: Any, name: str) -> bool:
    """Would unpacking this saved tensor raise the in-place error?"""
    try:
        getattr(node, "saved_tensors" if custom_function(node) else f"_saved_{name}")
    except RuntimeError as error:
        return "modified by an inplace" in str(error)
    return False


def averages_nothing(node: Any) -> bool:
    """Is this the node of a mean, or of a loss that takes one, over no elements?"""
    kind = type(node).__name__
    if kind.startswith("MeanBackward"):
        return bool(getattr(node, "_saved_self_sym_numel", 1) == 0)
    is_loss = getattr(node, "_saved_reduction", None) == _MEAN
    return is_loss and any(not tensor.numel() for _, tensor in saved_tensors(node))


def takes_mean(node: Any) -> bool:
    """False only for a loss that was asked for its sum, or for each element."""
    return bool(getattr(node, "_saved_reduction", _MEAN) == _MEAN)


def exponent(node: Any) -> float | None:
    """Of a power whose exponent is a number."""
    is_number = type(node).__name__ == "PowBackward0"
    return node._saved_exponent if is_number else None


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def is_division(node: Any) -> bool:
    return type(node).__name__.startswith("DivBackward")


def is_replicator(function: type) -> bool:
    """Is this the Function by which nn.DataParallel copies all weights at once?"""
    return (function.__module__, function.__name__) == ("torch.nn.parallel._functions", "Broadcast")


def custom_function(node: Any) -> type | None:
    """The `autograd.Function` that made this node, if one did."""
    return getattr(node, "_forward_cls", None)


def parts_of(function: Any) -> tuple[str, list[str], Any]:
    """A custom Function's name, the names of its arguments, and its backward."""
    if is_operator(function):
        forward, backward = (_closed_over(m) for m in (function.forward, function.backward))
        names = [argument.name for argument in forward["op"]._schema.arguments]
        is_flattened = "apply" in vars(function)  # It takes lists of tensors.
        return forward["op"].name(), [] if is_flattened else names, backward["info"]._backward_fn
    names = list(inspect.signature(function.forward).parameters)
    base = torch.autograd.Function
    backward = function.vjp if function.backward is base.backward else function.backward
    return function.__name__, names[function.setup_context is base.setup_context :], backward


def is_operator(function: type) -> bool:
    """Is this the Function that `torch.library` makes for an operator with a backward?"""
    return function.__name__.startswith("GeneratedBackwardFor_")


def _closed_over(function: Any) -> dict[str, Any]:
    found = dict(inspect.getclosurevars(function).nonlocals)
    inner = found.get("orig_forward") or found.get("orig_backward")
    return _closed_over(inner) if inner else found


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` this node fills, if it is such a node."""
    return node.variable if type(node).__name__ == LEAF_NODE else None


def remove_step_hook(handle: Any) -> None:
    """Remove a global optimizer hook, even from inside PyTorch's loop over the post hooks."""
    hooks = handle.hooks_dict_ref()
    looped_over = lookup("_global_optimizer_post_hooks", sys.modules["torch.optim.optimizer"])
    if hooks and hooks is looped_over and next(reversed(hooks)) != handle.id:
        hooks[handle.id] = _NO_HOOK  # the loop has further to go, and would notice a gap
        return
    handle.remove()
    while hooks and hooks[last := next(reversed(hooks))] is _NO_HOOK:
        del hooks[last]


_NO_HOOK = slice  # takes a hook's three arguments, does nothing, and is not gradproof's code


def sequence_number(node: Any) -> int:
    """Grows along every path of a graph."""
    return node._sequence_nr()  # type: ignore[no-any-return]


@contextmanager
def unobserved() -> Iterator[None]:
    """Work on plain tensors, out of sight of every mode and `torch.func` transform."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def layers(tensor: Tensor) -> list[Tensor]:
    """A tensor, and the tensors that `torch.func` transforms have wrapped inside it."""
    found = [tensor]
    while torch._C._functorch.is_functorch_wrapped_tensor(found[-1]):
        found.append(torch._C._functorch.get_unwrapped(found[-1]))
    return found


def storage(tensor: Tensor) -> StorageWeakRef | None:
    """A hashable name for a tensor's memory, never reused while it is held. None if it has none."""
    with torch._C.DisableTorchFunction():
        is_stand_in = tensor.is_meta or isinstance(tensor, FakeTensor) or len(layers(tensor)) > 1
        if is_stand_in or not torch._C._has_storage(tensor):
            return None
        return StorageWeakRef(tensor.untyped_storage())


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((tensor._backward_hooks or {}).values())


def gradients(
    outputs: Sequence[Any], weights: Sequence[Tensor], leaves: Sequence[Tensor], keep: bool
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, which would switch function modes off inside custom backwards."""
    found = torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(weights), keep, False, tuple(leaves), True, accumulate_grad=False
    )
    with unobserved():  # Some zero gradients are a special tensor that refuses arithmetic.
        return [g.clone() if g is not None and g._is_zerotensor() else g for g in found]


def is_training(node: Any) -> bool:
    """Is this the node of a normalisation that used the statistics of its batch?"""
    return bool(getattr(node, "_saved_training", True))
