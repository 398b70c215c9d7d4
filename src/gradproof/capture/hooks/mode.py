"""The torch function mode through which every tensor operation passes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from gradproof._torch import private
from gradproof._torch.operations import Op, describe
from gradproof.capture.backward import failures
from gradproof.capture.check import Operation
from gradproof.capture.forward import collectives, fast_path, inplace
from gradproof.capture.forward.recorder import Call, Recorder
from gradproof.capture.hooks.context import Context
from gradproof.trace import optable

__tracebackhide__ = True  # pytest leaves these frames out
_NO_KEYWORDS: dict[str, Any] = {}
_OPS: dict[Any, Op] = {}
_MOST_OPS = 20_000
_MUTATIONS = {
    "set_data": inplace.set_data,
    "set_requires_grad": inplace.set_requires_grad,
    "set_grad": inplace.set_grad,
    **dict.fromkeys(optable.COLLECTIVES, collectives.ran),
}


class Mode(TorchFunctionMode):
    """Calls each operation exactly as it was asked for, and tells the recorder."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        if is_compiling() or private.jit_trace():
            return func(*args, **kwargs)
        op = _OPS.get(func) or _describe(func)
        if op.metadata_only:
            return func(*args, **kwargs)
        context = self._context
        if (context.is_unrecorded and not context.is_listening) or not context.active:
            self.retire()
            return func(*args, **kwargs)
        recorder = context.recorder
        if private.transform_level() is not None:
            recorder.look_away("code inside torch.func transforms")
            return func(*args, **kwargs)

        frame = sys._getframe(1)
        invoke = recorder.sites.trampolines.get((id(frame.f_code), frame.f_lasti))
        if invoke is None:  # a new line, or PyTorch's own dispatch code
            frame = recorder.sites.caller(frame, func)
            invoke = recorder.sites.trampoline(frame)
        checks = context.checks.by_operation[op.name]
        run: Callable[..., Any] | None
        if op.mutates or (kwargs and _writes_by_keyword(kwargs)):
            for check in checks:
                check.safely(check.write, Operation(op, func, args, kwargs, frame))
            run = self._write
        else:
            skips = recorder.repeats.is_skipping and recorder.repeats.skips(
                recorder.sites.at(frame)
            )
            run = None if skips else self._compute
        if run is None or context.is_unrecorded:
            result = invoke(func, args, kwargs)
        else:
            result = run(invoke, func, op, args, kwargs, frame)
        for check in checks:
            check.safely(check.operation, Operation(op, func, args, kwargs, frame, result))
        return result

    def _compute(self, invoke: Any, func: Any, op: Op, args: Any, kwargs: Any, frame: Any) -> Any:
        context, recorder = self._context, self._context.recorder
        try:
            result = invoke(func, args, kwargs)
        except RuntimeError as error:
            context.safely(_failed, recorder, op, args, kwargs, frame, error)
            raise
        try:  # with no other mode, there is nobody to hide from
            is_usual = op.is_usual and not private.mode_count()
            if is_usual and fast_path.record(recorder, op, args, kwargs, frame, result):
                return result
        except Exception as error:
            context.abort(error)
        if op.name == "get_grad":
            context.safely(inplace.got_grad, recorder, args[0], result, frame)
        else:
            context.safely(recorder.record, op, args, kwargs, frame, result)
        return result

    def _write(self, invoke: Any, func: Any, op: Op, args: Any, kwargs: Any, frame: Any) -> Any:
        """What a write replaces has to be looked at first."""
        context, recorder = self._context, self._context.recorder
        call = context.safely(_before_write, recorder, op, args, kwargs, frame)
        try:
            result = invoke(func, args, kwargs)
        except RuntimeError as error:
            context.safely(_failed, recorder, op, args, kwargs, frame, error)
            raise
        if call is not None:
            context.safely(_MUTATIONS.get(op.name, inplace.wrote), recorder, call)
        return result

    def retire(self) -> None:
        """Leave this thread's stack. In the middle of a call that has to wait until it returns."""

        def try_again(*_: Any) -> None:
            if private.remove_mode(self):
                sys.setprofile(None)

        if not private.remove_mode(self) and sys.getprofile() is None and self._is_running():
            sys.setprofile(try_again)

    def _is_running(self) -> bool:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code is not Mode.__torch_function__.__code__:
            frame = frame.f_back
        return frame is not None


def _describe(function: Any) -> Op:
    if len(_OPS) > _MOST_OPS:
        _OPS.clear()
    op = _OPS[function] = describe(function)
    return op


def _writes_by_keyword(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _before_write(recorder: Recorder, *call_parts: Any) -> Call:
    call = recorder.begin(*call_parts)
    inplace.before_write(recorder, call)
    return call


def _failed(recorder: Recorder, op: Op, args: Any, kwargs: Any, frame: Any, error: Any) -> None:
    call = recorder.begin(op, args, kwargs, frame)
    inplace.refused(recorder, call, error)
    pairs = zip(call.tensors, call.inputs, strict=False)
    inferred = (value for tensor, value in pairs if tensor.is_inference())
    cause = next((value.site for value in inferred if value.op != optable.DATA), None)
    failures.note(recorder, error, recorder.sites.deep(frame), cause)
