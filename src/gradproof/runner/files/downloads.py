"""The new files that stay after a short run: finished downloads and caches."""

from __future__ import annotations

import functools
import math
import os
import tempfile
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gradproof._torch.patches import OnImport, Patch
from gradproof.runner.files.states import Original

_DOWNLOADERS = ("curl", "wget", "aria2c")
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z")
_UNFINISHED = (".incomplete", ".part", ".partial", ".tmp", ".lock")
# Tools whose entries are named by their content, so no run can resume from one.
_TOOL_CACHES = ("torchinductor", ".triton", "torch_extensions", ".nv", "models--", "datasets--")
_CACHE_VARIABLES = "HF_HOME HF_HUB_CACHE TORCH_HOME TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR"


def count_responses(received: Callable[[int], None]) -> None:
    """Call `received` with the size of each HTTP body that this process reads to its end."""

    def reading(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def read(response: Any, *args: Any, **kwargs: Any) -> Any:
            data = original(response, *args, **kwargs)
            size = vars(response).get("_bytes_so_far", 0)
            response._bytes_so_far = size = size + (data if isinstance(data, int) else len(data))
            if size and response.isclosed() and not response.length:
                received(size)
            return data

        return read

    def decoding(original: Callable[..., Iterable[bytes]]) -> Callable[..., Iterator[bytes]]:
        def count(parts: Iterable[bytes]) -> Iterator[bytes]:
            size = 0
            for part in parts:
                size += len(part)
                yield part
            received(size)

        return functools.wraps(original)(lambda *args, **kwargs: count(original(*args, **kwargs)))

    def patch(owner: str, names: list[str], wrap: Any, module: ModuleType) -> None:
        for name in names if hasattr(module, owner) else ():
            Patch(getattr(module, owner), name, wrap).apply()

    for module, owner, names, wrap in [
        ("http.client", "HTTPResponse", ["read", "read1", "readinto"], reading),
        ("requests", "Response", ["iter_content"], decoding),
        ("httpx", "Response", ["iter_bytes"], decoding),
    ]:
        OnImport(module, functools.partial(patch, owner, names, wrap))


def staying(
    new: Collection[Original], root: str, sizes: Container[int], training_began: float
) -> set[str]:
    """`new` are the paths that the run made, and `sizes` those of the bodies that it received."""
    finished = [each for each in new if each.left and not _is_unfinished(each.path)]
    written = [each for each in new if each.size]
    if training_began == math.inf and written:  # it may have failed in the middle of the last one
        last = max(written, key=lambda each: each.touched)
        finished = [each for each in finished if each is not last or each.size in sizes]
    early = [each for each in finished if each.touched < training_began]
    stay = {each.path for each in finished if _is_in(each.path, root, _is_tool_cache)}
    stay |= {each.path for each in early if _is_in(each.path, root, _is_named_cache)}
    has_trained = training_began < math.inf
    for each in finished:
        is_fetched = each.program in _DOWNLOADERS and has_trained and each.touched < training_began
        if each.size and (each.size in sizes or is_fetched) and each.path not in stay:
            # A script that finds its download skips what follows it, such as the unpacking.
            folder = Path(each.path).parent
            is_shared = Path(root).is_relative_to(folder) or folder == Path(tempfile.gettempdir())
            is_archive = each.path.endswith(_ARCHIVES)
            if has_trained or not is_archive:
                stay.add(each.path)
            if has_trained and (is_archive or not is_shared):
                later = (other.path for other in early if other.touched >= each.touched)
                stay.update(p for p in later if is_shared or Path(p).is_relative_to(folder))
    return stay


def _is_unfinished(path: str) -> bool:
    return any(part.endswith(_UNFINISHED) for part in Path(path).parts[-3:])


def _is_in(path: str, root: str, is_cache: Callable[[Path], bool]) -> bool:
    """A folder that holds the whole project does not count."""
    folders = (Path(path), *Path(path).parents) if os.path.isdir(path) else Path(path).parents
    return any(is_cache(folder) for folder in folders if not Path(root).is_relative_to(folder))


def _is_tool_cache(folder: Path) -> bool:
    return folder.name.startswith(_TOOL_CACHES) or str(folder) in _declared_caches()


def _is_named_cache(folder: Path) -> bool:
    return "cache" in folder.name.lower()


def _declared_caches() -> list[str]:
    return [os.path.realpath(at) for at in map(os.environ.get, _CACHE_VARIABLES.split()) if at]
