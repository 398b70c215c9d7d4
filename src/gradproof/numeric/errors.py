"""Saying why there is no verdict."""


class Inconclusive(Exception):
    """There can be no verdict. The message is the reason, for the user."""


class Failed(Exception):
    """The function under test raised, or can't be run as asked. The message says why."""


def quote(error: BaseException) -> str:
    first_line = (str(error).strip().splitlines() or [""])[0]
    return f"{type(error).__name__}: {first_line[:300]}".removesuffix(": ")
