"""Stores traces with their source text, and runs the rules on them again without torch.

The tests fill a cache, which holds until the code that records changes. To see in seconds what
a change to the rules does, compare the output of this before and after:

    python tests/traces.py
"""

import functools
import hashlib
import io
import json
import linecache
import os
import pickle
import re
import shutil
from importlib.metadata import version
from pathlib import Path

from gradproof.analysis.summary import summarise
from gradproof.report import json_file
from gradproof.source import files
from gradproof.source.sites import Instruction

_JUDGES = re.compile(r"^(report|analysis|checks/fixes)/(?!limits)|/(rule_\w+|section)\.py$")


class _Writer(pickle.Pickler):
    def __init__(self, file):
        super().__init__(file)
        self.files = set()

    def reducer_override(self, thing):
        if isinstance(thing, Instruction):
            self.files.add(thing.file)
        return NotImplemented


def dumps(trace):
    writer = _Writer(buffer := io.BytesIO())
    writer.dump(trace)
    read = (f for f in writer.files if not files.is_library(f) or files.is_third_party(f))
    return pickle.dumps((buffer.getvalue(), {file: linecache.getlines(file) for file in read}))


def loads(content):
    trace, texts = pickle.loads(content)
    for file, lines in texts.items():
        linecache.cache[file] = (0, None, lines, file)  # no time stamp: never checked on disk
    return pickle.loads(trace)


def replay(content):
    return summarise(loads(content), lambda finding: True)


def as_json(report):
    return json.loads(json_file.dumps(report, ""))


@functools.cache
def cache():
    """The folder for today's recorder, unless TRACES names one."""
    digest = hashlib.sha256(version("torch").encode())
    for file in sorted(Path(files.PACKAGE).rglob("*.py")):
        if not _JUDGES.search(file.relative_to(files.PACKAGE).as_posix()):
            digest.update(file.read_bytes())
    usual = Path(__file__).parents[1] / ".traces_cache" / digest.hexdigest()[:16]
    for stale in set(usual.parent.glob("*")) - {usual}:
        shutil.rmtree(stale, ignore_errors=True)
    folder = Path(os.environ.get("TRACES", usual))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def entry_for(folder):
    """The file in the cache for the program in this folder."""
    texts = [file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()]
    return cache() / f"{hashlib.sha256(repr(texts).encode()).hexdigest()[:16]}.pickle"


def keep(entry, name, marks, content):
    draft = entry.with_suffix(f".{os.getpid()}")  # tests run side by side
    draft.write_bytes(pickle.dumps((name, sorted(marks), content)))
    draft.replace(entry)


def read(entry):
    """Its name, the lines that it marks, and the stored trace."""
    return pickle.loads(entry.read_bytes())


def kept():
    return sorted(map(read, cache().glob("*.pickle")))


def outline(report):
    """The verdict, and each finding without its words."""
    found = (
        f"{'check' if f.needs_check else f.severity}[{f.rule}]:{f.location.line}"
        for f in report.findings
    )
    return " ".join([report.verdict, *found])


if __name__ == "__main__":
    for name, _, content in kept():
        print(f"{name}: {outline(replay(content))}")
