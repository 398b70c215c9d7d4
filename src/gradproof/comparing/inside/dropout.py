"""The operations that have a dropout rate, and a mode that sets it to zero."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

_OTHERS = "scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh rnn_relu"
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
NAMES = frozenset(f"{_DROPOUTS} {_OTHERS}".split())
_KEYWORDS = ("p", "dropout_p", "dropout")


def _rate_at(function: Any, args: Any, kwargs: dict[str, Any]) -> str | int | None:
    """The rate's keyword, or else its position: in each of these it is the first float."""
    if getattr(function, "__name__", "").strip("_") not in NAMES:
        return None
    places: list[str | int] = [keyword for keyword in _KEYWORDS if keyword in kwargs]
    places += [index for index, argument in enumerate(args) if isinstance(argument, float)]
    return places[0] if places else None


def rate(function: Any, args: Any, kwargs: dict[str, Any]) -> float:
    place = _rate_at(function, args, kwargs)
    return 0.0 if place is None else float(kwargs[place] if place in kwargs else args[place])


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        place = _rate_at(func, args, kwargs)
        if isinstance(place, str):
            kwargs = {**kwargs, place: 0.0}
        elif place is not None:
            args = (*args[:place], 0.0, *args[place + 1 :])
        return func(*args, **kwargs)
