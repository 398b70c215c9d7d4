"""Ways to run the command. Importing torch takes seconds, so most runs fork a process that has."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gradproof

DEMO = Path(gradproof.__file__).parent / "demo"
FAULTY, FIXED = ((DEMO / name).read_text() for name in ("faulty.py", "fixed.py"))
CUT_LINE = FAULTY.count("\n", 0, FAULTY.index(".sample()")) + 1
_PRELOADED = [
    "torch",
    "torch._dynamo",
    "gradproof.cli.running",
    "gradproof.runner.inside.observers",
]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def fresh(*command, cwd=None, stdin=None, **environment):
    """Run python in a new process."""
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=cwd,
        env=os.environ | environment,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    return Result(done.returncode, done.stdout, done.stderr)


def forked(module, *arguments, cwd):
    """Run `python -m module` in a fork. Unlike a new process, it skips exit handlers."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("out", "err")]
        process = context.Process(target=_main, args=(module, arguments, cwd, logs))
        process.start()
        process.join(300)
        process.kill()
        return Result(process.exitcode, *(log.read_text() for log in logs))


def _main(module, arguments, cwd, logs):
    multiprocessing.set_start_method(None, force=True)
    os.chdir(cwd)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = [module, *map(str, arguments)]
    sys.path.insert(0, str(cwd))
    runpy.run_module(module, run_name="__main__", alter_sys=True)
